// The middle of the forward pass by products, for the options that softmax.cu does not take.
#include "attention/stored_row.cuh"

namespace trimat {

struct Weights {
  const void* scores;
  void* weights;  // these may be the scores
  Attention attention;
  StoredBlock block;
  Strides weights_strides;
};

extern "C" __global__ void __launch_bounds__(Config::kMostThreads, 1)
    trimat_attention_weights(const __grid_constant__ Weights w) {
  using Out = Config::Out;
  const Attention& p = w.attention;
  StoredRow<Config::In, Config::kOptions> row(p, w.block, w.scores);
  for (int64 first = row.seen.begin + row.lane; first < row.seen.end; first += row.kAtOnce * row.step) {
    auto weights = row.read(first);
    row.softmax.absorb(weights, Lanes{1});
  }
  row.join();
  if (!row.exists) return;
  if (Config::kOptions & kStatistics && row.lane == 0)
    store_statistics<Config::In>(row.softmax, 0, p, row.batch, row.query);

  const Strides& strides = w.weights_strides;
  Out* out = static_cast<Out*>(w.weights) + strides.start(row.batch) +
             strides.at(row.query - w.block.top, -w.block.first_key);
  const int end = Config::kKind == kProbs ? p.keys : row.end_of_triangle();
  for (int64 first = w.block.first_key + row.lane; first < end; first += row.kAtOnce * row.step) {
    auto probs = row.read(first);
    row.softmax.normalise(probs);
#pragma unroll
    for (int i = 0; i < row.kAtOnce; ++i) {
      const int64 key = first + i * row.step;
      if (key < end) out[key * strides.col] = convert<Out>(row.sees[i] ? probs.x[i] * row.kept.x[i] : 0);
    }
  }
}

}  // namespace trimat
