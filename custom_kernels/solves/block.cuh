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
};

// kSteps blocks side by side, as the left factor of a product. The order of a sum is free, so they serve as
// they lie. `subtract_from` takes this @ right.mT from each of kCount blocks, where `right(j, step)` is the
// factor of the j-th. The blocks take turns, so that no instruction waits for the one before.
template <class T, int kSteps>
struct Terms;

template <int kSteps>
struct Terms<double, kSteps> {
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

template <int kSteps>
struct Terms<float, kSteps> {
  uint32 high[kSteps][4], low[kSteps][4];

  TRIMAT_INLINE void set(int step, const Block<float>& block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) split_tf32(block.values[i % 2 * 2 + i / 2], high[step][i], low[step][i]);
  }

  // Tensor cores truncate as they accumulate, so they get these few terms alone, the small products first.
  template <int kCount, class Right>
  TRIMAT_INLINE void subtract_from(Block<float>* sums, Right right) const {
    uint32 whole[kSteps][kCount][2];  // tensor cores ignore the last 13 bits
    float products[kCount][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const Pair<float> pair = right(j, step);
        whole[step][j][0] = __float_as_uint(pair.first), whole[step][j][1] = __float_as_uint(pair.second);
        sm80::mma<float>(products[j], low[step], whole[step][j]);
      }
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        sm80::mma<float>(products[j], high[step], {ignored(whole[step][j][0]), ignored(whole[step][j][1])});
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) sm80::mma<float>(products[j], high[step], whole[step][j]);
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[j].values[i] -= products[j][i];
    }
  }

  template <int kCount, class Right>
  TRIMAT_INLINE void subtract_apart(Block<float>* sums, Right right) const {
    subtract_from<kCount>(sums, right);
  }

 private:
  // Those 13 bits, rounded. It takes three instructions where `split_tf32` takes five.
  static TRIMAT_INLINE uint32 ignored(uint32 bits) {
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xffffe000)) + 0x1000;
  }
};

}  // namespace trimat::solves
