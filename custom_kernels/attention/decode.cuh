// Split-KV: decoding splits the KV cache among blocks, and again among warps. These are the partial results
// of a row, and their merging.
#pragma once
#include "attention/recompute.cuh"

namespace trimat {

struct Decode {
  void* parts;  // for each query, `splits` of them; null if that is 1
  Attention attention;
  int splits;  // the most; it does not depend on the number of keys, so a growing KV cache keeps its plan
};

// An online softmax over some of the keys, and its weighted values.
template <int kValue, class T = float>
struct Part {
  static constexpr int kRun = 4, kRuns = kValue / kRun;
  struct alignas(16) Run {
    T x[kRun];
  };
  struct alignas(16) Weight {
    T base, sum;
  };

  Run runs[kRuns];
  Weight weight;
};

// One run of the merged parts of a row. The order of the parts is fixed, and so are the bits.
template <int kValue, class T = float>
struct MergedRun {
  using Whole = Part<kValue, T>;

  int run;
  OnlineSoftmax<T, 1> softmax;
  typename Whole::Run values{};

  TRIMAT_INLINE MergedRun(const Attention& p, int run) : run(run), softmax(p.scale) {}

  // Takes parts[i * stride] for i below `count`, kAtOnce loads at a time.
  template <int kAtOnce>
  TRIMAT_INLINE void absorb(const Whole* parts, int stride, int count) {
    for (int first = 0; first < count; first += kAtOnce) {
      typename Whole::Run runs[kAtOnce] = {};
      RegisterTile<T, 1, kAtOnce> factors;
      T sums[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        factors.x[i] = minus_infinity<T>();
        if (first + i >= count) continue;
        const Whole& part = parts[(first + i) * stride];
        const auto weight = part.weight;
        runs[i] = part.runs[run], factors.x[i] = weight.base, sums[i] = weight.sum;
      }
      const T sum_before = softmax.sum[0];
      softmax.absorb(factors, Lanes{1});
      softmax.sum[0] = sum_before * softmax.shrink.x[0];
#pragma unroll
      for (T& x : values.x) x *= softmax.shrink.x[0];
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

  // Says whether it is not finite.
  template <class Out>
  TRIMAT_INLINE bool store_result(const Attention& p, BatchIndex batch, int row) const {
    const T sum = softmax.sum[0], inverse = reciprocal(sum) * T(p.kept_factor);
    if (p.statistics && run == 0) store_statistics<T>(softmax, 0, p, batch, row);
    Out* out = static_cast<Out*>(p.out) + p.out_strides.start(batch);
    T fold = 0;
#pragma unroll
    for (int j = 0; j < Whole::kRun; ++j) {
      const int col = run * Whole::kRun + j;
      const T result = sum == 0 ? 0 : values.x[j] * inverse;
      if (col < p.value_size) out[p.out_strides.at(row, col)] = convert<Out>(result);
      fold += result;
    }
    return !is_finite(fold);
  }
};

// What a block takes. Neighbouring blocks share their keys, if any do.
struct DecodeJob {
  uint32 split, matrix;
  BatchIndex batch;
  int top;

  TRIMAT_INLINE DecodeJob(const Attention& p, uint32 row_tiles, int tile_rows) {
    const uint32 jobs = row_tiles * p.batch_count();
    split = blockIdx.x / jobs, matrix = blockIdx.x % jobs / row_tiles;
    batch = BatchIndex::of(matrix, p.batch), top = blockIdx.x % row_tiles * tile_rows;
  }

  // `parts` are in shared memory, by warp and then by row. The whole block must call.
  template <int kWarps, int kRows, class Config, int kValue, class T>
  TRIMAT_INLINE void merge(const Decode& d, const Part<kValue, T>* parts) const {
    constexpr int kRuns = Part<kValue, T>::kRuns;
    const Attention& p = d.attention;
    bool needs_repair = false;
    __syncthreads();
    for (int i = threadIdx.x; i < min(p.queries - top, kRows) * kRuns; i += 32 * kWarps) {
      const int row = i / kRuns;
      MergedRun<kValue, T> merged(p, i % kRuns);
      merged.template absorb<4>(parts + row, kRows, kWarps);
      const int64 query = int64(matrix) * p.queries + top + row;
      if (d.parts) {
        merged.store_part(static_cast<Part<kValue, T>*>(d.parts)[query * d.splits + split]);
      } else {
        needs_repair |= merged.template store_result<typename Config::Out>(p, batch, top + row);
      }
    }
    constexpr int kShare = ceil_div(kRows, kWarps);
    if (d.parts || __builtin_expect(!__syncthreads_or(needs_repair), 1)) return;
    const int first = warp_index() * kShare;
    if (first < kRows) repair<Config>(p, batch, top + first, kShare);
  }

  // Inlined, it makes the main loop spill.
  template <class Config>
  static __device__ __noinline__ void repair(const Attention& p, BatchIndex batch, int top, int rows) {
    Recompute<Config>(p, batch, top, rows).results();
  }
};

}  // namespace trimat
