// A tile in shared memory that keeps the orientation and the direction of its source.
#pragma once
#include "arch/element_copy.cuh"
#include "solves/system.cuh"

namespace trimat::solves {

template <class T>
struct alignas(sizeof(T) < 8 ? 2 * sizeof(T) : 16) Pair {
  T first, second;
};

template <class T>
struct alignas(16) Eight {
  T at[8];

  static TRIMAT_INLINE Eight read(const T* from) { return *reinterpret_cast<const Eight*>(from); }
  TRIMAT_INLINE void write(T* to) const { *reinterpret_cast<Eight*>(to) = *this; }
};

// `kThreads` fill it. With `kReversed` the source's strides are negative. The padding spreads the reads of a
// warp over all banks: vectors in a tile of 32 rows, and pairs in a taller one.
template <class T, bool kRowMajor, bool kReversed, int kRows, int kCols, int kThreads>
struct Staged {
  static constexpr int kVector = kVectorBytes / sizeof(T);
  static constexpr int kLength = kRowMajor ? kCols : kRows, kLines = kRowMajor ? kRows : kCols;
  static constexpr int kPitch = kLength + (!kRowMajor || kRows == 32 || kVector == 1 ? kVector
                                           : kCols == 8                              ? 0
                                                                                     : 8);
  static constexpr int kElements = kLines * kPitch;

  T* data;

  TRIMAT_INLINE T& operator()(int row, int col) const {
    return kRowMajor ? in_line(row, col) : in_line(col, row);
  }

  TRIMAT_INLINE Staged from(int row, int col) const {
    const int line = kRowMajor ? row : col, along = kRowMajor ? col : row;
    return {data + (line * kPitch + (kReversed ? -along : along))};
  }

  // `col` is even.
  TRIMAT_INLINE Pair<T> pair(int row, int col) const {
    if constexpr (kRowMajor) {
      const Pair<T> both = reinterpret_cast<const Pair<T>&>((*this)(row, col + kReversed));
      return kReversed ? Pair<T>{both.second, both.first} : both;
    } else {
      return {(*this)(row, col), (*this)(row, col + 1)};
    }
  }

  TRIMAT_INLINE void set_pair(int row, int col, Pair<T> pair) const {
    if constexpr (kRowMajor && !kReversed) {
      reinterpret_cast<Pair<T>&>((*this)(row, col)) = pair;
    } else {
      (*this)(row, col) = pair.first, (*this)(row, col + 1) = pair.second;
    }
  }

  // Starts to copy the elements that `wanted(row, col)` admits, and zeros for the others. A vector is copied
  // whole if its element nearest to the lower left corner is wanted.
  template <class Wanted>
  TRIMAT_INLINE void fetch(View<const T> source, bool by_vectors, Wanted wanted) const {
    if (kVector > 1 && by_vectors) {
      fetch_runs<kVector>(source, wanted);
    } else {
      fetch_runs<1>(source, wanted);
    }
  }

 private:
  TRIMAT_INLINE T& in_line(int line, int along) const {
    return data[line * kPitch + (kReversed ? kLength - 1 - along : along)];
  }

  template <int kRun, class Wanted>
  TRIMAT_INLINE void fetch_runs(View<const T> source, Wanted wanted) const {
    constexpr int kAcross = kLength / kRun, kAtOnce = kThreads / kAcross;
    static_assert(kLines % kAtOnce == 0);
    const int thread = opaque(threadIdx.x) % kThreads, along = thread % kAcross * kRun,
              first = thread / kAcross;
    const int lowest = along + (kReversed ? kRun - 1 : 0);
    const View<const T> lines = kRowMajor ? source : source.transposed();
    const T* from = &lines(first, 0) + lowest * (kRun == 1 ? lines.col_stride : kReversed ? -1 : 1);
#pragma unroll 8
    for (int turn = 0; turn < kLines / kAtOnce; ++turn, from += kAtOnce * lines.row_stride) {
      const int line = first + turn * kAtOnce;
      const bool copies = kRowMajor ? wanted(line, along) : wanted(along + kRun - 1, line);
      if constexpr (kRun == 1) {
        sm80::copy_element_async(copies, &in_line(line, lowest), from);
      } else {
        sm80::copy_vector_async(copies, &in_line(line, lowest), from);
      }
    }
  }
};

}  // namespace trimat::solves
