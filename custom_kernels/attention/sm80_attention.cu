// Fused causal attention on Ampere's tensor cores, by an online softmax as in FlashAttention-2. Values arrive
// while keys are multiplied, and the other way round.
#include "attention/sm80_tiles.cuh"

namespace trimat::sm80 {

using Block = AttentionBlock<Config>;
using Warp = Block::Warp;
constexpr int kQueryTile = Warp::kQueryTile, kKeyTile = Warp::kKeyTile, kValue = Warp::kValue,
              kValuePanels = Warp::kValuePanels;

// Left to itself, ptxas would spill to fit more blocks.
constexpr int kMinBlocksPerSM = Warp::kPieces * (Warp::kHead + kValue) <= 128 ? 3 * 64 / kQueryTile : 1;

extern "C" __global__ void __launch_bounds__(Block::kThreads, kMinBlocksPerSM)
    trimat_attention_sm80(const __grid_constant__ PackedAttention a) {
  extern __shared__ __align__(128) char memory[];
  const Attention& p = a.attention;
  Block block(a, shared_address(memory));
  block.start();

  const uint32 keys = block.shared + Block::kQueryBytes, values = keys + Block::kKeyBytes;
  const int top = Warp::first_query(block.query_tile, block.warp);
  const Range tiles = block.key_tiles();
  const Range seen = block.visible().keys_of_any(block.query_tile * kQueryTile, kQueryTile);
  Warp::Softmax softmax(p, block.batch, top);
  Fragment<kValue> total{};
  SoftmaxCarry<Fragment<kValue>, kKeyTile> carry;
  for (int j = tiles.begin; j < tiles.end; ++j) {
    block.wait_for_tile();
    // Padding may be NaN, and must not cost a recomputation.
    block.copy<kKeyTile, kValuePanels>(values, kPackedV, j * kKeyTile, p.value_size, [&](int key) {
      return key < seen.end && !block.visible().hides(key);
    });
    Warp::Scores scores;
    block.multiply_keys(scores, keys);

    block.wait_for_tile();
    if (j + 1 < tiles.end) block.copy_keys(keys, j + 1);
    softmax.weigh(scores, j * kKeyTile);
    scale_rows(total, softmax.shrink.x);
    Warp::Weights weights;
    weights.set(scores);
    add_weighted_rows(total, weights, values, p.value_size);
    carry.after_step(j + 1 - tiles.begin, softmax, total);
  }
  let_next_kernel_start();
  carry.finish(tiles.end - tiles.begin, softmax, total);
  join_row_sums(softmax.sum, fragment_lanes());
  FiniteCheck<float> check;
  Warp::store_results(p, block.batch, top, softmax, total, block.staging(), check);
  if (check.fails()) Warp::repair(p, block.batch, block.query_tile, block.warp);
}

}  // namespace trimat::sm80
