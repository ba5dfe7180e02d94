// A warp's 16 rows by 8 columns in the accumulators of mma.sync, and products of such blocks.
#pragma once
#include "solves/corner.cuh"
#include "solves/staged.cuh"

namespace trimat::solves {

constexpr int kTile = 64, kTileThreads = 128;

// The thread's place in a tile. Some places have more work than others, and each warp stays on one of the
// four schedulers, so the places differ from block to block.
TRIMAT_INLINE uint32 tile_thread() {
  return (threadIdx.x + (blockIdx.x * 0x9e3779b1u >> 30) * 32) % kTileThreads;
}
// In a form that the compiler knows to be the same in all lanes.
TRIMAT_INLINE int first_row_of_warp() { return __shfl_sync(kAllLanes, tile_thread() / 32 * 16, 0); }

// A thread has two neighbours in each of the rows `row(0)` and `row(1)`.
template <class T>
struct Block {
  T values[4];

  static TRIMAT_INLINE int row_in_eight() { return threadIdx.x % 32 / 4; }
  static TRIMAT_INLINE int row(int half) { return tile_thread() / 32 * 16 + 8 * half + row_in_eight(); }
  static TRIMAT_INLINE int col() { return threadIdx.x % 4 * 2; }

  template <class Tile>
  static TRIMAT_INLINE Block read(Tile tile, int first_col) {
    const Tile own = tile.from(row(0), col());
    const Pair<T> top = own.pair(0, first_col), bottom = own.pair(8, first_col);
    return {top.first, top.second, bottom.first, bottom.second};
  }

  template <class Tile>
  TRIMAT_INLINE void write(Tile tile, int first_col) const {
    tile.set_pair(row(0), first_col + col(), {values[0], values[1]});
    tile.set_pair(row(1), first_col + col(), {values[2], values[3]});
  }

  // The thread's part of 8 x 8 of a tile, as the right factor of a product.
  template <class Tile>
  static TRIMAT_INLINE Pair<T> factor(Tile tile, int first_row, int first_col) {
    return tile.from(row_in_eight(), col()).pair(first_row, first_col);
  }

  // x with x @ corner.mT = this.
  TRIMAT_INLINE Block solved(const Corner<T>& corner) const {
    Block result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T x[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) x[k] = __shfl_sync(kAllLanes, values[2 * half + k % 2], k / 2, 4);
      corner.substitute(x);
#pragma unroll
      for (int k = 0; k < 8; ++k)
        if (k < 2 || col() == k - k % 2) result.values[2 * half + k % 2] = x[k];
    }
    return result;
  }

  // The first two columns of one of the warp's rows, in every lane that asks for it.
  TRIMAT_INLINE Pair<T> first_pair(int half, int row_in_eight) const {
    return {__shfl_sync(kAllLanes, values[2 * half], 4 * row_in_eight),
            __shfl_sync(kAllLanes, values[2 * half + 1], 4 * row_in_eight)};
  }
  TRIMAT_INLINE Block without_first_pair() const { return col() ? *this : Block{}; }

  // Takes the terms of two columns from kCount blocks by FMAs, which round only what remains. `left(half)`
  // has them for the thread's rows, and `right(col)` for a column of the blocks.
  template <int kCount, class Left, class Right>
  static TRIMAT_INLINE void subtract_pairs(Block* sums, Left left, Right right) {
    const Pair<T> own[2] = {left(0), left(1)};
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const Pair<T> other = right(i / 2 * 8 + i % 2 + col());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        T& sum = sums[i / 2].values[2 * half + i % 2];
        sum = fma(-own[half].second, other.second, fma(-own[half].first, other.first, sum));
      }
    }
  }
};

// kSteps blocks side by side, as the left factor of a product. The order of a sum is free, so they serve as
// they lie. `subtract_from` takes this @ right.mT from each of kCount blocks, where `right(j, step)` is the
// factor of the j-th. The blocks take turns, so that no instruction waits for the one before.
//
// With kScaled, tiny float32 operands keep their digits, and a term above 2^82 gives Inf or NaN. A Cholesky
// factor does without: its diagonal is at least 2^-75, beside which such operands do not count.
template <class T, int kSteps, bool kScaled>
struct Terms;

template <int kSteps, bool kScaled>
struct Terms<double, kSteps, kScaled> {
  double negated[kSteps][2][2];

  TRIMAT_INLINE void set(int step, const Block<double>& block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) negated[step][i % 2][i / 2] = -block.values[i];
  }

  template <int kCount, class Right>
  TRIMAT_INLINE void subtract_from(Block<double>* sums, Right right) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Pair<double> pairs[kCount];
#pragma unroll
      for (int j = 0; j < kCount; ++j) pairs[j] = right(j, step);
#pragma unroll
      for (int j = 0; j < kCount; ++j) sm80::mma<double>(sums[j].values, negated[step][0], {pairs[j].first});
#pragma unroll
      for (int j = 0; j < kCount; ++j) sm80::mma<double>(sums[j].values, negated[step][1], {pairs[j].second});
    }
  }

  // The same, with one rounding at the size of the sums.
  template <int kCount, class Right>
  TRIMAT_INLINE void subtract_apart(Block<double>* sums, Right right) const {
    Block<double> parts[kCount] = {};
    subtract_from<kCount>(parts, right);
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) sums[i / 4].values[i % 4] += parts[i / 4].values[i % 4];
  }
};

// `decompose_scaled`, for any scale. Both factors of a product are split alike, so what the three products
// leave out of a square is positive semidefinite and cannot make a factorization fail.
TRIMAT_INLINE void decompose(float x, float scale, uint32& high, uint32& low) {
  const float leading = fma(x, 8192 * scale, x * (-8191 * scale));
  high = __float_as_uint(leading), low = __float_as_uint(fma(x, scale, -leading));
}

template <int kSteps, bool kScaled>
struct Terms<float, kSteps, kScaled> {
  static constexpr float kScale = kScaled ? 0x1p23f : 1;

  uint32 high[kSteps][4], low[kSteps][4];

  TRIMAT_INLINE void set(int step, const Block<float>& block) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      decompose(block.values[i % 2 * 2 + i / 2], kScale, high[step][i], low[step][i]);
  }

  // Tensor cores truncate as they accumulate, so they get these few terms alone, the small products first.
  template <int kCount, class Right>
  TRIMAT_INLINE void subtract_from(Block<float>* sums, Right right) const {
    uint32 right_high[kSteps][kCount][2];
    float products[kCount][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32 right_low[kCount][2];
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const Pair<float> pair = right(j, step);
        decompose(pair.first, kScale, right_high[step][j][0], right_low[j][0]);
        decompose(pair.second, kScale, right_high[step][j][1], right_low[j][1]);
        sm80::mma<float>(products[j], low[step], right_high[step][j]);
      }
#pragma unroll
      for (int j = 0; j < kCount; ++j) sm80::mma<float>(products[j], high[step], right_low[j]);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) sm80::mma<float>(products[j], high[step], right_high[step][j]);
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[j].values[i] = fma(products[j][i], -1 / (kScale * kScale), sums[j].values[i]);
    }
  }

  template <int kCount, class Right>
  TRIMAT_INLINE void subtract_apart(Block<float>* sums, Right right) const {
    subtract_from<kCount>(sums, right);
  }
};

}  // namespace trimat::solves
