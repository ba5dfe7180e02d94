// Ampere's asynchronous copy and warp-wide matrix instructions.
#pragma once
#include "arch/shared_memory.cuh"

namespace trimat::sm80 {

// Copies `bytes` (0 to 16) and fills the rest of the 16 with zeros.
TRIMAT_INLINE void copy_async(uint32 shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(bytes)
               : "memory");
}
// Copies all 16 bytes or nothing, without a branch.
TRIMAT_INLINE void copy_async_if(bool wanted, uint32 shared, const void* global) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;\n}" ::
          "r"(shared),
      "l"(global), "r"(int(wanted))
      : "memory");
}
// The same two for a word of 4, 8 or 16 bytes, which needs only that alignment.
template <int kSize>
TRIMAT_INLINE void copy_word_async(uint32 shared, const void* global, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global), "n"(kSize),
               "r"(bytes)
               : "memory");
}
template <int kSize>
TRIMAT_INLINE void copy_word_async_if(bool wanted, uint32 shared, const void* global) {
  if constexpr (kSize == kVectorBytes)
    copy_async_if(wanted, shared, global);
  else
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p cp.async.ca.shared.global.L2::256B [%0], [%1], %3;\n}" ::
            "r"(shared),
        "l"(global), "r"(int(wanted)), "n"(kSize)
        : "memory");
}
TRIMAT_INLINE void copy_float_async_if(bool wanted, float* shared, const float* global) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p cp.async.ca.shared.global.L2::128B [%0], [%1], 4;\n}" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(int(wanted))
      : "memory");
}
TRIMAT_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
TRIMAT_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// d += a @ b on a 16x8 tile, over 16 of k for 16-bit types and 8 for TF32 (In = float).
// With g = lane / 4 and t = lane % 4, d holds (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
template <class In>
TRIMAT_INLINE void mma(float (&d)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
#define TRIMAT_MMA(shape_and_types)                                                                          \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kSame<In, Half>) TRIMAT_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  if constexpr (kSame<In, BFloat16>) TRIMAT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  if constexpr (kSame<In, float>) TRIMAT_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#undef TRIMAT_MMA
}

// The same in float64, over 4 of k. Hopper needs the larger shape for its full rate.
template <class In>
TRIMAT_INLINE void mma(double (&d)[4], const double (&a)[2], const double (&b)[1]) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(b[0]));
#else
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(d[2 * i]), "+d"(d[2 * i + 1])
        : "d"(a[i]), "d"(b[0]));
  }
#endif
}

}  // namespace trimat::sm80
