// The arguments of every softmax and attention kernel.
#pragma once
#include "tile/band.cuh"
#include "tile/batch.cuh"

namespace trimat {

enum Kind : int {
  kSoftmax,    // out = softmax(q), where q holds the scores
  kProbs,      // out = softmax(scale * q @ k.mT)
  kAttention,  // out = softmax(scale * q @ k.mT) @ v
};

// The bits of Config::kOptions. A program pays only for those that it has.
enum Option : int {
  kLocal = 1,  // a window or documents, so that a query's keys need not start at the first
  kCapped = 2,
  kSinks = 4,
  kDropout = 8,
  kStatistics = 16,
};

// The pointers from key_mask to statistics may be null.
struct Attention {
  const void *q, *k, *v;
  const bool* key_mask;
  const Range* documents;  // for each position, those of its document
  const void* sinks;       // for each query, one more scaled score, which has no value
  const uint32* seeds;     // for each query, of its dropout
  // For each query, the unscaled score that weighs most, and the sum of the weights if that one weighs 1.
  // They give its log-sum-exp (LSE). Both are 0 for a query that sees nothing.
  void* statistics;
  void* out;
  // Under a cap, the unscaled score is tanh(inner_scale * q . k), and `scale` is the cap.
  double scale, inner_scale;
  double dropout_p, kept_factor;
  Strides q_strides, k_strides, v_strides, key_mask_strides, documents_strides, sinks_strides, seeds_strides,
      statistics_strides, out_strides;
  int64 window;  // query i sees only keys after i + diagonal - window
  uint32 batch[3];
  int queries, keys, head_size, value_size;
  int diagonal;      // query i sees key j where j <= i + diagonal
  int one_position;  // the queries are heads, and all have the window of the first
  int narrow_sinks;  // they have the 16 bits of the operands
  int vector_out;    // every row of out is whole, aligned 16-byte vectors
  int row_threads;   // in the softmax kernel, how many threads share a row

  TRIMAT_INLINE uint32 batch_count() const { return batch[0] * batch[1] * batch[2]; }

  TRIMAT_INLINE bool key_counts(BatchIndex i, int64 key) const {
    return !key_mask || key_mask[key_mask_strides.start(i) + key * key_mask_strides.col];
  }
};

// Tensor cores read each operand as aligned rows of 16-bit numbers, which may be a copy.
enum Packed : int { kPackedQ, kPackedK, kPackedV, kPackedGradOut };

struct PackedAttention {
  const void* packed[3];
  Attention attention;
  Strides packed_strides[3];
};

}  // namespace trimat
