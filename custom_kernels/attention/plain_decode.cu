// Decoding on CUDA cores. A block takes a few queries and one split of the keys.
// Its warps share out every tile, and each lane takes every 32nd column.
#include "arch/dependent_launch.cuh"
#include "arch/shared_memory.cuh"
#include "attention/softmax_carry.cuh"
#include "attention/decode.cuh"
#include "tile/shuffle.cuh"

namespace trimat {

using In = Config::In;
using T = Accumulator<In>;
constexpr int kRows = Config::kQueryTile, kKeyTile = Config::kKeyTile, kOptions = Config::kOptions;
constexpr int kWarps = Config::kWarps, kWarpKeys = kKeyTile / kWarps, kAtOnce = Config::kKeysAtOnce;
constexpr int kHeadCols = Config::kHead / 32, kValueCols = Config::kValue / 32;  // of a lane
using Visible = Visibility<kRows, kKeyTile, kOptions>;
using Values = RegisterTile<T, kRows, kValueCols>;
using WarpPart = Part<Config::kValue, T>;

struct Warp {
  const Attention& p;
  BatchIndex batch;
  int top;
  OnlineSoftmax<T, kRows> softmax;
  T queries[kRows][kHeadCols];
  Values total{};

  TRIMAT_INLINE Warp(const Attention& p, BatchIndex batch, int top, bool takes_sink)
      : p(p), batch(batch), top(top), softmax(p.scale) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      read(queries[r], p.q, p.q_strides, top + r, top + r < p.queries ? p.head_size : 0);
      if (kOptions & kSinks && takes_sink) start_with_sink<In>(softmax, r, true, p, batch, top + r);
    }
  }

  // Columns from `size` on are zeros.
  template <int kCols>
  TRIMAT_INLINE void read(T (&to)[kCols], const void* matrix, const Strides& strides, int row,
                          int size) const {
    const In* from = static_cast<const In*>(matrix) + strides.start(batch) + strides.at(row, lane_index());
#pragma unroll
    for (int j = 0; j < kCols; ++j)
      to[j] = convert<T>(lane_index() + 32 * j < size ? from[32 * j * strides.col] : In{});
  }

  // The same for kAtOnce rows of a column-major matrix. Neighbouring lanes read neighbours in a column, and
  // `turn` then gives each its own.
  template <int kCols>
  TRIMAT_INLINE void read_columns(T (&to)[kAtOnce][kCols], const void* matrix, const Strides& strides,
                                  int first, int size) const {
    const int row = first + lane_index() % kAtOnce, left = lane_index() / kAtOnce * kAtOnce;
    const int rest = Visible{p, batch}.needs(top, kRows, row) ? size - left : 0;
    const In* from = static_cast<const In*>(matrix) + strides.start(batch) + strides.at(row, left);
#pragma unroll
    for (int j = 0; j < kCols; ++j, from = opaque(from + 32 * strides.col)) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        to[i][j] = convert<T>(32 * j + i < rest ? from[i * strides.col] : In{});
    }
  }

  // Transposes each square of kAtOnce lanes and registers.
  template <int kCols>
  static TRIMAT_INLINE void turn(T (&x)[kAtOnce][kCols]) {
#pragma unroll
    for (int bit = 1; bit < kAtOnce; bit *= 2) {
      const bool is_odd = lane_index() & bit;
#pragma unroll
      for (int index = 0; index < kAtOnce * kCols; ++index) {
        const int i = index / kCols, j = index % kCols;
        if (i & bit) continue;
        const T got = from_partner_lane(is_odd ? x[i][j] : x[i | bit][j], bit);
        x[i][j] = is_odd ? got : x[i][j], x[i | bit][j] = is_odd ? x[i | bit][j] : got;
      }
    }
  }

  // All lanes hold the same scores and sums.
  TRIMAT_INLINE void attend(int first) {
    const Visible visible{p, batch};
    T keys[kAtOnce][kHeadCols], values[kAtOnce][kValueCols];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool seen = visible.needs(top, kRows, first + i);  // the others may be NaN
      if (!Config::kKeysByColumns) read(keys[i], p.k, p.k_strides, first + i, seen ? p.head_size : 0);
      if (!Config::kValuesByColumns) read(values[i], p.v, p.v_strides, first + i, seen ? p.value_size : 0);
    }
    if constexpr (Config::kKeysByColumns) read_columns(keys, p.k, p.k_strides, first, p.head_size);
    if constexpr (Config::kValuesByColumns) read_columns(values, p.v, p.v_strides, first, p.value_size);
    if constexpr (Config::kKeysByColumns) turn(keys);
    if constexpr (Config::kValuesByColumns) turn(values);
    RegisterTile<T, kRows, kAtOnce> weights{};
#pragma unroll
    for (int i = 0; i < kRows * kAtOnce; ++i) {
#pragma unroll
      for (int j = 0; j < kHeadCols; ++j) weights.x[i] += queries[i / kAtOnce][j] * keys[i % kAtOnce][j];
    }
    join_row_sums(weights.x, Lanes{32});
    if constexpr (kOptions & kCapped) cap_scores<T>(weights, T(p.inner_scale));
#pragma unroll
    for (int i = 0; i < kRows * kAtOnce; ++i) {
      const bool sees = visible.sees(top + i / kAtOnce, first + i % kAtOnce);
      weights.x[i] = sees ? softmax.sign * weights.x[i] : minus_infinity<T>();
    }
    softmax.absorb(weights, Lanes{1});
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      T part[kValueCols] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const bool drops =
            kOptions & kDropout && !Dropout(p).keeps(Dropout::seed(p, batch, top + r), first + i);
        const T weight = drops ? T(0) : weights.x[r * kAtOnce + i];
#pragma unroll
        for (int j = 0; j < kValueCols; ++j) part[j] += weight * values[i][j];
      }
      T* sums = total.x + r * kValueCols;
#pragma unroll
      for (int j = 0; j < kValueCols; ++j) sums[j] = sums[j] * softmax.shrink.x[r] + part[j];
    }
  }

  TRIMAT_INLINE void store(WarpPart* parts) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (lane_index() == 0) parts[r].weight = {softmax.base[r], softmax.sum[r]};
#pragma unroll
      for (int j = 0; j < kValueCols; ++j) {
        const int col = lane_index() + 32 * j;
        parts[r].runs[col / WarpPart::kRun].x[col % WarpPart::kRun] = total.x[r * kValueCols + j];
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * kWarps, Config::kBlocksPerSM)
    trimat_attention_plain_decode(const __grid_constant__ Decode d) {
  extern __shared__ __align__(128) char memory[];
  const Attention& p = d.attention;
  const DecodeJob job(p, Visible{p}.query_tile_count(), kRows);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Range tiles = Visible{p, job.batch}.split_of_key_tiles(job.top / kRows, job.split, d.splits);
  if (tiles.begin == tiles.end) return;

  Warp warp(p, job.batch, job.top, job.split == 0 && warp_index() == 0);
  SoftmaxCarry<Values, kKeyTile> carry;
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    const int first = tile * kKeyTile + warp_index() * kWarpKeys;
#pragma unroll 1
    for (int i = 0; i < kWarpKeys && (kWarps > 1 || first + i < p.keys); i += kAtOnce) warp.attend(first + i);
    carry.after_step(tile + 1 - tiles.begin, warp.softmax, warp.total);
  }
  carry.finish(tiles.end - tiles.begin, warp.softmax, warp.total);
  WarpPart* parts = reinterpret_cast<WarpPart*>(memory);
  warp.store(parts + warp_index() * kRows);
  job.merge<kWarps, kRows, Config>(d, parts);
}

}  // namespace trimat
