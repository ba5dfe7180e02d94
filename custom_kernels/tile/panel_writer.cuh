// For epilogues: a warp stores its slab by TMA, in panels of 16 rows by 128 bytes, with no barrier between
// warps. Rows must be whole, aligned vectors.
#pragma once
#include "tile/row_writer.cuh"

namespace trimat::sm90 {

constexpr int kPanelBytes = kSlabRows * kLineBytes, kSectorBytes = 32;

template <class Out>
struct PanelWriter {
  using Panel = StagedRows<Out, kLineBytes, HopperSwizzle>;
  static constexpr int kCols = kLineBytes / sizeof(Out);

  const TensorMap& map;
  MapIndex batch;
  int top;
  bool streams;  // L2 evicts the panels first

  // Waits until TMA has read what this warp staged before.
  template <int kCount>
  static TRIMAT_INLINE void stage(const float (&x)[kCount], uint32 staging) {
    wait_for_stores<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCount / Panel::kCount; ++i)
      Panel{staging + i * kPanelBytes}.stage(x + i * Panel::kCount, lane_index());
    publish_to_async();
    __syncwarp();
  }

  // One lane calls it, and then commit_stores.
  TRIMAT_INLINE void send(uint32 panel, int left) const { store_box(panel, map, left, top, batch, streams); }

  // For a panel that an edge of the band cuts: the lower edge if `upper`. A sector that is written in part
  // costs memory far more than a whole one, so each goes out in one request.
  TRIMAT_INLINE void store_cut(Panel panel, int left, Out* matrix, int64 stride, Region region,
                               bool upper) const {
    constexpr int kPerVector = kVectorBytes / sizeof(Out), kPerSector = kSectorBytes / sizeof(Out);
    const int lane = late_lane_index();
    const auto columns = [&](int row) {
      const Range all{0, top + row < region.rows ? min(region.cols - left, kCols) : 0};
      return Range{region.band().begin(top + row) - left, region.band().end(top + row) - left}.within(all);
    };
    const auto cut_sector = [&](Range own) { return (upper ? own.begin : own.end) & -kPerSector; };
    Out* first = matrix + top * stride + left;
#pragma unroll
    for (int i = 0; i < kSlabRows; i += 4) {
      const int row = i + lane / 8, col = lane % 8 * kPerVector;
      const Range own = columns(row);
      store_if(own.has(col) && (col & -kPerSector) != cut_sector(own), first + row * stride + col,
               panel.vector(row, col * sizeof(Out)));
    }
#pragma unroll
    for (int i = 0; i < kSlabRows; i += 32 / kPerSector) {
      const int row = i + lane / kPerSector;
      const Range own = columns(row);
      const int col = cut_sector(own) + lane % kPerSector;
      store_if(own.has(col), first + row * stride + col, panel.element(row, col * sizeof(Out)));
    }
  }
};

}  // namespace trimat::sm90
