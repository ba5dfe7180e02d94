// A whole triangle in shared memory, and the rows that are solved with it: a lane has one row, and goes along
// it eight columns at a time. The order is a run-time number, so a ragged edge costs only its own size.
#pragma once
#include "solves/staged.cuh"

namespace trimat::solves {

// These move the first `count` of eight elements.
template <class T>
TRIMAT_INLINE void fetch_eight(T* to, int to_step, const T* from, int64 from_step, int count) {
#pragma unroll
  for (int i = 0; i < 8; ++i, from = opaque(from + from_step))
    sm80::copy_element_async(i < count, to + i * to_step, from);
}
template <class T>
TRIMAT_INLINE void store_eight(T* to, int64 step, const Eight<T>& x, int count) {
#pragma unroll
  for (int i = 0; i < 8; ++i, to = opaque(to + step)) store_if(i < count, to, x.at[i]);
}

// Eight rows have the same length, and an odd number of vectors between them, which spreads them over all
// banks. What lies right of the diagonal is garbage, and so are the rows that fill up the last eight.
template <class T>
struct PackedTriangle {
  static constexpr int kVector = kVectorBytes / sizeof(T);
  T* data;
  int n;

  TRIMAT_INLINE T* row(int i) const {
    const uint32 own = i, first = own / 8 * 8;
    return data + first * (first / 2 + 4 + kVector) + own % 8 * pitch(first);
  }
  static TRIMAT_INLINE int pitch(int first) { return first + 8 + kVector; }

  // The block starts to copy it, with its lanes along the shorter stride.
  TRIMAT_INLINE void fetch(View<const T> a) const {
    const int lane = threadIdx.x % 32, start = threadIdx.x / 32 * 8, step = blockDim.x / 32 * 8;
    if (llabs(a.row_stride) < llabs(a.col_stride)) {
      for (int first = start; first < n; first += step)
#pragma unroll 1
        for (int i = first + lane; i < n; i += 32)
          fetch_eight(row(i) + first, 1, &a(i, first), a.col_stride, i - first + 1);
    } else if (a.col_stride == 1 && (a.row_stride | n | uint64(a.data) / sizeof(T)) % kVector == 0) {
      for (int first = start; first < n; first += step) {
        const int i = first + lane / 4;
        T* const to = row(i);
        const T* const from = &a(i, 0);
#pragma unroll 1
        for (int col = lane % 4 * kVector; col <= i && i < n; col += 4 * kVector)
          sm80::copy_vector_async(true, to + col, from + col);
      }
    } else {
      for (int first = start; first < n; first += step)
#pragma unroll 1
        for (int col = lane; col < min(first + 8, n); col += 32)
          fetch_eight(row(first) + col, pitch(first), &a(first, col), a.row_stride, n - first);
    }
  }
};

// Calls `subtract(k)` for the columns [start, end) by eights, and `end_run()` after each run of them.
//
// The first eight terms are subtracted one by one, which rounds only what remains: they hold nearly all of a
// smooth kernel matrix. The others are added up apart, or each would be rounded at the size of the result.
// Longer runs would call for more jitter.
template <class Subtract, class EndRun>
TRIMAT_INLINE void in_runs(int start, int end, Subtract subtract, EndRun end_run) {
  constexpr int kRun = 16;
  int k = start, stop = min(start + 8, end);
#pragma unroll 1
  do {
#pragma unroll 1
    for (; k < stop; k += 8) subtract(k);
    end_run();
    stop = min(k + kRun, end);
  } while (k < end);
}

// These give `weigh` of the columns [first, first + 8) of the lane's row, less the terms of its columns
// [start, first). `row(i)` is the i-th of the warp's `rows`. kConjugates is for the triangle. All lanes call
// them.
template <bool kConjugates, class T, class Row, class Weigh>
TRIMAT_INLINE Eight<T> remainder(PackedTriangle<T> triangle, Row row, int rows, int start, int first,
                                 Weigh weigh) {
  const int lane = threadIdx.x % 32;
  Eight<T> total = {};
  if (lane >= rows) return total;
  const T *const own = row(lane), *const others = triangle.row(first);
  auto part = Eight<T>::read(own + first);
#pragma unroll
  for (T& value : part.at) value = weigh(value);
  in_runs(
      start, first,
      [&](int k) {
        const auto left = Eight<T>::read(own + k);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const auto right = Eight<T>::read(others + j * triangle.pitch(first) + k);
#pragma unroll
          for (int i = 0; i < 8; ++i)
            part.at[j] = fma(-left.at[i], conjugate(right.at[i], kConjugates), part.at[j]);
        }
      },
      [&] {
#pragma unroll
        for (int j = 0; j < 8; ++j) total.at[j] += part.at[j], part.at[j] = 0;
      });
  return total;
}

// float64 goes by the tensor cores, which round as FMAs do and read a third as much of shared memory.
template <bool kConjugates, class Row, class Weigh>
TRIMAT_INLINE Eight<double> remainder(PackedTriangle<double> triangle, Row row, int rows, int start,
                                      int first, Weigh weigh) {
  using Two = Pair<double>;
  const int lane = threadIdx.x % 32, group = lane / 4, col = lane % 4 * 2;
  const int place = group % 2 * 4 + group / 2;  // rows four apart share no bank
  const double* const other = triangle.row(first + group) + col;
  const auto pair = [](const double* at) { return *reinterpret_cast<const Two*>(at); };
  double* own[4];
  double part[2][4], total[2][4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    own[i] = row(min(8 * i + place, rows - 1)) + col;
    const Two given = pair(own[i] + first);
    part[i / 2][i % 2 * 2] = weigh(given.first), part[i / 2][i % 2 * 2 + 1] = weigh(given.second);
  }
  in_runs(
      start, first,
      [&](int k) {
        const Two right = pair(other + k);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (half && rows <= 16) break;
          const Two top = pair(own[2 * half] + k), bottom = pair(own[2 * half + 1] + k);
          sm80::mma<double>(part[half], {top.first, bottom.first}, {-right.first});
          sm80::mma<double>(part[half], {top.second, bottom.second}, {-right.second});
        }
      },
      [&] {
#pragma unroll
        for (int i = 0; i < 8; ++i) total[i / 4][i % 4] += part[i / 4][i % 4], part[i / 4][i % 4] = 0;
      });
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2, at = i % 2 * 2;
    if (8 * i + place < rows)
      *reinterpret_cast<Two*>(own[i] + first) = {total[half][at], total[half][at + 1]};
  }
  __syncwarp();
  return lane < rows ? Eight<double>::read(row(lane) + first) : Eight<double>{};
}

// Substitution with the corner at `first`. `divide(j, value)` divides by its j-th diagonal element.
template <bool kConjugates, class T, class Divide>
TRIMAT_INLINE void solve_corner(PackedTriangle<T> triangle, int first, Eight<T>& x, Divide divide) {
  const T* const corner = triangle.row(first) + first;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const auto row = Eight<T>::read(corner + j * triangle.pitch(first));
#pragma unroll
    for (int k = 0; k < j; ++k) x.at[j] = fma(-x.at[k], conjugate(row.at[k], kConjugates), x.at[j]);
    x.at[j] = divide(j, x.at[j]);
  }
}

}  // namespace trimat::solves
