// A tensor with the caller's own sizes and strides, for the reference kernels.
#pragma once
#include "arch/numeric.cuh"

namespace trimat {

struct RawLayout {
  static constexpr int kMaxRank = 40;
  int64 rows, cols, row_stride, col_stride;
  int64 rank, sizes[kMaxRank], strides[kMaxRank];  // of the batch

  TRIMAT_INLINE int64 matrices() const {
    int64 count = 1;
#pragma unroll 1
    for (int axis = 0; axis < rank; ++axis) count *= sizes[axis];
    return count;
  }

  TRIMAT_INLINE int64 start(int64 matrix) const {
    int64 offset = 0;
#pragma unroll 1  // each division is long, and would be slow to compile
    for (int axis = rank - 1; axis >= 0; matrix /= sizes[axis--])
      offset += matrix % sizes[axis] * strides[axis];
    return offset;
  }

  TRIMAT_INLINE int64 at(int64 row, int64 col) const { return row * row_stride + col * col_stride; }
};

}  // namespace trimat
