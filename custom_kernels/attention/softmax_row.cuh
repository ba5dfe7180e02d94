// What the kernels for the causal softmax of stored scores share: where a row lies, and its statistics.
#pragma once
#include "arch/dependent_launch.cuh"
#include "arch/predicated.cuh"
#include "attention/visibility.cuh"
#include "tile/row_ops.cuh"

namespace trimat {

// A row past the last is empty: its threads only keep the others company in the reductions.
template <class In, class Out>
struct SoftmaxRow {
  const In* scores;
  const bool* key_mask;
  Out* out;
  int seen_end, end;  // of the visible part, and of all keys

  // `flat` counts the rows of all matrices.
  static TRIMAT_INLINE SoftmaxRow of(const Attention& p, uint64 flat) {
    const uint32 matrix = flat / p.queries, row = flat - uint64(matrix) * p.queries;
    const BatchIndex batch = BatchIndex::of(matrix, p.batch);
    const bool exists = matrix < p.batch_count();
    int64 scores = p.q_strides.start(batch) + row * p.q_strides.row,
          key_mask = p.key_mask_strides.start(batch);
    int64 out = p.out_strides.start(batch) + row * p.out_strides.row;
    // Finished here, these take fewer registers than the parts that the compiler would keep for later.
    asm volatile("" : "+l"(scores), "+l"(key_mask), "+l"(out));
    return {static_cast<const In*>(p.q) + scores, p.key_mask + key_mask, static_cast<Out*>(p.out) + out,
            exists ? Visibility<1, 1>{p}.keys_of_query(row).end : 0, exists ? p.keys : 0};
  }
};

// As a step of attention, whose scale the scores already have. It comes as `inner_scale`.
template <class Sum>
TRIMAT_INLINE void store_row_statistics(const Attention& p, uint64 flat, Sum base, Sum sum) {
  const uint32 matrix = flat / p.queries, row = flat % p.queries;
  if (matrix >= p.batch_count()) return;
  const Strides& strides = p.statistics_strides;
  Sum* pair =
      static_cast<Sum*>(p.statistics) + strides.start(BatchIndex::of(matrix, p.batch)) + row * strides.row;
  pair[0] = sum == 0 || p.inner_scale == 0 ? 0 : base / p.inner_scale;
  pair[1] = sum;
}

}  // namespace trimat
