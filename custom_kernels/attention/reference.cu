// The naive reference: a block per row, float64 throughout.
// It reads the call as it was made, and shares no description and no arithmetic with the kernels that it
// checks.
#include "tile/raw_layout.cuh"

namespace trimat {

struct RawAttention {
  const void *q, *k, *v;  // without k, q holds the scores; without v, the result is the probabilities
  // These may be null. attention.cuh describes them.
  const bool* key_mask;
  const void *documents, *sinks;  // the first are still segment ids
  const uint32* seeds;
  void *statistics, *out;
  double scale, inner_scale, dropout_p, kept_factor;
  RawLayout q_layout, k_layout, v_layout, key_mask_layout, documents_layout, sinks_layout, seeds_layout,
      statistics_layout, out_layout;
  int64 diagonal, window;
  int id_bytes, narrow_sinks, is_capped;
};

extern "C" __global__ void __launch_bounds__(128)
    trimat_attention_reference(const __grid_constant__ RawAttention p) {
  using In = Config::In;
  using Out = Config::Out;
  constexpr int kThreads = 128;
  const double kLowest = -__longlong_as_double(0x7ffLL << 52);
  __shared__ double shared[kThreads];
  const auto share = [&](double mine) {
    __syncthreads();
    shared[threadIdx.x] = mine;
    __syncthreads();
  };

  constexpr bool kHasKeys = Config::kKind > 0, kHasValues = Config::kKind > 1;
  const int64 queries = p.out_layout.rows, keys = kHasKeys ? p.k_layout.rows : p.q_layout.cols;

  for (int64 flat = blockIdx.x; flat < queries * p.out_layout.matrices(); flat += gridDim.x) {
    const int64 matrix = flat / queries, row = flat % queries;
    int64 begin = row + p.diagonal < p.window ? 0 : row + p.diagonal - p.window + 1,
          end = min(row + p.diagonal + 1, keys);
    if (p.documents) {
      const auto id = [&](int64 key) {
        const int64 at = p.documents_layout.start(matrix) + p.documents_layout.at(0, key);
        return static_cast<const char*>(p.documents) + at * p.id_bytes;
      };
      // The nearest position on one side that has another id.
      const auto border = [&](int direction) {
        int64 key = row + direction * int(1 + threadIdx.x);
        for (bool same = true; same && 0 <= key && key < keys; key += same * direction * kThreads) {
          for (int i = 0; i < p.id_bytes; ++i) same &= id(key)[i] == id(row)[i];
        }
        share(direction * key);
        double nearest = shared[0];
        for (int i = 1; i < kThreads; ++i) nearest = fmin(nearest, shared[i]);
        return direction * int64(nearest);
      };
      begin = max(begin, border(-1) + 1), end = min(end, border(1));
    }
    const In* q = static_cast<const In*>(p.q) + p.q_layout.start(matrix);
    const In* k = static_cast<const In*>(p.k) + p.k_layout.start(matrix);
    const In* v = static_cast<const In*>(p.v) + p.v_layout.start(matrix);
    const bool* key_mask = p.key_mask + p.key_mask_layout.start(matrix);
    const auto sees = [&](int64 key) {
      return begin <= key && key < end && (!p.key_mask || key_mask[p.key_mask_layout.at(0, key)]);
    };
    const auto score = [&](int64 key) {
      if (!sees(key)) return kLowest;
      if (!kHasKeys) return convert<double>(q[p.q_layout.at(row, key)]);
      double sum = 0;
      for (int64 i = 0; i < p.k_layout.cols; ++i) {
        sum += convert<double>(q[p.q_layout.at(row, i)]) * convert<double>(k[p.k_layout.at(key, i)]);
      }
      if (p.is_capped) sum = tanh(p.inner_scale * sum);
      return __dmul_rn(p.scale, sum);  // never fused with the subtraction of the largest score
    };

    double sink = kLowest;
    if (p.sinks) {
      const int64 at = p.sinks_layout.start(matrix) + p.sinks_layout.at(row, 0);
      sink = p.narrow_sinks ? convert<double>(static_cast<const In*>(p.sinks)[at])
                            : static_cast<const Accumulator<In>*>(p.sinks)[at];
    }
    double largest = sink;
    for (int64 key = threadIdx.x; key < end; key += kThreads) largest = fmax(largest, score(key));
    share(largest);
    for (int i = 0; i < kThreads; ++i) largest = fmax(largest, shared[i]);
    if (largest == kLowest) largest = 0;

    double mine = 0, total = exp(sink - largest);
    for (int64 key = threadIdx.x; key < end; key += kThreads) mine += exp(score(key) - largest);
    share(mine);
    for (int i = 0; i < kThreads; ++i) total += shared[i];
    const auto probability = [&](int64 key) {
      return sees(key) && total != 0 ? exp(score(key) - largest) / total : 0;
    };

    const auto kept = [&](int64 key) {
      if (!p.seeds) return 1.0;
      uint32 hash =
          p.seeds[p.seeds_layout.start(matrix) + p.seeds_layout.at(row, 0)] + uint32(key) * 0x9e3779b9u;
      hash ^= hash >> 16, hash *= 0x85ebca6bu, hash ^= hash >> 13, hash *= 0xc2b2ae35u;
      return hash >= floor(p.dropout_p * 0x1p32) ? p.kept_factor : 0;
    };

    if (p.statistics && threadIdx.x == 0) {
      auto* pair = static_cast<Accumulator<Out>*>(p.statistics) + p.statistics_layout.start(matrix);
      pair[p.statistics_layout.at(row, 0)] = p.scale == 0 ? 0 : largest / p.scale;
      pair[p.statistics_layout.at(row, 1)] = p.scale == 0 ? total * exp(largest) : total;
    }

    Out* out = static_cast<Out*>(p.out) + p.out_layout.start(matrix);
    if (!kHasValues) {
      for (int64 key = threadIdx.x; key < keys; key += kThreads)
        out[p.out_layout.at(row, key)] = convert<Out>(probability(key));
    }
    for (int64 left = 0; left < p.v_layout.cols; left += kThreads) {
      const int64 col = left + threadIdx.x;
      double sum = 0;
      for (int64 first = 0; first < end; first += kThreads) {
        share(probability(first + threadIdx.x) * kept(first + threadIdx.x));
        for (int i = 0; i < kThreads; ++i) {
          if (col < p.v_layout.cols && sees(first + i))
            sum += shared[i] * convert<double>(v[p.v_layout.at(first + i, col)]);
        }
      }
      if (col < p.v_layout.cols) out[p.out_layout.at(row, col)] = convert<Out>(sum);
    }
  }
}

}  // namespace trimat
