// Warp specialization: what the warps of attention's forward and backward kernels on Hopper do alike.
#pragma once
#include "arch/wgmma.cuh"
#include "tile/pieces.cuh"
#include "tile/ring.cuh"

namespace trimat::sm90 {

// The two consumers start their products in turn, so that one's exponentials hide under the other's products.
template <bool kEnabled>
struct PingPong {
  int consumer;

  TRIMAT_INLINE void begin() const {
    if (consumer == 1) pass();
  }
  TRIMAT_INLINE void wait() const {
    if (kEnabled) sync_threads(1 + consumer, 2 * kWarpgroup);
  }
  TRIMAT_INLINE void pass() const {
    if (kEnabled) arrive_at<2 * kWarpgroup>(2 - consumer);
  }
  TRIMAT_INLINE void end() const {
    if (consumer == 0) wait();
  }
};

// The running sum of weights @ a stage, which has kPanels panels for each piece.
template <class Total, class Piece, int kPieces, int kRows, int kPanels>
struct WeightedSum {
  static constexpr int kSteps = kRows / kPieceStep;
  Total total{};
  LeftOperand<Piece, kPieces, kRows> weights;

  TRIMAT_INLINE void set_weights(const Fragment<kRows>& tile) {
    weights.set(tile);
#pragma unroll
    for (int i = 0; i < kPieces * kSteps; ++i) pin(weights.x[i % kPieces][i / kPieces]);
    pin(total.x);
  }

  // Tensor cores truncate as they add, so float32 gives them one stage's `part`, and adds that up itself.
  TRIMAT_INLINE void start(Total& part, uint32 stage) {
    const auto first_b = SharedOperand<false, kRows * kLineBytes>::at(stage);
    begin_wgmma();
    for_each_term<kPieces>([&](int weight_piece, int piece, bool first) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma<Piece>(kPieces == 1 ? total.x : part.x, weights.x[weight_piece][step],
                     first_b.step(piece * kPanels * kSteps + step), kPieces == 1 || !first || step);
      }
    });
    commit_wgmma();
  }
};

// One warp prepares a loaded stage. Bit i of a lane's `hidden` turns the row 32 i + lane into zeros.
template <class Stream>
TRIMAT_INLINE void clear_rows(Stream& stream, uint32 hidden) {
  for (int line = lane_index(); hidden; hidden >>= 1, line += 32) {
#pragma unroll 1
    for (int i = 0; hidden & 1 && i < Stream::kPanels * 8; ++i) {
      store_shared(stream.panel(i / 8) + HopperSwizzle::offset(line, i % 8 * kVectorBytes), uint4{});
    }
  }
  publish_to_async();
  stream.mark_prepared();
}

}  // namespace trimat::sm90
