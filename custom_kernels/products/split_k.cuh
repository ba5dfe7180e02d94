// Split-K for kernels without a tile schedule: each split stores a whole result, for split_k_reduce.cu.
#pragma once
#include "products/product.cuh"

namespace trimat {

struct SplitProduct {
  Product product;
  int64 split_stride;  // in elements, from one split's result to the next
  uint32 splits;
  int split_length;

  // The grid is that of one split, `splits` times over.
  TRIMAT_INLINE uint32 blocks() const { return gridDim.x / splits; }
  TRIMAT_INLINE uint32 block() const { return blockIdx.x % blocks(); }
  TRIMAT_INLINE uint32 split() const { return blockIdx.x / blocks(); }

  TRIMAT_INLINE Range own_k() const {
    const int begin = split() * split_length;
    return {begin, begin + min(split_length, product.k - begin)};
  }
  TRIMAT_INLINE int64 own_offset() const { return split() * split_stride; }
};

}  // namespace trimat
