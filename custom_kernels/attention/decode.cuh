// Decoding splits the keys among blocks, and again among warps. These are the parts of a row, and their
// merging.
#pragma once
#include "attention/visibility.cuh"
#include "attention/weighing.cuh"

namespace trimat {

struct Decode {
  void* parts;  // for each query, `splits` of them; null if that is 1
  Attention attention;
  int splits;  // the most; it does not depend on the number of keys, so a growing cache keeps its plan
};

// An online softmax over some of the keys, and its weighted values.
template <int kValue>
struct Part {
  static constexpr int kRun = 4, kRuns = kValue / kRun;
  struct alignas(16) Run {
    float x[kRun];
  };
  struct alignas(16) Weight {
    float base, sum;
  };

  Run runs[kRuns];
  Weight weight;
};

// One run of the merged parts of a row. The order of the parts is fixed, and so are the bits.
template <int kValue>
struct MergedRun {
  using Whole = Part<kValue>;

  int run;
  OnlineSoftmax<float, 1> softmax;
  typename Whole::Run values{};

  TRIMAT_INLINE MergedRun(const Attention& p, int run) : run(run), softmax(p.scale) {}

  // Takes parts[i * stride] for i below `count`, kAtOnce loads at a time.
  template <int kAtOnce>
  TRIMAT_INLINE void absorb(const Whole* parts, int stride, int count) {
    for (int first = 0; first < count; first += kAtOnce) {
      typename Whole::Run runs[kAtOnce] = {};
      RegisterTile<float, 1, kAtOnce> factors;
      float sums[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        factors.x[i] = minus_infinity<float>();
        if (first + i >= count) continue;
        const Whole& part = parts[(first + i) * stride];
        const auto weight = part.weight;
        runs[i] = part.runs[run], factors.x[i] = weight.base, sums[i] = weight.sum;
      }
      const float sum_before = softmax.sum[0];
      softmax.absorb(factors, Lanes{1});
      softmax.sum[0] = sum_before * softmax.shrink.x[0];
#pragma unroll
      for (float& x : values.x) x *= softmax.shrink.x[0];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        softmax.sum[0] += factors.x[i] * sums[i];
#pragma unroll
        for (int j = 0; j < Whole::kRun; ++j) values.x[j] += factors.x[i] * runs[i].x[j];
      }
    }
  }

  TRIMAT_INLINE void store_part(Whole& part) const {
    part.runs[run] = values;
    if (run == 0) part.weight = {softmax.base[0], softmax.sum[0]};
  }

  template <class Out>
  TRIMAT_INLINE void store_result(const Attention& p, BatchIndex batch, int row) const {
    const float sum = softmax.sum[0], inverse = reciprocal(sum) * float(p.kept_factor);
    if (p.statistics && run == 0) store_statistics(softmax, 0, p, batch, row);
    Out* out = static_cast<Out*>(p.out) + p.out_strides.start(batch);
#pragma unroll
    for (int j = 0; j < Whole::kRun; ++j) {
      const int col = run * Whole::kRun + j;
      if (col < p.value_size)
        out[p.out_strides.at(row, col)] = convert<Out>(sum == 0 ? 0 : values.x[j] * inverse);
    }
  }
};

}  // namespace trimat
