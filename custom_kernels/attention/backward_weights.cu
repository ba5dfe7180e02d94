// The middle of the backward pass by blocks: from a block's stored scores and slopes, its probabilities and
// the gradient of its scores. It takes the softmax again, since the forward pass may have rounded otherwise.
#include "attention/stored_row.cuh"

namespace trimat {

// The first four have the strides of the block.
struct BackwardWeights {
  const void *scores, *slopes;    // q @ k.mT and grad_out @ v.mT
  void *probs, *score_gradients;  // these may be the two above
  void *seeing_q,
      *seeing_grad;  // copies with zeros for the queries that see nothing, and for NaN and Inf in q
  const void *grad_out, *grad_statistics;
  Attention forward;
  StoredBlock block;
  Strides grad_out_strides, grad_statistics_strides;
  int64 head_pitch, value_pitch;
};

using In = Config::In;
using Row = StoredRow<In, Config::kOptions>;
using Sum = Row::Sum;
using Factor =
    Either<kSame<In, Half>, float, In>;  // of the last products. Small weights would underflow float16.

// Those of the run that the row has just read.
TRIMAT_INLINE Row::Run slopes_of(const Row& row, const BackwardWeights& g, int64 first) {
  Row::Run slopes;
#pragma unroll
  for (int i = 0; i < Row::kAtOnce; ++i)
    slopes.x[i] =
        row.kept.x[i] * (row.sees[i] ? static_cast<const Sum*>(g.slopes)[row.at(first + i * row.step)] : 0);
  return slopes;
}

TRIMAT_INLINE void copy_row(const Row& row, void* to, int64 pitch, const void* from, const Strides& strides,
                            int size, bool finite_only) {
  const In* source = static_cast<const In*>(from) + strides.start(row.batch) + row.query * strides.row;
#pragma unroll 4
  for (int col = row.lane; col < size; col += row.step) {
    const Sum x = convert<Sum>(source[col * strides.col]);
    const bool counts = row.softmax.sum[0] != 0 && (!finite_only || is_finite(x));
    static_cast<Factor*>(to)[row.flat * pitch + col] = convert<Factor>(counts ? x : 0);
  }
}

extern "C" __global__ void __launch_bounds__(Config::kMostThreads)
    trimat_attention_backward_weights(const __grid_constant__ BackwardWeights g) {
  const Attention& p = g.forward;
  Row row(p, g.block, g.scores);
  Sum mean[1] = {};
  for (int64 first = row.seen.begin + row.lane; first < row.seen.end; first += Row::kAtOnce * row.step) {
    Row::Run weights = row.read(first);
    const Row::Run slopes = slopes_of(row, g, first);
    row.softmax.absorb(weights, Lanes{1});
    mean[0] *= row.softmax.shrink.x[0];
#pragma unroll
    for (int i = 0; i < Row::kAtOnce; ++i) mean[0] += weights.x[i] * slopes.x[i];
  }
  mean[0] *= row.join();
  join_row_sums(mean, Threads{row.step});
  if (!row.exists) return;

  mean[0] /= row.softmax.sum[0];
  if (g.grad_statistics) {
    const auto of_sum = [&](const void* pairs, const Strides& strides) {
      return static_cast<const Sum*>(pairs)[strides.start(row.batch) + strides.at(row.query, 1)];
    };
    mean[0] -=
        of_sum(p.statistics, p.statistics_strides) * of_sum(g.grad_statistics, g.grad_statistics_strides);
  }
  const Sum scale = p.scale * p.inner_scale;
  const int end = row.end_of_triangle();
  for (int64 first = g.block.first_key + row.lane; first < end; first += Row::kAtOnce * row.step) {
    Row::Run probs = row.read(first);
    const Row::Run slopes = slopes_of(row, g, first);
    row.softmax.normalise(probs);
#pragma unroll
    for (int i = 0; i < Row::kAtOnce; ++i) {
      const int64 key = first + i * row.step;
      if (key >= end) break;
      Sum gradient = probs.x[i] * (slopes.x[i] - mean[0]) * scale;
      if (Config::kOptions & kCapped) gradient *= 1 - row.scores.x[i] * row.scores.x[i];
      const bool counts = row.sees[i] && row.softmax.sum[0] != 0;
      static_cast<Factor*>(g.probs)[row.at(key)] = convert<Factor>(counts ? probs.x[i] * row.kept.x[i] : 0);
      static_cast<Factor*>(g.score_gradients)[row.at(key)] = convert<Factor>(counts ? gradient : 0);
    }
  }
  copy_row(row, g.seeing_q, g.head_pitch, p.q, p.q_strides, p.head_size, true);
  copy_row(row, g.seeing_grad, g.value_pitch, g.grad_out, g.grad_out_strides, p.value_size, false);
}

}  // namespace trimat
