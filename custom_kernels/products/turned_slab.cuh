// Stores a slab of an unaligned result. Straight from registers, each store would fill parts of many sectors.
// Turned around in shared memory, a warp's lanes take neighbours, in the mirror image too.
#pragma once
#include "products/schedule.cuh"
#include "tile/fragment.cuh"
#include "tile/lane_writer.cuh"

namespace trimat {

template <class Out, int kCols>
struct TurnedSlab {
  using Sum = Accumulator<Out>;
  Sum rows[kSlabRows][kCols + 1];

  TRIMAT_INLINE void store(const Sum (&x)[kCols / 2], const Product& p, BatchIndex batch, int top, int left) {
    __syncwarp();
    for_each_in_slab<kCols / 2>(0, 0, [&](int i, int row, int col) { rows[row][col] = x[i]; });
    __syncwarp();
    Out* d = static_cast<Out*>(p.d) + p.d_strides.start(batch);
#pragma unroll 1
    for (int mirrored = 0; mirrored <= p.mirrors(); ++mirrored) {
      const int64 down = mirrored ? p.d_strides.col : p.d_strides.row,
                  across = mirrored ? p.d_strides.row : p.d_strides.col;
      if (across <= down) {
        store_by<(kCols < 32 ? kCols : 32)>(d, down, across, p.stored(), top, left);
      } else {
        store_by<32 / kSlabRows>(d, down, across, p.stored(), top, left);
      }
    }
  }

 private:
  // kAcross lanes share a row.
  template <int kAcross>
  TRIMAT_INLINE void store_by(Out* d, int64 down, int64 across, Region region, int top, int left) const {
    const int lane = opaque(threadIdx.x) % 32, first = lane % kAcross;
#pragma unroll 4
    for (int row = lane / kAcross; row < kSlabRows; row += 32 / kAcross) {
      const LaneWriter<Out, 0> line(region, top + row, left + first);
      Out* at = d + (top + row) * down + (left + first) * across;
#pragma unroll
      for (int col = 0; col < kCols; col += kAcross, at += kAcross * across)
        store_if(line.has(col), at, convert<Out>(rows[row][first + col]));
    }
  }
};

}  // namespace trimat
