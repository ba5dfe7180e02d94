// A block of an operand in shared memory: some rows (of a, or columns of b) by 128 bytes of k.
// K-major, it has a line for each row. Otherwise it is square panels, each with a line for each k.
#pragma once
#include "arch/shared_memory.cuh"
#include "tile/band.cuh"

namespace trimat {

template <class T, bool kKMajor, class Swizzle>
struct OperandTile {
  static constexpr int kBlockK = kLineBytes / sizeof(T);
  static constexpr int kPerVector = kVectorBytes / sizeof(T);
  static constexpr int kStepK = 32 / sizeof(T);  // of one matrix instruction
  static constexpr int kSteps = kBlockK / kStepK;
  using Register = Either<sizeof(T) == 8, double, uint32>;
  static constexpr int kRegisters = 16 / sizeof(Register);

  uint32 address;

  // `row` is a multiple of 8, and of kBlockK unless the tile is K-major.
  TRIMAT_INLINE OperandTile from_row(int row) const { return {address + row * kLineBytes}; }

  TRIMAT_INLINE uint32 element(uint32 row, uint32 k) const {
    return address +
           (kKMajor ? Swizzle::offset(row, k * sizeof(T))
                    : row / kBlockK * kBlockK * kLineBytes + Swizzle::offset(k, row % kBlockK * sizeof(T)));
  }

  // Calls visit(offset in the tile, along, line) for each TMA box of rows [first, first + kRows) of a block.
  template <int kRows, class Visit>
  static TRIMAT_INLINE void for_each_box(int top, int first, int block, Visit visit) {
    constexpr int kBoxRows = kKMajor ? kRows : kBlockK;
    static_assert(kRows % kBoxRows == 0);
    // The eight boxes of a wide float64 tile would take more registers than a producer has.
    constexpr int kBoxes = kRows / kBoxRows, kUnrolled = sizeof(T) == 8 && kBoxes == 8 ? 2 : kBoxes;
#pragma unroll kUnrolled
    for (int box = 0; box < kBoxes; ++box) {
      const int row = first + box * kBoxRows, k = block * kBlockK;
      visit(row * kLineBytes, kKMajor ? k : top + row, kKMajor ? top + row : k);
    }
  }

  // 16 rows by one step of k, as mma.sync and wgmma want them: as one fragment of a, or with kPairOfB
  // as two fragments of b, in the two halves of x.
  template <bool kPairOfB>
  TRIMAT_INLINE void load_fragment(Register (&x)[kRegisters], uint32 row, uint32 step) const {
    const uint32 lane = threadIdx.x % 32, k = step * kStepK;
    const auto row_of = [&](uint32 quarter) { return row + (kPairOfB ? quarter / 2 : quarter % 2) * 8; };
    const auto k_of = [&](uint32 quarter) {
      return k + (kPairOfB ? quarter % 2 : quarter / 2) * (kStepK / 2);
    };
    if constexpr (sizeof(T) == 8) {
      for (int i = 0; i < 2; ++i) x[i] = load_shared<T>(element(row + 8 * i + lane / 4, k + lane % 4));
    } else if constexpr (kKMajor) {
      load_matrices<false>(element(row_of(lane / 8) + lane % 8, k_of(lane / 8)), x[0], x[1], x[2], x[3]);
    } else if constexpr (sizeof(T) == 2) {
      load_matrices<true>(element(row_of(lane / 8), k_of(lane / 8) + lane % 8), x[0], x[1], x[2], x[3]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        x[i] = __float_as_uint(load_shared<T>(element(row_of(i) + lane / 4, k_of(i) + lane % 4)));
    }
  }

  // A fragment of a, for 32-bit elements that are not K-major. Neighbouring lines share their banks, so odd
  // lanes take the two halves of k in the other order.
  TRIMAT_INLINE void load_words_across_banks(uint32 (&x)[4], uint32 row, uint32 step) const {
    const uint32 lane = threadIdx.x % 32, odd = lane % 2;
    const auto word = [&](uint32 down, uint32 half) {
      return __float_as_uint(load_shared<float>(element(row + down + lane / 4, lane % 4 + 4 * half) +
                                                step * kStepK * kLineBytes));
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32 first = word(8 * i, odd), second = word(8 * i, 1 - odd);
      x[i] = odd ? second : first, x[i + 2] = odd ? first : second;
    }
  }

  // Overwrites what lies outside the band with zeros, and a unit diagonal with ones.
  // It selects, and never multiplies: the other triangle may hold NaN. Kernel arguments come by reference,
  // so that they are read only where a block is masked.
  template <int kRows, int kThreads>
  TRIMAT_INLINE void mask(const Band& band, const int& unit, int row, int k, uint32 thread) const {
    static_assert(kRows % kBlockK == 0);
    constexpr int kDirection = kKMajor ? 1 : -1;
    const uint32 span = band.high - band.low;
#pragma unroll 4
    for (uint32 line = thread / 8; line < kRows; line += kThreads / 8) {
      const uint32 along = thread % 8 * kPerVector;
      const uint32 i = kKMajor ? line : line / kBlockK * kBlockK + along,
                   j = kKMajor ? along : line % kBlockK;
      const int offset = k + int(j) - row - int(i);  // column - row, of the vector's first element
      const uint32 at = element(i, j);
      uint4 vector = load_shared<uint4>(at);
      uint32* words = &vector.x;
#pragma unroll
      for (int e = 0; e < kPerVector; ++e) {
        if (uint32(offset + kDirection * e - band.low) > span) set(words, e, 0);
      }
      if (unit) {
#pragma unroll
        for (int e = 0; e < kPerVector; ++e) {
          if (offset + kDirection * e == 0) set(words, e, kOne);
        }
      }
      store_shared(at, vector);
    }
  }

  template <int kRows, int kThreads>
  TRIMAT_INLINE void clear(uint32 thread) const {
#pragma unroll 2
    for (uint32 at = thread * kVectorBytes; at < kRows * kLineBytes; at += kThreads * kVectorBytes)
      store_shared(address + at, uint4{});
  }

 private:
  // The bits of 1.0; for float64, the high word.
  static constexpr uint32 kOne = kSame<T, Half>       ? 0x3c00
                                 : kSame<T, BFloat16> ? 0x3f80
                                 : kSame<T, float>    ? 0x3f800000
                                                      : 0x3ff00000;

  static TRIMAT_INLINE void set(uint32* words, int e, uint32 bits) {
    if constexpr (sizeof(T) == 2) {
      words[e / 2] = (words[e / 2] & (0xffff0000 >> e % 2 * 16)) | bits << e % 2 * 16;
    } else if constexpr (sizeof(T) == 4) {
      words[e] = bits;
    } else {
      words[2 * e] = 0, words[2 * e + 1] = bits;
    }
  }
};

}  // namespace trimat
