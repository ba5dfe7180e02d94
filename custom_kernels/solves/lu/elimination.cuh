// What the kernels that factor share: their arguments, the search for a pivot, and the division by it.
#pragma once
#include "arch/roots.cuh"
#include "solves/system.cuh"

namespace trimat {

// a = P @ L @ U, for a whole matrix or for one panel of it.
struct Elimination {
  const void* a;  // may be lu
  void* lu;       // column-major
  int* pivots;    // contiguous
  int* info;
  void* signals;    // zeros, where blocks wait for each other
  void* proposals;  // see tall.cu
  Strides a_strides, lu_strides, pivots_strides, info_strides;
  uint32 batch[3];
  int rows, cols;
  int before;              // the rows and columns that earlier launches have factored
  int chunks, chunk_rows;  // a column is shared by so many blocks, with so many rows each
  int wave;                // matrices that are in progress at once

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
using Magnitude = Either<sizeof(T) == 4, int, int64>;

TRIMAT_INLINE int magnitude_of(float x) { return __float_as_uint(x) & 0x7fffffff; }
TRIMAT_INLINE int64 magnitude_of(double x) { return __double_as_longlong(x) & 0x7fffffffffffffff; }
TRIMAT_INLINE float value_of(int magnitude) { return __int_as_float(magnitude); }
TRIMAT_INLINE double value_of(int64 magnitude) { return __longlong_as_double(magnitude); }

TRIMAT_INLINE int largest_in_warp(int x) { return __reduce_max_sync(kAllLanes, x); }
TRIMAT_INLINE int64 largest_in_warp(int64 x) {
  const int high = largest_in_warp(int(x >> 32));
  return int64(uint64(high) << 32 | __reduce_max_sync(kAllLanes, x >> 32 == high ? uint32(x) : 0u));
}

template <class T>
struct Candidate {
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
};

// Gives x / pivot for abs(x) <= abs(pivot). It is exact where the quotient is, so a repeated row cancels.
template <class T>
struct Pivot {
  T value, reciprocal;

  // The magnitude is known first, and so the reciprocal is ready when the value comes.
  TRIMAT_INLINE Pivot(Magnitude<T> magnitude, T pivot) : value(pivot) {
    const T size = value_of(magnitude);
    T estimate = rough_reciprocal(size);
    if constexpr (sizeof(T) == 8) estimate = fma(estimate, fma(-size, estimate, T(1)), estimate);
    reciprocal = copysign(estimate, pivot);
  }

  template <int kCount>
  TRIMAT_INLINE void divide(T (&x)[kCount]) const {
    constexpr T kLimit = sizeof(T) == 4 ? 0x1p100 : 0x1p900;
    if (rarely(!(fabs(value) > 1 / kLimit && fabs(value) < kLimit))) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[i] = divide_slowly(x[i], value);
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const T quotient = x[i] * reciprocal;
      x[i] = fma(fma(-quotient, value, x[i]), reciprocal, quotient);
    }
  }

 private:
  // Below a zero pivot there are only zeros, which stay.
  static __device__ __noinline__ T divide_slowly(T x, T pivot) { return pivot == 0 ? x : x / pivot; }
};

}  // namespace solves::lu
}  // namespace trimat
