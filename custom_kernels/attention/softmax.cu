// Causal softmax of long stored rows. The threads of a row keep its first chunk in registers, so a row that
// fits is read once. Later chunks are read a second time, mostly from L2. Vectors past the diagonal cost only
// their store.
#include "arch/shared_memory.cuh"
#include "attention/softmax_row.cuh"
#include "tile/shuffle.cuh"

namespace trimat {

using In = Config::In;
using Out = Config::Out;
using Sum = Accumulator<In>;
using Number = RegisterTile<Sum, 1, 1>;
// Otherwise a "vector" is one element, and neighbouring threads take neighbours. That suits any strides.
constexpr bool kInVectors = Config::kInVectors;
constexpr int kVector = kInVectors ? 16 / sizeof(In) : 1, kVectors = Config::kPerThread / kVector;
constexpr uint32 kWholeVector = (1u << kVector) - 1;

// For a result that may be aligned unlike the scores. A warp's lanes then store together, and so go on for as
// long as its first does, which is this many keys behind.
constexpr bool kTurnsStores = Config::kTurnsStores;
TRIMAT_INLINE int lead() { return kTurnsStores ? lane_index() * kVector : 0; }

template <class T>
struct alignas(16) Vector {
  T x[kVector];
};

// One thread's vectors in a chunk of a row, and a bit for each element that is visible.
struct Chunk {
  RegisterTile<Sum, 1, kVector> vectors[kVectors];
  uint32 visible;

  TRIMAT_INLINE uint32 bits(int v) const { return visible >> v * kVector & kWholeVector; }

  TRIMAT_INLINE void replace_hidden(int v, Sum value) {
    if (bits(v) != kWholeVector) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) vectors[v].x[i] = bits(v) >> i & 1 ? vectors[v].x[i] : value;
    }
  }

  template <class Action>
  TRIMAT_INLINE void for_each_visible(Action action) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (bits(v)) action(vectors[v]);
    }
  }
};

// One thread's view of a row. Positions count from its first vector in the current chunk.
struct Window {
  const Attention& p;
  const In* scores;
  const bool* key_mask;
  Out* out;
  int first, seen_end, end;  // of the first key, and of the ends of the visible part and of the row

  TRIMAT_INLINE int position(int v) const { return v * (kInVectors ? 32 * kVector : p.row_threads); }
  static TRIMAT_INLINE int64 offset(int64 at, const Strides& strides) {
    return kInVectors ? at : at * strides.col;
  }
  TRIMAT_INLINE bool whole(int v) const { return (v > 0 || first == 0) && position(v) + kVector <= end; }

  TRIMAT_INLINE Window moved(int distance) const {
    return {p,
            scores + offset(distance, p.q_strides),
            key_mask + offset(distance, p.key_mask_strides),
            out + offset(distance, p.out_strides),
            max(first - distance, 0),
            seen_end - distance,
            end - distance};
  }

  TRIMAT_INLINE void load(Chunk& chunk) const {
    if constexpr (kInVectors)
      load_vectors(chunk);
    else
      load_elements(chunk);
  }

  TRIMAT_INLINE void load_elements(Chunk& chunk) const {
    chunk.visible = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) chunk.visible |= uint32(position(v) < seen_end) << v;
    if (p.key_mask) {
      uint32 counting = 0;
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        counting |= uint32(chunk.bits(v) && key_mask[offset(position(v), p.key_mask_strides)]) << v;
      chunk.visible = counting;
    }
    In held[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      held[v] = convert<In>(minus_infinity<float>());
      load_if(chunk.bits(v), scores + offset(position(v), p.q_strides), held[v]);
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) chunk.vectors[v].x[0] = convert<Sum>(held[v]);
  }

  TRIMAT_INLINE void load_vectors(Chunk& chunk) const {
    uint4 words[kVectors] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (whole(v) && position(v) < seen_end)
        words[v] = *reinterpret_cast<const uint4*>(scores + position(v));
    }
    chunk.visible = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int at = position(v);
      Vector<In> vector;
      memcpy(&vector, &words[v], sizeof(vector));
#pragma unroll
      for (int i = 0; i < kVector; ++i) chunk.vectors[v].x[i] = convert<Sum>(vector.x[i]);
      if (at >= seen_end) continue;
      uint32 bits = (1u << min(seen_end - at, kVector)) - 1;
      if (v == 0) bits &= ~0u << first;
      if (p.key_mask) {
        uint32 counting = 0;
#pragma unroll
        for (int i = 0; i < kVector; ++i) counting |= uint32(bits >> i & 1 && key_mask[at + i]) << i;
        bits = counting;
      }
      if (!whole(v)) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          if (bits >> i & 1) chunk.vectors[v].x[i] = convert<Sum>(scores[at + i]);
        }
      }
      chunk.visible |= bits << v * kVector;
      chunk.replace_hidden(v, minus_infinity<Sum>());
    }
  }

  // Stores weights as probabilities. Hidden ones are zeros also in a row that NaN has spoilt.
  TRIMAT_INLINE void store(Chunk& chunk, Sum inverse) const {
    if constexpr (kInVectors) {
      store_vectors(chunk, inverse);
    } else {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const Sum probability = chunk.bits(v) ? chunk.vectors[v].x[0] * inverse : 0;
        store_if(position(v) < end, out + offset(position(v), p.out_strides), convert<Out>(probability));
      }
    }
  }

  TRIMAT_INLINE void store_vectors(Chunk& chunk, Sum inverse) const {
    const bool vector_out = uint64(out) % (sizeof(Out) < sizeof(In) ? 8 : 16) == 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int at = position(v);
      if (at - lead() >= end) break;
      if (at < seen_end) {
        scale_rows(chunk.vectors[v], {inverse});
        chunk.replace_hidden(v, 0);
      }
      if (kTurnsStores && !vector_out) {
        store_turned(chunk.vectors[v].x, v);
      } else if (vector_out && whole(v)) {
        store_vector(out + at, chunk.vectors[v].x);
      } else {
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          if ((v > 0 || i >= first) && at + i < end) out[at + i] = convert<Out>(chunk.vectors[v].x[i]);
        }
      }
    }
  }

  // Through shared memory, so that lanes store neighbours.
  TRIMAT_INLINE void store_turned(const Sum (&x)[kVector], int v) const {
    __shared__ Vector<Out> vectors[Config::kMostThreads];
    const int lane = lane_index(), start = position(v) - lead(), skipped = v ? 0 : from_lane(first, 0);
    __syncwarp();
    store_vector(vectors[threadIdx.x].x, x);
    __syncwarp();
#pragma unroll
    for (int i = lane; i < lane + 32 * kVector; i += 32)
      store_if(i >= skipped && start + i < end, out + start + i,
               vectors[threadIdx.x - lane + i / kVector].x[i % kVector]);
  }

  template <class T>
  static TRIMAT_INLINE void store_vector(T* to, const Sum (&x)[kVector]) {
    if constexpr (!kInVectors) {
      return;
    } else if constexpr (sizeof(T) < sizeof(In)) {
      *reinterpret_cast<uint2*>(to) = {pack_pair<T>(x[0], x[1]), pack_pair<T>(x[2], x[3])};
    } else if constexpr (sizeof(T) == 2) {
      *reinterpret_cast<uint4*>(to) = {pack_pair<T>(x[0], x[1]), pack_pair<T>(x[2], x[3]),
                                       pack_pair<T>(x[4], x[5]), pack_pair<T>(x[6], x[7])};
    } else {
      Vector<T> vector;
#pragma unroll
      for (int i = 0; i < kVector; ++i) vector.x[i] = x[i];
      *reinterpret_cast<Vector<T>*>(to) = vector;
    }
  }
};

// The window of one thread on the first chunk of a row. It starts at the 16-byte boundary at or before the
// first score, so that rows of any length are read in vectors.
TRIMAT_INLINE Window first_window(const Attention& p, uint64 flat, int thread) {
  const auto row = SoftmaxRow<In, Out>::of(p, flat);
  const Window window{p, row.scores, row.key_mask, row.out, 0, row.seen_end, row.end};
  if (!kInVectors) return window.moved(thread);
  const int past_boundary = uint64(window.scores) % 16 / sizeof(In);
  return window.moved(thread / 32 * 32 * Config::kPerThread + thread % 32 * kVector - past_boundary);
}

struct RunningRow {
  Sum base[1] = {minus_infinity<Sum>()}, sum[1] = {};

  TRIMAT_INLINE void weigh(Chunk& chunk) const {
    chunk.for_each_visible([&](auto& vector) { exp_of_difference(vector, base, Sum(kLog2E)); });
  }

  // Turns scores into weights, and takes them into the maximum and the sum.
  template <class Sharers>
  TRIMAT_INLINE void absorb(Chunk& chunk, Sharers sharers) {
    Number shrink{base[0]}, largest{base[0]};
    chunk.for_each_visible([&](auto& vector) { row_max(vector, largest.x, Lanes{1}); });
    row_max(largest, base, sharers);
    exp_of_difference(shrink, base, Sum(kLog2E));
    weigh(chunk);
    Sum of_chunk[1] = {};
    chunk.for_each_visible([&](auto& vector) { row_sum(vector, of_chunk); });
    sum[0] = sum[0] * shrink.x[0] + of_chunk[0];
  }
};

extern "C" __global__ void __launch_bounds__(Config::kMostThreads, Config::kBlocksPerSM)
    trimat_softmax(const __grid_constant__ Attention p) {
  const int log_threads = __ffs(p.row_threads) - 1;
  const uint64 flat = uint64(blockIdx.x) * (blockDim.x >> log_threads) + (threadIdx.x >> log_threads);
  const Window window = first_window(p, flat, threadIdx.x & (p.row_threads - 1));
  const int chunk_size = p.row_threads * Config::kPerThread;
  wait_for_previous_kernel();
  if (Config::kBlocksPerSM == 1) let_next_kernel_start();
  RunningRow row;
  Chunk chunk;
  for (int64 distance = chunk_size; distance < window.seen_end; distance += chunk_size) {
    window.moved(distance).load(chunk);
    row.absorb(chunk, Lanes{1});
  }

  window.load(chunk);
  row.absorb(chunk, Threads{p.row_threads});
  join_row_sums(row.sum, Threads{p.row_threads});
  const Sum inverse = row.sum[0] == 0 ? 0 : reciprocal(row.sum[0]);  // 0 for a row that saw no key
  window.store(chunk, inverse);
  if constexpr (Config::kOptions & kStatistics) {
    if ((threadIdx.x & (p.row_threads - 1)) == 0) store_row_statistics(p, flat, row.base[0], row.sum[0]);
  }

  for (int64 distance = chunk_size; distance - lead() < window.end; distance += chunk_size) {
    const Window later = window.moved(distance);
    later.load(chunk);
    row.weigh(chunk);
    later.store(chunk, inverse);
  }
}

}  // namespace trimat
