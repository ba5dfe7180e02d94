// The warpgroup matrix instruction: d (64 x N) += a (64 x 32 bytes of k) @ b, for the N at the end.
// In = float means TF32. With g = lane / 4 and t = lane % 4, d[4j] to d[4j + 3] of warp w hold
// rows 16w + g (twice) and 16w + g + 8 (twice), at columns 8j + 2t and 8j + 2t + 1.
#pragma once
#include "arch/sm90.cuh"

namespace trimat::sm90 {

// An operand in shared memory, in lines with HopperSwizzle.
// kKMajor: a line runs along k, and there is one for each row of a or column of b.
// Otherwise (16-bit types only) a line holds 64 rows or columns at one k, and the next 64 are kPanelBytes on.
template <bool kKMajor, int kPanelBytes = 64 * kLineBytes>
struct SharedOperand {
  uint32 low_word;

  static TRIMAT_INLINE SharedOperand at(uint32 address) {
    return {(address & 0x3ffff) >> 4 | uint32(kKMajor ? 1 : kPanelBytes >> 4) << 16};
  }
  // The operand of the `steps`-th instruction along k. A K-major line holds four.
  TRIMAT_INLINE SharedOperand step(int steps) const {
    return {low_word + steps * ((kKMajor ? 32 : 16 * kLineBytes) >> 4)};
  }
  TRIMAT_INLINE uint64 descriptor() const {
    constexpr uint64 kSwizzle128 = 1ULL << 62, kEightLines = uint64(8 * kLineBytes >> 4) << 32;
    return kSwizzle128 | kEightLines | low_word;
  }
};

TRIMAT_INLINE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TRIMAT_INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
TRIMAT_INLINE void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of these registers across the start or the wait of a wgmma.
template <int kCount>
TRIMAT_INLINE void pin(float (&x)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(x[i])::"memory");
}
template <int kCount>
TRIMAT_INLINE void pin(uint32 (&x)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

// Inline PTX must name every register: these spell out %0 to %127 and their operands.
#define TRIMAT_TEN(tens)                                                                                     \
  ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens \
  "8,%" #tens "9"
#define TRIMAT_FIRST_10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define TRIMAT_FIRST_30 TRIMAT_FIRST_10 TRIMAT_TEN(1) TRIMAT_TEN(2)
#define TRIMAT_FIRST_60 TRIMAT_FIRST_30 TRIMAT_TEN(3) TRIMAT_TEN(4) TRIMAT_TEN(5)
#define TRIMAT_FIRST_120 \
  TRIMAT_FIRST_60 TRIMAT_TEN(6) TRIMAT_TEN(7) TRIMAT_TEN(8) TRIMAT_TEN(9) TRIMAT_TEN(10) TRIMAT_TEN(11)
#define TRIMAT_NAMES_32 TRIMAT_FIRST_10 ",%10,%11,%12,%13,%14,%15"
#define TRIMAT_NAMES_64 TRIMAT_FIRST_30 ",%30,%31"
#define TRIMAT_NAMES_96 TRIMAT_FIRST_30 TRIMAT_TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47"
#define TRIMAT_NAMES_128 TRIMAT_FIRST_60 ",%60,%61,%62,%63"
#define TRIMAT_NAMES_192 TRIMAT_FIRST_60 TRIMAT_TEN(6) TRIMAT_TEN(7) TRIMAT_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define TRIMAT_NAMES_256 TRIMAT_FIRST_120 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define TRIMAT_D_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define TRIMAT_D_32(i) TRIMAT_D_8(i), TRIMAT_D_8(i + 4), TRIMAT_D_8(i + 8), TRIMAT_D_8(i + 12)
#define TRIMAT_D_64(i) TRIMAT_D_32(i), TRIMAT_D_32(i + 16)
#define TRIMAT_D_96(i) TRIMAT_D_64(i), TRIMAT_D_32(i + 32)
#define TRIMAT_D_128(i) TRIMAT_D_64(i), TRIMAT_D_64(i + 32)
#define TRIMAT_D_192(i) TRIMAT_D_128(i), TRIMAT_D_64(i + 64)
#define TRIMAT_D_256(i) TRIMAT_D_128(i), TRIMAT_D_128(i + 64)

#define TRIMAT_WGMMA(n, types, flag, operands, ...)                                                          \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #flag ", 0;\nwgmma.mma_async.sync.aligned.m64n" #n types \
               " {" TRIMAT_NAMES_##n "}, " operands ";\n}"                                                   \
               : TRIMAT_D_##n(0)                                                                             \
               : "r"(int(accumulate)), __VA_ARGS__)

#define TRIMAT_WGMMA_TYPES(n, flag, operands, transposes, ...)                                               \
  if constexpr (kSame<In, Half>) TRIMAT_WGMMA(n, "k16.f32.f16.f16", flag, operands transposes, __VA_ARGS__); \
  if constexpr (kSame<In, BFloat16>)                                                                         \
    TRIMAT_WGMMA(n, "k16.f32.bf16.bf16", flag, operands transposes, __VA_ARGS__);                            \
  if constexpr (kSame<In, float>) TRIMAT_WGMMA(n, "k8.f32.tf32.tf32", flag, operands, __VA_ARGS__);

// Defines wgmma<In>(d, a, b, accumulate) for `a` in shared memory and for `a` as an mma.sync fragment.
// The second form subtracts the product if kSign is -1.
#define TRIMAT_DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6, i7)                                            \
  template <class In, bool kA, int kAPanel, bool kB, int kBPanel>                                         \
  TRIMAT_INLINE void wgmma(float (&d)[n / 2], SharedOperand<kA, kAPanel> a, SharedOperand<kB, kBPanel> b, \
                           bool accumulate) {                                                             \
    static_assert(sizeof(In) == 2 || (kA && kB), "TF32 operands must be K-major");                        \
    TRIMAT_WGMMA_TYPES(n, i0, "%" #i1 ", %" #i2 ", p, 1, 1", ", %" #i3 ", %" #i4, "l"(a.descriptor()),    \
                       "l"(b.descriptor()), "n"(int(!kA)), "n"(int(!kB)))                                 \
  }                                                                                                       \
  template <class In, int kSign = 1, bool kB, int kBPanel>                                                \
  TRIMAT_INLINE void wgmma(float (&d)[n / 2], const uint32(&a)[4], SharedOperand<kB, kBPanel> b,          \
                           bool accumulate) {                                                             \
    static_assert(sizeof(In) == 2 || kB, "TF32 operands must be K-major");                                \
    TRIMAT_WGMMA_TYPES(n, i0, "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, %" #i7 ", 1",       \
                       ", %" #i6, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()),        \
                       "n"(int(!kB)), "n"(kSign))                                                         \
  }

TRIMAT_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
TRIMAT_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
TRIMAT_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
TRIMAT_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
TRIMAT_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
TRIMAT_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)

}  // namespace trimat::sm90
