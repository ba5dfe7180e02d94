// The softmax of a row of stored, unscaled scores under every option, for the plans that are made of
// products.
#pragma once
#include "arch/dependent_launch.cuh"
#include "arch/predicated.cuh"
#include "attention/visibility.cuh"
#include "attention/weighing.cuh"

namespace trimat {

// Some queries of every matrix, and their keys from `first_key` on.
struct StoredBlock {
  Strides strides;  // of the scores
  int top, rows, first_key;
};

// One of the p.row_threads threads of a row. It takes its keys a run at a time. The first run is absorbed
// last and stays in registers, so a short row is read and exponentiated once.
template <class In, int kOptions, int kRun>
struct StoredRow {
  using Sum = Accumulator<In>;
  static constexpr int kAtOnce = kRun;
  using Run = RegisterTile<Sum, 1, kAtOnce>;
  using Number = RegisterTile<Sum, 1, 1>;

  const Attention& p;
  const StoredBlock& block;
  const Sum* stored;
  uint32 step, lane;
  int64 flat;   // among the block's rows of all matrices
  bool exists;  // the threads of a row past the last only keep the others company in the reductions
  BatchIndex batch;
  int query;
  int64 start;
  Range seen{};
  uint32 seed;
  OnlineSoftmax<Sum, 1> softmax;
  Sum inverse;  // of the whole row's sum

  // Of the run that was read last.
  Run scores, kept;
  bool sees[kAtOnce];

  TRIMAT_INLINE StoredRow(const Attention& p, const StoredBlock& block, const void* stored)
      : p(p),
        block(block),
        stored(static_cast<const Sum*>(stored)),
        step(p.row_threads),
        lane(threadIdx.x & (step - 1)),
        flat((int64(blockIdx.x) * blockDim.x + threadIdx.x) >> __ffs(step) - 1),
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

  TRIMAT_INLINE int64 at(uint32 key) const { return start + key * block.strides.col; }

  // This thread's first key, and where it meets the visible keys beyond the first run.
  TRIMAT_INLINE uint32 first_key() const { return block.first_key + lane; }
  TRIMAT_INLINE uint32 later_key() const { return max(block.first_key + span(), uint32(seen.begin)) + lane; }
  TRIMAT_INLINE uint32 span() const { return kAtOnce * step; }

  // Gives the scores as OnlineSoftmax takes them.
  TRIMAT_INLINE Run read(uint32 first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sees[i] = seen.begin <= first + i * step && first + i * step < seen.end;
    if (p.key_mask) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) sees[i] = sees[i] && p.key_counts(batch, first + i * step);
    }
    scores = visible_part(stored, first);
    if constexpr (kOptions & kCapped) cap_scores<In>(scores, Sum(p.inner_scale));
    Run masked;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      kept.x[i] = !(kOptions & kDropout) ? 1 : Dropout(p).keeps(seed, first + i * step) ? p.kept_factor : 0;
      masked.x[i] = sees[i] ? softmax.sign * scores.x[i] : minus_infinity<Sum>();
    }
    return masked;
  }

  // Of a matrix that is laid out as the scores, for the run that was read last.
  TRIMAT_INLINE Run visible_part(const Sum* matrix, uint32 first) const {
    Run run{};
    const Sum* from = matrix + at(first);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, from += step * block.strides.col) load_if(sees[i], from, run.x[i]);
    return run;
  }

  // Turns those scores into weights. A hidden one skips the exponential, which is long in float64.
  TRIMAT_INLINE void weigh(Run& run) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) run.x[i] = sees[i] ? weight_of(run.x[i]) : 0;
  }

  // Weighs the last run, and joins the softmax of the row's threads. Returns what that does to the weights
  // of this thread's other runs.
  TRIMAT_INLINE Sum finish(Run& run) {
    const Sum own_base = softmax.base[0];
    row_max(run, softmax.base, Threads{int(step)});
    const Sum shrink = softmax.sum[0] == 0 ? 0 : weight_of(own_base);
    weigh(run);
    softmax.sum[0] *= shrink;
    row_sum(run, softmax.sum);
    join_row_sums(softmax.sum, Threads{int(step)});
    inverse = reciprocal(softmax.sum[0]);
    return shrink;
  }

  // Whether an entry of the run has a probability.
  TRIMAT_INLINE bool counts(int i) const { return sees[i] && softmax.sum[0] != 0; }

  // Products read all of the triangle, also where a window or a document hides it.
  TRIMAT_INLINE int end_of_triangle() const { return Visibility<1, 1>{p}.keys_of_query(query).end; }

 private:
  TRIMAT_INLINE Sum weight_of(Sum score) const {
    Number weight{score};
    exp_of_difference(weight, softmax.base, softmax.factor);
    return weight.x[0];
  }
};

}  // namespace trimat
