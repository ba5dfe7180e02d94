// For epilogues: stores a slab straight from registers, with any strides.
#pragma once
#include "arch/predicated.cuh"
#include "tile/band.cuh"

namespace trimat {

// One row of a slab, as one lane holds it: the columns `col` + 8 * j and the next, from x[4 * j] on.
template <class Out, int kPairs>
struct LaneWriter {
  int first, count;  // the offsets from `col` that are stored

  TRIMAT_INLINE LaneWriter(Region region, int row, int col) {
    first = max(region.band().begin(row), 0) - col;
    const int end = row < region.rows ? min(region.band().end(row), region.cols) - col : first;
    count = max(end - first, 0);
  }
  TRIMAT_INLINE bool has(int offset) const { return uint32(offset - first) < uint32(count); }

  template <class Sum>
  TRIMAT_INLINE void store_strided(Out* at, int64 stride, const Sum* x) const {
#pragma unroll
    for (int j = 0; j < kPairs; ++j, at += 8 * stride) {
      store_if(has(8 * j), at, convert<Out>(x[4 * j]));
      store_if(has(8 * j + 1), at + stride, convert<Out>(x[4 * j + 1]));
    }
  }

  template <class Sum>
  TRIMAT_INLINE void store_aligned(Out* at, const Sum* x) const {
#pragma unroll
    for (int j = 0; j < kPairs; ++j) {
      const bool left = has(8 * j), right = has(8 * j + 1);
      if constexpr (sizeof(Out) == 2) {
        const uint32 pair = pack_pair<Out>(x[4 * j], x[4 * j + 1]);
        store_if(left && right, at + 8 * j, pair);
        store_if(left && !right, at + 8 * j, Out{uint16(pair)});
        store_if(right && !left, at + 8 * j + 1, Out{uint16(pair >> 16)});
      } else {
        store_pair_if(left && right, at + 8 * j, x[4 * j], x[4 * j + 1]);
        store_if(left && !right, at + 8 * j, x[4 * j]);
        store_if(right && !left, at + 8 * j + 1, x[4 * j + 1]);
      }
    }
  }
};

}  // namespace trimat
