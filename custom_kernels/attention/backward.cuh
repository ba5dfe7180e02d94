// The arguments of the kernels of attention's backward pass.
#pragma once
#include "attention/attention.cuh"
#include "tile/row_ops.cuh"

namespace trimat {

// What the backward pass needs of two neighbouring queries, which one lane holds of a transposed slab.
struct alignas(16) RowPair {
  float top_score[2];
  float share[2];  // see Share
  float mean[2];   // of the slopes, weighted by the probabilities and scaled: scale * grad_out . out
  uint32 seed[2];
};

// The probability of a row's top score. Its logarithm saves an instruction, and costs float32 a bit or two.
template <class In>
struct Share {
  static constexpr bool kLogarithm = sizeof(In) == 2;
  // Probabilities come times 2 ** kGain, so that small ones keep their digits in float16, and the gradients
  // of their scores in the pieces of float32.
  static constexpr int kGain = kSame<In, Half> ? 15 : kSame<In, float> ? 24 : 0;

  static TRIMAT_INLINE float of_no_key() { return kLogarithm ? minus_infinity<float>() : 0; }
  static TRIMAT_INLINE float of_sum(float sum) {
    return sum == 0 ? of_no_key() : kLogarithm ? kGain - log2f(sum) : (1 << kGain) * reciprocal(sum);
  }
  static TRIMAT_INLINE float probability(float below_top, float factor, float share) {
    return kLogarithm ? power_of_two(fmaf(below_top, factor, share))
                      : power_of_two(below_top * factor) * share;
  }
};

struct Backward {
  RowPair* rows;  // of `padded_queries` for each matrix; those past the last see no key
  const void* packed[4];
  const void* grad_out;
  const float* grad_statistics;  // may be null; the top score counts as a constant
  void *grad_q, *grad_k, *grad_v;
  Attention forward;  // the inner dimension of its batch is the query heads of one key head
  Strides packed_strides[4];
  Strides grad_out_strides, grad_statistics_strides, grad_q_strides, grad_k_strides, grad_v_strides;
  int padded_queries;
  uint32 summed_heads;  // by a block of keys. If not the whole group, each part has its own gradients.
  int vector_heads, vector_values;  // every row of these gradients is whole, aligned 16-byte vectors

  TRIMAT_INLINE RowPair* rows_of(BatchIndex i) const {
    const uint32 matrix = (i.outer * forward.batch[1] + i.middle) * forward.batch[2] + i.inner;
    return rows + int64(matrix) * (padded_queries / 2);
  }
};

}  // namespace trimat
