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
  StoredRow<Config::In, Config::kOptions, Config::kRun> row(p, w.block, w.scores);
  for (uint32 first = row.later_key(); first < row.seen.end; first += row.span()) {
    auto weights = row.read(first);
    row.softmax.absorb(weights, Lanes{1});
  }
  auto weights = row.read(row.first_key());
  row.finish(weights);
  if (!row.exists) return;
  if (Config::kOptions & kStatistics && row.lane == 0)
    store_statistics<Config::In>(row.softmax, 0, p, row.batch, row.query);

  const Strides& strides = w.weights_strides;
  Out* out = static_cast<Out*>(w.weights) + strides.start(row.batch) +
             strides.at(row.query - w.block.top, -w.block.first_key);
  const int end = Config::kKind == kProbs ? p.keys : row.end_of_triangle();
  for (uint32 first = row.first_key();;) {
    Out* to = out + first * strides.col;
#pragma unroll
    for (int i = 0; i < row.kAtOnce; ++i, to += row.step * strides.col) {
      const auto probability = row.counts(i) ? weights.x[i] * row.inverse * row.kept.x[i] : 0;
      store_if(first + i * row.step < end, to, convert<Out>(probability));
    }
    if ((first += row.span()) >= end) return;
    weights = row.read(first);
    row.weigh(weights);
  }
}

}  // namespace trimat
