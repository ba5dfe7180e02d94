// Causal probabilities on Hopper. The stores set the pace, so a consumer simply waits for each product.
#include "attention/sm90_pipeline.cuh"

namespace trimat::sm90 {

using Pipeline = AttentionPipeline<Config>;
using Warp = Pipeline::Warp;

extern "C" __global__ void __launch_bounds__(Pipeline::kThreads, 1)
    trimat_probs_sm90(const __grid_constant__ PackedAttention a, const __grid_constant__ TensorMap q_map,
                      const __grid_constant__ TensorMap k_map) {
  extern __shared__ __align__(128) char memory[];
  const Attention& p = a.attention;
  Pipeline pipeline(shared_address(memory));
  const int warp = warp_index() - 4;

  if (warp < 0) {
    give_up_registers<Pipeline::kProducerRegisters>();
    if (warp == -4 && elect_one()) {
      Pipeline::for_each_query_tile(p, [&](BatchIndex batch, int query_tile) {
        const Range range = Warp::Visible{p, batch}.key_tiles(query_tile);
        const int tiles = range.end - range.begin;
        for (int j = 0; j < 2 * tiles; ++j) {
          pipeline.keys.fetch(k_map, range.begin + (j < tiles ? j : j - tiles),
                              map_index(batch, a.packed_strides[kPackedK]));
          if (j == 0 && !Pipeline::kQueriesInRegisters)
            pipeline.queries.fetch(q_map, query_tile, map_index(batch, a.packed_strides[kPackedQ]));
        }
      });
    }
  } else {
    take_registers<Pipeline::kConsumerRegisters>();
    FiniteCheck<float> check;
    Pipeline::for_each_query_tile(p, [&](BatchIndex batch, int query_tile) {
      Pipeline::Queries queries{pipeline.queries, warp};
      queries.acquire(p, batch, Warp::first_query(query_tile, warp));
      const auto scores_of = [&](Warp::Scores& scores, int, auto meanwhile) {
        pipeline.keys.wait();
        queries.multiply(scores, pipeline.keys);
        meanwhile();
        wait_for_wgmma<0>();
        pin(scores.x);
        pipeline.keys.release();
      };
      Warp::store_probabilities(p, batch, query_tile, warp, pipeline.staging(warp), check, scores_of);
      queries.release();
    });
    if (check.fails()) Pipeline::repair(p, warp);
  }
}

}  // namespace trimat::sm90
