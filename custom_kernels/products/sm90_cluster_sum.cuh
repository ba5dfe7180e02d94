// Split-K within a cluster. Each block has multiplied a stretch of k for one tile. It then sends each piece
// of its sums to the block that owns the piece, which adds them in the order of k, and runs the epilogue.
#pragma once
#include "arch/cluster.cuh"
#include "products/epilogue.cuh"

namespace trimat::sm90 {

// A piece is two vectors in each lane of a warp, and the blocks own the pieces of a tile in turn.
template <class Pipeline>
struct ClusterSum {
  using In = typename Pipeline::In;
  using Out = typename Pipeline::Out;
  using Sum = Accumulator<In>;
  static constexpr int kWarps = 4 * Pipeline::kConsumers, kPerVector = kVectorBytes / sizeof(Sum);
  static constexpr int kCols = 4 * kPerVector, kAcross = Pipeline::kTileN / kCols;
  static constexpr int kPieces = Pipeline::kTileM / kSlabRows * kAcross, kHalfBytes = 32 * kVectorBytes;

  const EngineArguments& args;
  Pipeline pipeline;
  uint32 splits = args.schedule.splits, rank = blockIdx.x % splits;

  // The inbox takes the place of the stages' a, which no other warps than the consumers touch.
  TRIMAT_INLINE uint32 address(uint32 slot, uint32 sender, int half) const {
    constexpr int kPerStage = Pipeline::kABytes / (2 * kHalfBytes), kMostSplits = 8;
    static_assert(kPieces + kMostSplits - 1 <= Pipeline::kStages * kPerStage);
    const uint32 index = slot * splits + sender;
    return pipeline.a_of(index / kPerStage) + (index % kPerStage * 2 + half) * kHalfBytes +
           threadIdx.x % 32 * kVectorBytes;
  }
  TRIMAT_INLINE void sync_consumers() const { sync_threads(1 + Pipeline::kConsumers, 32 * kWarps); }

  // Each consumer warp calls it with its slabs, which lie one below the other from (row, col).
  template <int kSlabs, int kPerSlab>
  TRIMAT_INLINE void run(const Sum (&sums)[kSlabs][kPerSlab], uint32 warp, BatchIndex batch, uint32 row,
                         uint32 col) const {
    const uint32 down = row % Pipeline::kTileM, across = col % Pipeline::kTileN;
    const uint32 owned = (kPieces + splits - 1 - rank) / splits;
    sync_consumers(), sync_cluster();  // every block has read its last stage
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      send(sums[slab], (down / kSlabRows + slab) * kAcross + across / kCols);
    const Barrier arrived = pipeline.sums_arrived();
    if (warp == 0 && elect_one()) arrived.arrive_expecting(owned * (splits - 1) * 2 * kHalfBytes);
    sync_consumers();
    arrived.wait(0);
#pragma unroll 1
    for (uint32 slot = warp; slot < owned; slot += kWarps) {
      const uint32 piece = slot * splits + rank;
      finish(slot, batch, row - down + piece / kAcross * kSlabRows, col - across + piece % kAcross * kCols);
    }
  }

 private:
  template <int kCount>
  TRIMAT_INLINE void send(const Sum (&slab)[kCount], uint32 first_piece) const {
    uint32 slot = first_piece / splits, owner = first_piece % splits;
#pragma unroll
    for (int i = 0; i < kCount / kPerVector; ++i) {
      uint4 vector;
      memcpy(&vector, slab + i * kPerVector, kVectorBytes);
      const uint32 to = address(slot, rank, i % 2);
      owner == rank ? store_shared(to, vector)
                    : store_in_block(owner, to, vector, pipeline.sums_arrived().address);
      if (i % 2 && ++owner == splits) owner = 0, ++slot;
    }
  }

  TRIMAT_INLINE void finish(uint32 slot, BatchIndex batch, int row, int col) const {
    const Product& p = args.product;
    if (!p.stored().touches(row, col, kSlabRows, kCols)) return;
    Sum total[2 * kPerVector] = {};
#pragma unroll 4
    for (uint32 sender = 0; sender < splits; ++sender) {
      Sum part[2 * kPerVector];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 vector = load_shared<uint4>(address(slot, sender, half));
        memcpy(part + half * kPerVector, &vector, kVectorBytes);
      }
#pragma unroll
      for (int i = 0; i < 2 * kPerVector; ++i) total[i] += part[i];
    }
#pragma unroll
    for (Sum& sum : total) sum *= Sum(p.alpha);
    finish_slab<In, Out>(total, p, batch, row, col);
    store_slab<Out>(total, args, batch, row, col);
  }
};

}  // namespace trimat::sm90
