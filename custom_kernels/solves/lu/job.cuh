// A job of panel.cu: kWidth columns over their full height, in the shared memory of a block or of a cluster.
#pragma once
#include "arch/cluster.cuh"
#include "arch/element_copy.cuh"
#include "solves/lu/elimination.cuh"
#include "tile/vector.cuh"

namespace trimat::solves::lu {

[[maybe_unused]] constexpr int kMostWarps = 8, kMostBlocks = 8;

// In shared memory.
template <class T, int kWidth>
struct Row {
  static constexpr int kLength = Vector<T>::kLength;
  Vector<T> vectors[kWidth / kLength + 1];  // one more, against bank conflicts

  TRIMAT_INLINE T& operator[](int i) { return reinterpret_cast<T*>(vectors)[i]; }

  template <int kCount>
  TRIMAT_INLINE void read(T (&values)[kWidth]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kLength) {
      const Vector<T> vector = vectors[i / kLength];
#pragma unroll
      for (int k = 0; k < kLength; ++k) values[i + k] = vector.at[k];
    }
  }
  template <int kCount>
  TRIMAT_INLINE void write(const T (&values)[kWidth]) {
#pragma unroll
    for (int i = 0; i < kCount; i += kLength) {
      Vector<T> vector;
#pragma unroll
      for (int k = 0; k < kLength; ++k) vector.at[k] = values[i + k];
      vectors[i / kLength] = vector;
    }
  }
};

// A thread works on kRows rows, 32 apart. In a cluster, the diagonal lies in the first block.
template <class Config>
struct PanelJob {
  using T = typename Config::T;
  static constexpr int kWidth = Config::kWidth, kWarpRows = 32 * Config::kRows;
  static constexpr bool kCluster = Config::kCluster;

  const Elimination& p;
  sm90::AllToAll& cluster;
  T* block;  // column-major, with a spare row for those that do not exist
  int rank;
  uint32 flat_matrix;
  int left;  // its first column
  BatchIndex matrix = BatchIndex::of(flat_matrix, p.batch);
  int top = rank * p.chunk_rows, rows = min(p.chunk_rows, p.rows - top);  // this block's

  TRIMAT_INLINE T& at(int row, int col) const { return block[col * (p.chunk_rows + 1) + row]; }
  TRIMAT_INLINE int or_spare(int row) const { return min(row, p.chunk_rows); }
  TRIMAT_INLINE T* lu(int row, int col) const {
    return static_cast<T*>(p.lu) + p.lu_strides.start(matrix) + col * p.lu_strides.col + row;
  }
  TRIMAT_INLINE int* pivots() const { return p.pivots + p.pivots_strides.start(matrix); }
  TRIMAT_INLINE int cols() const { return min(kWidth, p.cols - left); }
  TRIMAT_INLINE int steps_from(int column) const { return min(kWidth, min(p.rows, p.cols) - column); }
  // This thread's first row in the block, where those above `first` are finished.
  TRIMAT_INLINE int first_row(int first) const {
    return (rank ? 0 : first) + threadIdx.x / 32 * kWarpRows + lane_index();
  }

  TRIMAT_INLINE void start_loading() const {
    const auto a = View<const T>::of(p.a, p.a_strides, matrix).from(top, left);
    if (a.row_stride <= a.col_stride) {
#pragma unroll 1
      for (int row = threadIdx.x; row < rows; row += blockDim.x) {
#pragma unroll
        for (int col = 0; col < kWidth; ++col)
          sm80::copy_element_async(col < cols(), &at(row, col), &a(row, min(col, cols() - 1)));
      }
    } else {
      const int col = threadIdx.x % kWidth;
      for (int row = threadIdx.x / kWidth; row < rows; row += blockDim.x / kWidth)
        sm80::copy_element_async(col < cols(), &at(row, col), &a(row, min(col, cols() - 1)));
    }
    if (kComplex<T> && p.conj) conjugate_loaded();
  }

  // An asynchronous copy cannot do that on its way.
  TRIMAT_INLINE void conjugate_loaded() const {
    sm80::commit_copies(), sm80::wait_for_copies<0>();
    __syncthreads();
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
#pragma unroll
      for (int col = 0; col < kWidth; ++col) at(row, col) = conjugate(at(row, col));
    }
  }

  // The first `count` columns of a row of the block go to this row of the matrix.
  TRIMAT_INLINE void store_row(int row, int place, int count) const {
    T values[kWidth], *to = lu(place, left);
#pragma unroll
    for (int col = 0; col < kWidth; ++col) values[col] = at(row, col);
#pragma unroll
    for (int col = 0; col < kWidth; ++col, to += p.lu_strides.col) store_if(col < count, to, values[col]);
  }
};

}  // namespace trimat::solves::lu
