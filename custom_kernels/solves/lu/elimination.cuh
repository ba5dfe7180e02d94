// What the kernels that factor share: their arguments, the search for a pivot, and the division by it.
#pragma once
#include "arch/complex.cuh"
#include "arch/roots.cuh"
#include "solves/system.cuh"

namespace trimat {

// a = P @ L @ U, for a whole matrix or for one panel of it.
struct Elimination {
  const void* a;  // may be lu
  void* lu;       // column-major
  int* pivots;    // contiguous
  int* info;
  void* signals;  // zeros, where blocks wait for each other
  void* handoff;  // see columns.cuh and tall.cu
  Strides a_strides, lu_strides, pivots_strides, info_strides;
  uint32 batch[3];
  int rows, cols;
  int before;              // the rows and columns that earlier launches have factored
  int chunks, chunk_rows;  // a column is shared by so many blocks, with so many rows each
  int wave;                // matrices that are in progress at once
  int conj;                // whether a's memory holds its conjugate

  TRIMAT_INLINE uint32 matrices() const { return batch[0] * batch[1] * batch[2]; }

  // Calls for one matrix come in the order of its columns. `failure` counts from 1, and 0 is none.
  TRIMAT_INLINE void report(BatchIndex matrix, int first_column, int failure) const {
    int& word = info[info_strides.start(matrix)];
    const int start = before + first_column;
    if (start == 0 || (failure && word == 0)) word = failure ? start + failure : 0;
  }
};

namespace solves::lu {

[[maybe_unused]] constexpr int kNoRow = 0x7fffffff;

// The bits of an absolute value, which order as it does. NaN is the largest, so a search always ends on a
// row. A row that takes no part has a negative one.
template <class T>
using Magnitude = Either<sizeof(RealPart<T>) == 4, int, int64>;

// The bits of a real type's exponent, and the lowest of them.
template <class T>
constexpr Magnitude<T> kExponent = sizeof(T) == 4 ? 0xffll << 23 : 0x7ffll << 52;
template <class T>
constexpr Magnitude<T> kDoubling = kExponent<T> & -kExponent<T>;

TRIMAT_INLINE int magnitude_of(float x) { return __float_as_uint(x) & 0x7fffffff; }
TRIMAT_INLINE int64 magnitude_of(double x) { return __double_as_longlong(x) & 0x7fffffffffffffff; }

// LAPACK's abs(re) + abs(im). A sum that overflows goes on into the exponent of Inf, and so keeps its order.
template <class T>
TRIMAT_INLINE Magnitude<T> magnitude_of(Complex<T> x) {
  const T sum = fabs(x.re) + fabs(x.im), half = fma(T(0.5), fabs(x.re), T(0.5) * fabs(x.im));
  return is_finite(sum) ? magnitude_of(sum) : min(magnitude_of(half), kExponent<T> - 1) + kDoubling<T>;
}

TRIMAT_INLINE int largest_in_warp(int x) { return __reduce_max_sync(kAllLanes, x); }
TRIMAT_INLINE int64 largest_in_warp(int64 x) {
  const int high = largest_in_warp(int(x >> 32));
  return int64(uint64(high) << 32 | __reduce_max_sync(kAllLanes, x >> 32 == high ? uint32(x) : 0u));
}

template <class T>
struct alignas(2 * sizeof(Magnitude<T>)) Candidate {
  Magnitude<T> magnitude;
  int row;

  // LAPACK's rule: the first row of the largest magnitude.
  TRIMAT_INLINE Candidate or_better(Candidate x) const {
    return x.magnitude > magnitude || (x.magnitude == magnitude && x.row < row) ? x : *this;
  }
  TRIMAT_INLINE Candidate best_in_warp() const {
    const Magnitude<T> largest = largest_in_warp(magnitude);
    return {largest, __reduce_min_sync(kAllLanes, magnitude == largest ? row : kNoRow)};
  }
  // Unless two are nearly equal, this takes the time of one reduction, not of two or three in a row.
  TRIMAT_INLINE int best_lane() const {
    const int lane = threadIdx.x % 32, head = int(magnitude >> 8 * (sizeof(magnitude) - 4)) & ~31;
    const int last = largest_in_warp(head | lane), first = largest_in_warp(head | (31 - lane));
    return rarely((last ^ first) != 31) ? break_tie(*this) : last & 31;
  }

 private:
  static __device__ __noinline__ int break_tie(Candidate own) {
    const Candidate best = own.best_in_warp();
    return __ffs(__ballot_sync(kAllLanes, own.magnitude == best.magnitude && own.row == best.row)) - 1;
  }
};

// Division with no branch, by a divisor that is far from both ends of its range, or else not finite. A
// quotient that can be exact is.
template <class T>
struct CorrectedReciprocal {
  T finite, reciprocal;  // the first is the divisor, or 0

  TRIMAT_INLINE CorrectedReciprocal(T divisor, bool is_finite)
      : finite(is_finite ? divisor : 0), reciprocal(rough_reciprocal(divisor)) {
    if constexpr (sizeof(T) == 8) reciprocal = fma(reciprocal, fma(-finite, reciprocal, T(1)), reciprocal);
  }

  TRIMAT_INLINE T divide(T dividend) const {
    const T estimate = dividend * reciprocal;
    return fma(fma(-estimate, finite, dividend), reciprocal, estimate);
  }
};

// For x of at most the pivot's magnitude. The pivot itself gives exactly 1, so a repeated row cancels. Below
// a zero pivot there are only zeros, which stay.
template <class T, int kCount>
TRIMAT_INLINE void divide_by_pivot(T (&x)[kCount], T pivot) {
  constexpr T kLimit = sizeof(T) == 4 ? 0x1p100 : 0x1p900;
  const T scale = fabs(pivot) < 1 / kLimit ? T(0x1p64) : fabs(pivot) > kLimit ? T(0x1p-64) : 1;
  const CorrectedReciprocal<T> divisor(pivot == 0 ? 1 : pivot * scale, is_finite(pivot));
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] = divisor.divide(x[i] * scale);
}

// x * conj(pivot) / abs(pivot)**2, after a power of two has brought the pivot near 1.
template <class T, int kCount>
TRIMAT_INLINE void divide_by_pivot(Complex<T> (&x)[kCount], Complex<T> pivot) {
  const Magnitude<T> exponent = magnitude_of(largest_part(pivot)) & kExponent<T>;
  const Magnitude<T> inverse = max(kExponent<T> - kDoubling<T> - exponent, kDoubling<T>);
  T scale;
  memcpy(&scale, &inverse, sizeof(T));
  const Complex<T> scaled = pivot * scale;
  // Each product is rounded by itself, or equal ones would not cancel.
  const auto times_conjugate = [&](Complex<T> y) {
    const auto times = [](T a, T b) { return fma(a, b, T(0)); };
    return Complex<T>{times(y.re, scaled.re) + times(y.im, scaled.im),
                      times(y.im, scaled.re) - times(y.re, scaled.im)};
  };
  const T norm = times_conjugate(scaled).re;
  const CorrectedReciprocal<T> divisor(norm == 0 ? 1 : norm, true);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Complex<T> dividend = times_conjugate(x[i] * scale);
    x[i] = {divisor.divide(dividend.re), divisor.divide(dividend.im)};
  }
}

}  // namespace solves::lu
}  // namespace trimat
