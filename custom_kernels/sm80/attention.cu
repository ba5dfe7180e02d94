// Fused causal attention on Ampere's tensor cores. Values arrive while keys are multiplied, and the other way round.
#include "sm80/attention_tiles.cuh"

namespace trimat::sm80 {

// Adds weights @ values to `sum`, for the columns from `left` on.
template <int kSize>
TRIMAT_INLINE void multiply_values(Tile<float, 2, kSize, 2>& sum, const LeftOperand<kKeyTile>& weights, uint32 values, int left) {
  const int lane = lane_index();
  for_each_term<kPieces>([&](int weight_piece, int value_piece, bool) {
#pragma unroll
    for (int step = 0; step < kKeyTile / kStep; ++step) {
#pragma unroll
      for (int group = 0; group < kSize / 8; ++group) {
        const uint32 address = matrix_address<kKeyTile, kValuePanels>(values, value_piece, left / 16 + group, lane % 16, lane / 16);
        uint32 b[2][2];
        load_matrices<true>(address + step * kStep * kLineBytes, b[0][0], b[0][1], b[1][0], b[1][1]);
        mma_pair(sum, group, weights.x[weight_piece][step], b);
      }
    }
  });
}

// Tensor cores truncate as they add, so float32 gives them one tile's sum and keeps the long sum to itself.
TRIMAT_INLINE void add_values(Fragment<kValue>& total, const LeftOperand<kKeyTile>& weights, uint32 values) {
  if (kPieces == 1) {
    multiply_values(total, weights, values, 0);
  } else {
#pragma unroll
    for (int left = 0; left < kValue; left += kPanel) {
      Fragment<kPanel> part{};
      multiply_values(part, weights, values, left);
#pragma unroll
      for (int i = 0; i < kPanel / 2; ++i) total.x[left / 2 + i] += part.x[i];
    }
  }
}

}  // namespace trimat::sm80

extern "C" __global__ void __launch_bounds__(trimat::sm80::kThreads)
    trimat_attention_sm80(const __grid_constant__ trimat::Attention p) {
  using namespace trimat;
  using namespace trimat::sm80;
  extern __shared__ __align__(128) char memory[];
  Block block(p, shared_address(memory));
  block.start();

  const uint32 keys = block.shared + kQueryBytes, values = keys + kKeyBytes;
  const int top = block.query_tile * kQueryTile + block.warp * kWarpRows, tiles = key_tiles(p, block.query_tile);
  const int seen_keys = p.keys_before((block.query_tile + 1) * kQueryTile - 1);
  Softmax softmax(p.scale);
  const Visibility visibility(p, block.batch, top, softmax.sign);
  Fragment<kValue> total{};
  for (int j = 0; j < tiles; ++j) {
    block.wait_for_tile();
    // A weight of zero is not enough to hide a value: it may be NaN.
    block.copy<kKeyTile, kValuePanels>(values, p.v, p.v_strides, j * kKeyTile, p.value_size,
                                       [&](int key) { return key < seen_keys && p.key_counts(block.batch, key); });
    Scores scores;
    block.multiply_keys(scores, keys);

    block.wait_for_tile();
    if (j + 1 < tiles) block.copy_keys(keys, j + 1);
    visibility.mask(scores, j * kKeyTile, softmax.sign, minus_infinity<float>());
    softmax.absorb(scores, fragment_lanes());
    scale_rows(total, softmax.shrink.x);
    LeftOperand<kKeyTile> weights;
    weights.set(scores);
    add_values(total, weights, values);
  }
  join_row_sums(softmax.sum, fragment_lanes());
  divide_by_sum(total, softmax.sum);
  ResultRows(p, block.batch, top).store(total, 0, block.staging());
}
