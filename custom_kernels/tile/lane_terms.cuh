// A warp's product of terms that its lanes have loaded straight from global memory, real or complex.
#pragma once
#include "tile/step.cuh"

namespace trimat::sm80 {

// Lane l holds kTerms of k, of the rows and the columns l / 4 + 8 i. The order of k does not matter as long
// as a and b agree, so the four lanes of a line may share it out in any way.
template <class In, bool k3xTF32, int kRows, int kCols, int kTerms>
struct LaneTerms {
  using Real = RealPart<In>;
  using Sums = Accumulator<Real>[kRows / 16][kCols / 2];

  alignas(16) In a[kRows / 8][kTerms], b[kCols / 8][kTerms];

  TRIMAT_INLINE void add_to(Sums& sums, Sums& imaginary) const {
#pragma unroll
    for (int step = 0; step < kTerms * sizeof(Real) / 8; ++step) {
      add(sums, step, kRe, kRe);
      if constexpr (kComplex<In>)
        add(imaginary, step, kRe, kIm), add(sums, step, kMinusIm, kIm), add(imaginary, step, kIm, kRe);
    }
  }

 private:
  using Operands = Step<Real, k3xTF32, kRows, kCols>;
  enum Part { kRe, kIm, kMinusIm };

  TRIMAT_INLINE void add(Sums& to, int step, Part of_a, Part of_b) const {
    constexpr int kWords = Operands::kRegisters / 2;
    Operands operands;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i)
        operands.a[i / 2][2 * word + i % 2] = word_of(a[i], step * kWords + word, of_a);
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) operands.b[j][word] = word_of(b[j], step * kWords + word, of_b);
    }
    operands.add_to(to);
  }

  // Register number `word` of a line's terms.
  template <class T>
  static TRIMAT_INLINE typename Operands::Register word_of(const T* x, int word, Part part) {
    if constexpr (kComplex<T>) {
      const Real value = part == kRe ? x[word].re : part == kIm ? x[word].im : -x[word].im;
      return word_of(&value, 0, kRe);
    } else if constexpr (sizeof(T) == 2) {
      return x[2 * word].bits | uint32(x[2 * word + 1].bits) << 16;
    } else if constexpr (sizeof(T) == 4) {
      return __float_as_uint(x[word]);
    } else {
      return x[word];
    }
  }
};

}  // namespace trimat::sm80
