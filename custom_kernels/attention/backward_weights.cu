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
using Row = StoredRow<In, Config::kOptions, Config::kRun>;
using Sum = Row::Sum;
using Factor =
    Either<kSame<In, Half>, float, In>;  // of the last products. Small weights would underflow float16.

// Those of the run that the row has just read.
TRIMAT_INLINE Row::Run slopes_of(const Row& row, const BackwardWeights& g, uint32 first) {
  Row::Run slopes = row.visible_part(static_cast<const Sum*>(g.slopes), first);
#pragma unroll
  for (int i = 0; i < Row::kAtOnce; ++i) slopes.x[i] *= row.kept.x[i];
  return slopes;
}

TRIMAT_INLINE void copy_row(const Row& row, void* to, int64 pitch, const void* from, const Strides& strides,
                            int size, bool finite_only) {
  const In* source = static_cast<const In*>(from) + strides.start(row.batch) + row.query * strides.row;
  Factor* target = static_cast<Factor*>(to) + row.flat * pitch;
  // The two may overlap for all that the compiler knows, so no load would pass a store by itself.
#pragma unroll 1
  for (uint32 first = row.lane; first < size; first += row.span()) {
    In held[Row::kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < Row::kAtOnce; ++i) {
      const uint32 col = first + i * row.step;
      load_if(col < size && row.softmax.sum[0] != 0, source + col * strides.col, held[i]);
    }
#pragma unroll
    for (int i = 0; i < Row::kAtOnce; ++i) {
      const uint32 col = first + i * row.step;
      const Sum x = convert<Sum>(held[i]);
      store_if(col < size, target + col, convert<Factor>(!finite_only || is_finite(x) ? x : 0));
    }
  }
}

extern "C" __global__ void __launch_bounds__(Config::kMostThreads)
    trimat_attention_backward_weights(const __grid_constant__ BackwardWeights g) {
  const Attention& p = g.forward;
  Row row(p, g.block, g.scores);
  Sum mean[1] = {};
  const auto add_to_mean = [&](Sum shrink, const Row::Run& weights, const Row::Run& slopes) {
    mean[0] *= shrink;
#pragma unroll
    for (int i = 0; i < Row::kAtOnce; ++i) mean[0] += weights.x[i] * slopes.x[i];
  };
  for (uint32 first = row.later_key(); first < row.seen.end; first += row.span()) {
    Row::Run weights = row.read(first);
    const Row::Run slopes = slopes_of(row, g, first);
    row.softmax.absorb(weights, Lanes{1});
    add_to_mean(row.softmax.shrink.x[0], weights, slopes);
  }
  Row::Run weights = row.read(row.first_key()), slopes = slopes_of(row, g, row.first_key());
  add_to_mean(row.finish(weights), weights, slopes);
  join_row_sums(mean, Threads{int(row.step)});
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
  for (uint32 first = row.first_key();;) {
    int64 at = row.at(first);
#pragma unroll
    for (int i = 0; i < Row::kAtOnce; ++i, at += row.step * g.block.strides.col) {
      const Sum probability = weights.x[i] * row.inverse;
      Sum gradient = probability * (slopes.x[i] - mean[0]) * scale;
      if (Config::kOptions & kCapped) gradient *= 1 - row.scores.x[i] * row.scores.x[i];
      const bool is_stored = first + i * row.step < end;
      store_if(is_stored, static_cast<Factor*>(g.probs) + at,
               convert<Factor>(row.counts(i) ? probability * row.kept.x[i] : 0));
      store_if(is_stored, static_cast<Factor*>(g.score_gradients) + at,
               convert<Factor>(row.counts(i) ? gradient : 0));
    }
    if ((first += row.span()) >= end) break;
    weights = row.read(first), slopes = slopes_of(row, g, first);
    row.weigh(weights);
  }
  copy_row(row, g.seeing_q, g.head_pitch, p.q, p.q_strides, p.head_size, true);
  copy_row(row, g.seeing_grad, g.value_pitch, g.grad_out, g.grad_out_strides, p.value_size, false);
}

}  // namespace trimat
