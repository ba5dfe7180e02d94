// Causal probabilities on Ampere's tensor cores. Tiles of keys take turns in two buffers.
#include "attention/sm80_tiles.cuh"

namespace trimat::sm80 {

using Block = AttentionBlock<Config>;
using Warp = Block::Warp;

extern "C" __global__ void __launch_bounds__(Block::kThreads, 1)
    trimat_probs_sm80(const __grid_constant__ PackedAttention a) {
  extern __shared__ __align__(128) char memory[];
  const Attention& p = a.attention;
  Block block(a, shared_address(memory));
  block.start();

  const Range tiles = block.key_tiles();
  const auto buffer = [&](int turn) {
    return block.shared + Block::kQueryBytes + turn % 2 * Block::kKeyBytes;
  };
  int turn = 0;
  const auto scores_of = [&](Warp::Scores& scores, int j, auto meanwhile) {
    block.wait_for_tile();
    if (turn + 1 < 2 * (tiles.end - tiles.begin))
      block.copy_keys(buffer(turn + 1), j + 1 < tiles.end ? j + 1 : tiles.begin);
    meanwhile();
    block.multiply_keys(scores, buffer(turn++));
  };
  FiniteCheck<float> check;
  Warp::store_probabilities(p, block.batch, block.query_tile, block.warp, block.staging(), check, scores_of);
  if (check.fails()) Warp::repair(p, block.batch, block.query_tile, block.warp);
}

}  // namespace trimat::sm80
