// The middle of the backward pass by blocks: from a block's stored scores and slopes, its probabilities and
// the gradient of its scores. It takes the softmax again, since the forward pass may have rounded otherwise.
#include "arch/overlap.cuh"
#include "attention/visibility.cuh"
#include "attention/weighing.cuh"

namespace trimat {

// The first six are buffers with the block's rows of all matrices, one after the other.
struct BackwardWeights {
  const void *scores, *slopes;    // q @ k.mT and grad_out @ v.mT
  void *probs, *score_gradients;  // these may be the two above
  void *seeing_q, *seeing_grad;   // copies with zeros for the queries that see nothing, which may be NaN
  const void *grad_out, *grad_statistics;
  Attention forward;
  Strides grad_out_strides, grad_statistics_strides;
  int64 pitch, head_pitch, value_pitch;
  int top, rows, first_key;
};

using In = Config::In;
using Sum = Accumulator<In>;
constexpr int kOptions = Config::kOptions, kAtOnce = 4;
using Run = RegisterTile<Sum, 1, kAtOnce>;
using Visible = Visibility<1, 1, kOptions>;

// One thread's keys of a row, a run at a time.
struct Row {
  const BackwardWeights& g;
  BatchIndex batch;
  int query, step;
  int64 offset;  // of key 0 in the buffers
  Range seen;
  uint32 seed;

  Run scores, slopes, kept;
  bool sees[kAtOnce];

  // Gives the scores as OnlineSoftmax takes them.
  TRIMAT_INLINE Run read(int64 first, Sum sign) {
    const Attention& p = g.forward;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64 key = first + i * step;
      sees[i] = seen.begin <= key && key < seen.end && p.key_counts(batch, key);
      scores.x[i] = sees[i] ? static_cast<const Sum*>(g.scores)[offset + key] : 0;
      slopes.x[i] = sees[i] ? static_cast<const Sum*>(g.slopes)[offset + key] : 0;
    }
    if constexpr (kOptions & kCapped) cap_scores<In>(scores, Sum(p.inner_scale));
    Run masked;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      kept.x[i] = !(kOptions & kDropout) ? 1 : Dropout(p).keeps(seed, first + i * step) ? p.kept_factor : 0;
      slopes.x[i] *= kept.x[i];
      masked.x[i] = sees[i] ? sign * scores.x[i] : minus_infinity<Sum>();
    }
    return masked;
  }

  TRIMAT_INLINE void copy(void* to, int64 start, const void* from, const Strides& strides, int lane, int size,
                          bool counts) const {
    const In* source = static_cast<const In*>(from) + strides.start(batch) + query * strides.row;
#pragma unroll 4
    for (int col = lane; col < size; col += step)
      static_cast<In*>(to)[start + col] = counts ? source[col * strides.col] : In{};
  }
};

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(Config::kMostThreads)
    trimat_attention_backward_weights(const __grid_constant__ trimat::BackwardWeights g) {
  using namespace trimat;
  const Attention& p = g.forward;
  const Threads sharers{p.row_threads};
  const int lane = threadIdx.x & (p.row_threads - 1);
  const int64 flat = int64(blockIdx.x) * (blockDim.x / p.row_threads) + threadIdx.x / p.row_threads;
  // The threads of a row past the last only keep the others company in the reductions.
  const bool exists = flat / g.rows < p.batch_count();
  Row row{g, BatchIndex::of(exists ? flat / g.rows : 0, p.batch), g.top + int(flat % g.rows), p.row_threads,
          flat * g.pitch - g.first_key};
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (exists) row.seen = Visible{p, row.batch}.keys_of_query(row.query);
  if (kOptions & kDropout) row.seed = Dropout::seed(p, row.batch, row.query);

  OnlineSoftmax<Sum, 1> softmax(p.scale);
  if (kOptions & kSinks && lane == 0) start_with_sink<In>(softmax, 0, true, p, row.batch, row.query);
  Sum mean[1] = {};
  for (int64 key = row.seen.begin + lane; key < row.seen.end; key += kAtOnce * row.step) {
    Run weights = row.read(key, softmax.sign);
    softmax.absorb(weights, Lanes{1});
    mean[0] *= softmax.shrink.x[0];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) mean[0] += weights.x[i] * row.slopes.x[i];
  }
  RegisterTile<Sum, 1, 1> shrink{softmax.base[0]};
  row_max(shrink, softmax.base, sharers);
  exp_of_difference(shrink, softmax.base, softmax.factor);
  softmax.sum[0] *= shrink.x[0], mean[0] *= shrink.x[0];
  join_row_sums(softmax.sum, sharers), join_row_sums(mean, sharers);
  if (!exists) return;

  const bool sees_any = softmax.sum[0] != 0;
  mean[0] /= softmax.sum[0];
  if (g.grad_statistics) {
    const auto of_sum = [&](const void* pairs, const Strides& strides) {
      return static_cast<const Sum*>(pairs)[strides.start(row.batch) + strides.at(row.query, 1)];
    };
    mean[0] -=
        of_sum(p.statistics, p.statistics_strides) * of_sum(g.grad_statistics, g.grad_statistics_strides);
  }
  const Sum scale = p.scale * p.inner_scale;
  // The products read all of the triangle, also where a window or a document hides it.
  const int end = Visibility<1, 1>{p}.keys_of_query(row.query).end;
  for (int64 first = g.first_key + lane; first < end; first += kAtOnce * row.step) {
    Run probs = row.read(first, softmax.sign);
    softmax.normalise(probs);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64 key = first + i * row.step;
      if (key >= end) break;
      Sum gradient = probs.x[i] * (row.slopes.x[i] - mean[0]) * scale;
      if (kOptions & kCapped) gradient *= 1 - row.scores.x[i] * row.scores.x[i];
      const bool counts = row.sees[i] && sees_any;
      static_cast<In*>(g.probs)[row.offset + key] = convert<In>(counts ? probs.x[i] * row.kept.x[i] : 0);
      static_cast<In*>(g.score_gradients)[row.offset + key] = convert<In>(counts ? gradient : 0);
    }
  }
  row.copy(g.seeing_q, flat * g.head_pitch, p.q, p.q_strides, lane, p.head_size, sees_any);
  row.copy(g.seeing_grad, flat * g.value_pitch, g.grad_out, g.grad_out_strides, lane, p.value_size, sees_any);
}
