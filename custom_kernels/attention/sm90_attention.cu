// Fused causal attention on Hopper, by an online softmax as in FlashAttention-3. A consumer starts the scores
// of one tile together with the values of the tile before, and computes the softmax while the values, and
// then the other consumer's products, are under way.
#include "attention/sm90_pipeline.cuh"
#include "attention/sm90_roles.cuh"

namespace trimat::sm90 {

using Pipeline = AttentionPipeline<Config>;
using Warp = Pipeline::Warp;
using Visible = Warp::Visible;
using Scores = Warp::Scores;
constexpr int kPieces = Warp::kPieces, kKeyTile = Warp::kKeyTile, kValue = Warp::kValue;

// Keys run one tile ahead of values, as the consumers need them.
TRIMAT_INLINE void produce(const PackedAttention& a, Pipeline& pipeline, const TensorMap& q_map,
                           const TensorMap& k_map, const TensorMap& v_map) {
  const Attention& p = a.attention;
  Pipeline::for_each_query_tile(p, [&](BatchIndex batch, int query_tile) {
    const Range tiles = Visible{p, batch}.key_tiles(query_tile);
    const auto index = [&](Packed operand) { return map_index(batch, a.packed_strides[operand]); };
    pipeline.keys.fetch(k_map, tiles.begin, index(kPackedK));
    if (!Pipeline::kQueriesInRegisters) pipeline.queries.fetch(q_map, query_tile, index(kPackedQ));
    for (int j = tiles.begin; j < tiles.end; ++j) {
      if (j + 1 < tiles.end) pipeline.keys.fetch(k_map, j + 1, index(kPackedK));
      pipeline.values.fetch(v_map, j, index(kPackedV));
    }
  });
}

// Padding may be NaN, and must not cost a recomputation. Values past the last query's diagonal lie outside
// their tensor map and arrive as zeros. One warp clears the others that no query sees.
TRIMAT_INLINE void clear_hidden_values(const Attention& p, Pipeline::ValueStream& values) {
  Pipeline::for_each_query_tile(p, [&](BatchIndex batch, int query_tile) {
    const Range tiles = Visible{p, batch}.key_tiles(query_tile);
    const int end = tiles.end * kKeyTile, lane = lane_index();
    for (int first = tiles.begin * kKeyTile; first < end; first += kKeyTile) {
      uint32 hidden = 0;
#pragma unroll
      for (int i = 0; i < kKeyTile / 32; ++i) {
        const int key = first + 32 * i + lane;
        hidden |= uint32(key < p.keys && Visible{p, batch}.hides(key)) << i;
      }
      values.wait();
      clear_rows(values, hidden);
    }
  });
}

struct WeightedValues : WeightedSum<Fragment<kValue>, Warp::Piece, kPieces, kKeyTile, Warp::kValuePanels> {
  Fragment<kValue> part;

  TRIMAT_INLINE void start(const Attention& p, const Pipeline::ValueStream& values) {
    values.wait();
    if (Visible{p}.may_hide()) values.wait_until_prepared();
    WeightedSum::start(part, values.panel(0));
  }

  TRIMAT_INLINE void finish(Pipeline::ValueStream& values) {
    wait_for_wgmma<0>();
    pin(kPieces == 1 ? total.x : part.x);
    values.release();
    if (kPieces > 1) {
#pragma unroll
      for (int i = 0; i < kValue / 2; ++i) total.x[i] += part.x[i];
    }
  }
};

TRIMAT_INLINE void consume(const Attention& p, Pipeline& pipeline, int warp) {
  const PingPong<Config::kPingPong> turns{warp / 4};
  FiniteCheck<float> check;
  turns.begin();
  Pipeline::for_each_query_tile(p, [&](BatchIndex batch, int query_tile) {
    const int top = Warp::first_query(query_tile, warp);
    const Range tiles = Visible{p, batch}.key_tiles(query_tile);
    Warp::Softmax softmax(p, batch, top);
    Pipeline::Queries queries{pipeline.queries, warp};
    WeightedValues sum;
    SoftmaxCarry<Fragment<kValue>, kKeyTile> carry;
    Scores scores;
    const auto weigh = [&](int j) {
      pin(scores.x);
      pipeline.keys.release();
      if (j + 1 == tiles.end) queries.release();
      softmax.weigh(scores, j * kKeyTile);
      pin(scores.x);
      // Waiting here, in a branch, keeps ptxas from moving the wait for the values ahead of the softmax.
      if (j + 1 < tiles.end) pipeline.keys.wait();
    };

    queries.acquire(p, batch, top);
    pipeline.keys.wait();
    queries.multiply(scores, pipeline.keys);
    wait_for_wgmma<0>();
    weigh(tiles.begin);
    sum.set_weights(scores);
    for (int j = tiles.begin + 1;;) {
      for (const int stop = min(j + int(carry.kSteps), tiles.end); j < stop; ++j) {
        turns.wait();
        queries.multiply(scores, pipeline.keys);
        sum.start(p, pipeline.values);
        turns.pass();
        wait_for_wgmma<1>();
        weigh(j);
        sum.finish(pipeline.values);
        scale_rows(sum.total, softmax.shrink.x);
        sum.set_weights(scores);
      }
      if (j == tiles.end) break;
      carry.end_run(j - 1 - tiles.begin, softmax, sum.total);
    }
    // Before the last product, so that nothing keeps the rest from overlapping it.
    carry.finish(max(tiles.end - 2 - tiles.begin, 0), softmax, sum.total);
    pin(sum.total.x);
    sum.start(p, pipeline.values);
    join_row_sums(softmax.sum, fragment_lanes());
    sum.finish(pipeline.values);
    Warp::store_results(p, batch, top, softmax, sum.total, pipeline.staging(warp), check);
  });
  turns.end();
  if (check.fails()) Pipeline::repair(p, warp);
}

extern "C" __global__ void __launch_bounds__(Pipeline::kThreads, 1)
    trimat_attention_sm90(const __grid_constant__ PackedAttention a, const __grid_constant__ TensorMap q_map,
                          const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map) {
  extern __shared__ __align__(128) char memory[];
  const Attention& p = a.attention;
  Pipeline pipeline(shared_address(memory));

  if (warp_index() < 4) {
    give_up_registers<Pipeline::kProducerRegisters>();
    const int warp = warp_index();
    if (warp == 0 && elect_one()) produce(a, pipeline, q_map, k_map, v_map);
    if (warp == 1 && Visible{p}.may_hide()) clear_hidden_values(p, pipeline.values);
  } else {
    take_registers<Pipeline::kConsumerRegisters>();
    consume(p, pipeline, warp_index() - 4);
  }
}

}  // namespace trimat::sm90
