// Probabilities and attention in plain IEEE arithmetic, for any type, stride and head size.
// A block takes 64 queries and 64 keys at a time. Thread (y, x) holds rows 4y to 4y + 3, at columns x + 16j.
#include "attention/softmax_carry.cuh"
#include "attention/recompute.cuh"

namespace trimat {

using In = Config::In;
using Out = Config::Out;
using Sum = Accumulator<In>;
constexpr int kSide = 16, kRows = 4, kTile = kSide * kRows, kValueTile = Config::kValueTile;
constexpr int kOptions = Config::kOptions;
using Visible = Visibility<kTile, kTile, kOptions>;
using Scores = RegisterTile<Sum, kRows, kTile / kSide>;
using Values = RegisterTile<Sum, kRows, kValueTile / kSide>;

// Sixteen steps of a product's inner dimension. The padding spreads transposing stores over the banks.
struct alignas(16) Slices {
  Sum left[kSide][kTile + 4], right[kSide][kValueTile + 2];
};

struct Block {
  const Attention& p;
  Slices& slices;
  BatchIndex batch;
  int64 top;
  int y, x;

  TRIMAT_INLINE Sum read(const void* matrix, const Strides& strides, int64 row, int64 col) const {
    return convert<Sum>(static_cast<const In*>(matrix)[strides.start(batch) + strides.at(row, col)]);
  }

  template <int kSize, int kCols>
  TRIMAT_INLINE void add_product(Tile<Sum, kRows, kSize, kCols>& sum) const {
    __syncthreads();
#pragma unroll 4
    for (int step = 0; step < kSide; ++step) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        sum.x[i] += slices.left[step][kRows * y + i / kCols] * slices.right[step][x + i % kCols * kSide];
      }
    }
    __syncthreads();
  }

  TRIMAT_INLINE Scores scores(int64 first_key) const {
    Scores sum{};
    for (int64 first = 0; first < p.head_size; first += kSide) {
      const int64 col = first + x;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int line = y + i * kSide;
        const bool inside = col < p.head_size;
        slices.left[x][line] = inside && top + line < p.queries ? read(p.q, p.q_strides, top + line, col) : 0;
        slices.right[x][line] =
            inside && first_key + line < p.keys ? read(p.k, p.k_strides, first_key + line, col) : 0;
      }
      add_product(sum);
    }
    if constexpr (kOptions & kCapped) cap_scores<In>(sum, Sum(p.inner_scale));
    return sum;
  }

  TRIMAT_INLINE void drop(Scores& weights, int64 first_key) const {
    const Dropout dropout(p);
#pragma unroll
    for (int i = 0; i < kRows * kRows; ++i) {
      const uint32 seed = Dropout::seed(p, batch, top + kRows * y + weights.row(i));
      weights.x[i] *= dropout.keeps(seed, first_key + x + i % kRows * kSide) ? Sum(p.kept_factor) : 0;
    }
  }

  // Multiplies the visible entries by `sign`, and replaces the others.
  TRIMAT_INLINE void mask(Scores& tile, int64 first_key, Sum sign, Sum hidden) const {
#pragma unroll
    for (int i = 0; i < kRows * kRows; ++i) {
      const int64 key = first_key + x + i % kRows * kSide;
      const bool visible = Visible{p, batch}.sees(top + kRows * y + tile.row(i), key);
      tile.x[i] = visible ? sign * tile.x[i] : hidden;
    }
  }

  // Values that no query sees are never read: they may be NaN.
  TRIMAT_INLINE Values weighted_values(const Scores& weights, int64 first_key, int64 left) const {
    Values sum{};
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int64 key = first_key + j * kSide + y;
      const bool seen = Visible{p, batch}.needs(top, kTile, key);
#pragma unroll
      for (int r = 0; r < kRows; ++r) slices.left[x][kRows * y + r] = weights.x[r * kRows + j];
#pragma unroll
      for (int i = 0; i < kValueTile / kSide; ++i) {
        const int col = x + i * kSide;
        slices.right[y][col] =
            seen && left + col < p.value_size ? read(p.v, p.v_strides, key, left + col) : 0;
      }
      add_product(sum);
    }
    return sum;
  }

  template <int kSize, int kCols>
  TRIMAT_INLINE void store(const Tile<Sum, kRows, kSize, kCols>& tile, int64 left, int cols) const {
    Out* out = static_cast<Out*>(p.out) + p.out_strides.start(batch);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int64 row = top + kRows * y + tile.row(i), col = left + x + i % kCols * kSide;
      if (row < p.queries && col < cols) out[p.out_strides.at(row, col)] = convert<Out>(tile.x[i]);
    }
  }

  // `left` is the first of the columns of v that this block computes.
  TRIMAT_INLINE void run(int64 left) const {
    const Range keys = Visible{p, batch}.keys_of_any(top, kTile);
    const int64 begin = keys.begin / kTile * kTile, end = keys.end;
    OnlineSoftmax<Sum, kRows> softmax(p.scale);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (kOptions & kSinks) start_with_sink<In>(softmax, r, x == 0, p, batch, top + kRows * y + r);
    }
    Values total{};
    SoftmaxCarry<Values, kTile> carry;
    uint32 steps = 0;
    for (int64 first_key = begin; first_key < end; first_key += kTile) {
      Scores tile = scores(first_key);
      mask(tile, first_key, softmax.sign, minus_infinity<Sum>());
      softmax.absorb(tile, Lanes{kSide});
      if (Config::kKind == kAttention) {
        if (kOptions & kDropout) drop(tile, first_key);
        const Values part = weighted_values(tile, first_key, left);
        scale_rows(total, softmax.shrink.x);
#pragma unroll
        for (int i = 0; i < kRows * kValueTile / kSide; ++i) total.x[i] += part.x[i];
      }
      carry.after_step(++steps, softmax, total);
    }
    carry.finish(steps, softmax, total);
    join_row_sums(softmax.sum, Lanes{kSide});
    FiniteCheck<Sum> check;
    if (Config::kKind == kAttention) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (kOptions & kStatistics && left == 0 && x == 0)
          store_statistics<In>(softmax, r, p, batch, top + kRows * y + r);
      }
      divide_by_sum(total, softmax.sum);
      store(total, left, p.value_size);
      check.add(total.x);
      if (check.fails()) own_rows().results({int(left), int(min(left + kValueTile, int64(p.value_size)))});
    } else {
      store_probabilities(softmax, begin, end);
      check.add(softmax.sum);
      if (check.fails()) own_rows().probabilities();
    }
  }

  // Those that this warp has stored.
  TRIMAT_INLINE Recompute<Config> own_rows() const {
    constexpr int kWarpRows = 32 / kSide * kRows;
    __syncwarp();
    return {p, batch, int(top + warp_index() * kWarpRows), kWarpRows};
  }

  TRIMAT_INLINE void store_probabilities(const OnlineSoftmax<Sum, kRows>& softmax, int64 begin,
                                         int64 end) const {
    for (int64 first_key = 0; first_key < p.keys; first_key += kTile) {
      Scores tile{};
      if (begin <= first_key && first_key < end) {
        tile = scores(first_key);
        mask(tile, first_key, softmax.sign, minus_infinity<Sum>());
        softmax.normalise(tile);
        mask(tile, first_key, 1, 0);
      }
      store(tile, first_key, p.keys);
    }
  }
};

extern "C" __global__ void __launch_bounds__(256, 1)
    trimat_attention_tiled(const __grid_constant__ Attention p) {
  __shared__ Slices slices;
  const int64 across = Config::kKind == kAttention ? ceil_div<int64>(p.value_size, kValueTile) : 1;
  Visible{p}.for_each_job(across, blockIdx.x, gridDim.x, [&](BatchIndex batch, int64 top, int64 value_tile) {
    const Block block{p, slices, batch, top, int(threadIdx.x / kSide), int(threadIdx.x % kSide)};
    block.run(value_tile * kValueTile);
  });
}

}  // namespace trimat
