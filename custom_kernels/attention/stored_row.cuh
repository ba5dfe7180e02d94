// The softmax of a row of stored, unscaled scores under every option, for the plans that are made of
// products.
#pragma once
#include "arch/dependent_launch.cuh"
#include "attention/visibility.cuh"
#include "attention/weighing.cuh"

namespace trimat {

// Some queries of every matrix, and their keys from `first_key` on.
struct StoredBlock {
  Strides strides;  // of the scores
  int top, rows, first_key;
};

// One of the p.row_threads threads of a row. It takes its keys a run at a time.
template <class In, int kOptions>
struct StoredRow {
  using Sum = Accumulator<In>;
  static constexpr int kAtOnce = 4;
  using Run = RegisterTile<Sum, 1, kAtOnce>;

  const Attention& p;
  const StoredBlock& block;
  const Sum* stored;
  int step, lane;
  int64 flat;   // among the block's rows of all matrices
  bool exists;  // the threads of a row past the last only keep the others company in the reductions
  BatchIndex batch;
  int query;
  int64 start;
  Range seen{};
  uint32 seed;
  OnlineSoftmax<Sum, 1> softmax;

  // Of the run that was read last.
  Run scores, kept;
  bool sees[kAtOnce];

  TRIMAT_INLINE StoredRow(const Attention& p, const StoredBlock& block, const void* stored)
      : p(p),
        block(block),
        stored(static_cast<const Sum*>(stored)),
        step(p.row_threads),
        lane(threadIdx.x & (step - 1)),
        flat(int64(blockIdx.x) * (blockDim.x / step) + threadIdx.x / step),
        exists(flat / block.rows < p.batch_count()),
        batch(BatchIndex::of(exists ? flat / block.rows : 0, p.batch)),
        query(block.top + int(flat % block.rows)),
        start(block.strides.start(batch) + block.strides.at(query - block.top, -block.first_key)),
        softmax(p.scale) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (exists) seen = Visibility<1, 1, kOptions>{p, batch}.keys_of_query(query);
    if (kOptions & kDropout) seed = Dropout::seed(p, batch, query);
    if (kOptions & kSinks && lane == 0) start_with_sink<In>(softmax, 0, true, p, batch, query);
  }

  TRIMAT_INLINE int64 at(int64 key) const { return start + key * block.strides.col; }

  // Gives the scores as OnlineSoftmax takes them.
  TRIMAT_INLINE Run read(int64 first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64 key = first + i * step;
      sees[i] = seen.begin <= key && key < seen.end && p.key_counts(batch, key);
      scores.x[i] = sees[i] ? stored[at(key)] : 0;
    }
    if constexpr (kOptions & kCapped) cap_scores<In>(scores, Sum(p.inner_scale));
    Run masked;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      kept.x[i] = !(kOptions & kDropout) ? 1 : Dropout(p).keeps(seed, first + i * step) ? p.kept_factor : 0;
      masked.x[i] = sees[i] ? softmax.sign * scores.x[i] : minus_infinity<Sum>();
    }
    return masked;
  }

  // Joins the softmax of the row's threads. Returns what that does to this thread's weights.
  TRIMAT_INLINE Sum join() {
    RegisterTile<Sum, 1, 1> shrink{softmax.base[0]};
    row_max(shrink, softmax.base, Threads{step});
    exp_of_difference(shrink, softmax.base, softmax.factor);
    softmax.sum[0] *= shrink.x[0];
    join_row_sums(softmax.sum, Threads{step});
    return shrink.x[0];
  }

  // Products read all of the triangle, also where a window or a document hides it.
  TRIMAT_INLINE int end_of_triangle() const { return Visibility<1, 1>{p}.keys_of_query(query).end; }
};

}  // namespace trimat
