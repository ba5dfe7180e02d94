// A warp's 16 rows by 8 columns in the accumulators of mma.sync, and products of such blocks. A complex block
// has 8 rows: the tensor cores see their real parts above their imaginary ones.
#pragma once
#include "solves/corner.cuh"
#include "solves/staged.cuh"
#include "tile/shuffle.cuh"

namespace trimat::solves {

constexpr int kTile = 64;

// A thread has two neighbours in each of its rows `row(half)`.
template <class T>
struct Block {
  static constexpr int kHalves = kComplex<T> ? 1 : 2, kValues = 2 * kHalves, kRows = 8 * kHalves;
  static constexpr int kTileThreads = kTile / kRows * 32;

  T values[kValues];

  // The thread's place in a tile. Some places have more work than others, and each warp stays on one of the
  // four schedulers, so the places differ from block to block.
  static TRIMAT_INLINE uint32 tile_thread() {
    return (threadIdx.x + (blockIdx.x * 0x9e3779b1u >> 30) * 32) % kTileThreads;
  }
  // In a form that the compiler knows to be the same in all lanes.
  static TRIMAT_INLINE int first_row_of_warp() { return from_lane(tile_thread() / 32 * kRows, 0); }

  static TRIMAT_INLINE int row_in_eight() { return threadIdx.x % 32 / 4; }
  static TRIMAT_INLINE int row(int half) { return tile_thread() / 32 * kRows + 8 * half + row_in_eight(); }
  static TRIMAT_INLINE int col() { return threadIdx.x % 4 * 2; }

  // From `pair(half)`.
  template <class PairOf>
  static TRIMAT_INLINE Block of(PairOf pair) {
    Block block;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Pair<T> own = pair(half);
      block.values[2 * half] = own.first, block.values[2 * half + 1] = own.second;
    }
    return block;
  }

  template <class Tile>
  static TRIMAT_INLINE Block read(Tile tile, int first_col) {
    const Tile own = tile.from(row(0), col());
    return of([&](int half) { return own.pair(8 * half, first_col); });
  }

  template <class Tile>
  TRIMAT_INLINE void write(Tile tile, int first_col) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      tile.set_pair(row(half), first_col + col(), {values[2 * half], values[2 * half + 1]});
  }

  TRIMAT_INLINE Block conjugated(bool wanted) const {
    Block result = *this;
#pragma unroll
    for (T& value : result.values) value = conjugate(value, wanted);
    return result;
  }

  // The thread's part of 8 x 8 of a tile, as the right factor of a product.
  template <class Tile>
  static TRIMAT_INLINE Pair<T> factor(Tile tile, int first_row, int first_col) {
    return tile.from(row_in_eight(), col()).pair(first_row, first_col);
  }

  // x with x @ corner.mT = this, or with the adjoint of a Cholesky factor's corner.
  template <bool kOfFactor>
  TRIMAT_INLINE Block solved(const Corner<T>& corner) const {
    Block result;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      T x[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) x[k] = from_lane(values[2 * half + k % 2], k / 2, 4);
      corner.template substitute<kOfFactor>(x);
#pragma unroll
      for (int k = 0; k < 8; ++k)
        if (k < 2 || col() == k - k % 2) result.values[2 * half + k % 2] = x[k];
    }
    return result;
  }

  // The same for a real corner in shared memory, with fewer instructions but a longer critical path: the
  // lanes of a row take turns, each with its pair.
  template <class Tile>
  TRIMAT_INLINE Block solved_by_pairs(Tile corner) const {
    const Tile rows = corner.from(col(), 0), own = corner.from(col(), col());
    const T first = own(0, 0), below = own(1, 0), second = own(1, 1);
    const auto finished = [&](const Block& rest) {
      return of([&](int half) {
        const T x = rest.values[2 * half] * first;
        return Pair<T>{x, fma(-x, below, rest.values[2 * half + 1]) * second};
      });
    };
    Block rest = *this;
#pragma unroll
    for (int k = 0; k < 6; k += 2) {
      const Pair<T> factors[] = {rows.pair(0, k), rows.pair(1, k)};
      Block known = finished(rest);
#pragma unroll
      for (T& x : known.values) x = from_lane(x, k / 2, 4);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const T updated = fma(-known.values[i & 2], factors[i % 2].first, rest.values[i]);
        if (col() > k) rest.values[i] = fma(-known.values[i | 1], factors[i % 2].second, updated);
      }
    }
    return finished(rest);
  }

  // The same from shared memory, for complex128, whose corner would fill half of a thread's registers.
  template <bool kOfFactor, class Tile>
  TRIMAT_INLINE Block solved_across_lanes(Tile corner) const {
    Block x = *this;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const T rest = from_lane(x.values[k % 2], k / 2, 4);
      x.eliminate(k, kOfFactor ? rest * real_part(corner(k, k)) : rest * corner(k, k),
                  [&](int i) { return conjugate(corner.from(col(), 0)(i, k), kOfFactor); });
    }
    return x;
  }

  // Column k of a complex block is `known`. The thread's i-th loses `factor(i)` times that, if it comes
  // later.
  template <class Factor>
  TRIMAT_INLINE void eliminate(int k, T known, Factor factor) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const T updated = fma(-known, factor(i), values[i]);
      if (k < 6 + i && col() + i > k) values[i] = updated;
      if (i == k % 2 && col() + i == k) values[i] = known;
    }
  }

  // The first two columns of one of the warp's rows, in every lane that asks for it.
  TRIMAT_INLINE Pair<T> first_pair(int half, int row_in_eight) const {
    return {from_lane(values[2 * half], 4 * row_in_eight), from_lane(values[2 * half + 1], 4 * row_in_eight)};
  }
  TRIMAT_INLINE Block without_first_pair() const { return col() ? *this : Block{}; }

  // Takes the terms of a factor's two columns from kCount blocks by FMAs, which round only what remains.
  // `left(half)` has them for the thread's rows, and `right(col)` for a column of the blocks.
  template <int kCount, class Left, class Right>
  static TRIMAT_INLINE void subtract_pairs(Block* sums, Left left, Right right) {
    const Block own = of(left);
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const Pair<T> other = right(i / 2 * 8 + i % 2 + col());
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        T& sum = sums[i / 2].values[2 * half + i % 2];
        sum = fma(-own.values[2 * half], conjugate(other.first), sum);
        sum = fma(-own.values[2 * half + 1], conjugate(other.second), sum);
      }
    }
  }
};

// The real matrix of 2 x 2 that takes the parts of w to those of z * w, or of z * conjugate(w).
template <bool kConjugates, class T>
TRIMAT_INLINE Block<T> as_real_factor(Complex<T> z) {
  return kConjugates ? Block<T>{z.re, z.im, z.im, -z.re} : Block<T>{z.re, -z.im, z.im, z.re};
}

// Gives `change` kCount blocks as the tensor cores see them.
template <int kCount, class T, class Change>
TRIMAT_INLINE void as_real_sums(Block<T>* sums, Change change) {
  if constexpr (kComplex<T>) {
    Block<RealPart<T>> parts[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const auto& [first, second] = sums[j].values;
      parts[j] = {first.re, second.re, first.im, second.im};
    }
    change(parts);
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const auto& own = parts[j].values;
      sums[j] = {T(own[0], own[2]), T(own[1], own[3])};
    }
  } else {
    change(sums);
  }
}

// kSteps blocks side by side, as the left factor of a product. The order of a sum is free, so they serve as
// they lie. `subtract_from` takes this @ right.mT from each of kCount blocks, where `right(j, step)` is the
// factor of the j-th. The blocks take turns, so that no instruction waits for the one before.
//
// With kOfFactor, both are parts of a Cholesky factor, and it is right.mH. Others are scaled in float32, so
// that tiny operands keep their digits, and a term above 2^82 gives Inf or NaN. A factor does without: its
// diagonal is at least 2^-75, beside which such operands do not count.
template <class T, int kSteps, bool kOfFactor>
struct Terms;

template <int kSteps, bool kOfFactor>
struct Terms<double, kSteps, kOfFactor> {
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

template <int kSteps, bool kOfFactor>
struct Terms<float, kSteps, kOfFactor> {
  static constexpr float kScale = kOfFactor ? 1 : 0x1p23f;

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

// A real product of twice the length: each element on the right is a pair of real terms, as it lies.
template <class T, int kSteps, bool kOfFactor>
struct Terms<Complex<T>, kSteps, kOfFactor> {
  Terms<T, 2 * kSteps, kOfFactor> real;

  TRIMAT_INLINE void set(int step, const Block<Complex<T>>& block) {
#pragma unroll
    for (int i = 0; i < 2; ++i) real.set(2 * step + i, as_real_factor<kOfFactor>(block.values[i]));
  }

  template <int kCount, class Right>
  TRIMAT_INLINE void subtract_from(Block<Complex<T>>* sums, Right right) const {
    as_real_sums<kCount>(
        sums, [&](Block<T>* parts) { real.template subtract_from<kCount>(parts, in_parts(right)); });
  }

  template <int kCount, class Right>
  TRIMAT_INLINE void subtract_apart(Block<Complex<T>>* sums, Right right) const {
    as_real_sums<kCount>(
        sums, [&](Block<T>* parts) { real.template subtract_apart<kCount>(parts, in_parts(right)); });
  }

 private:
  template <class Right>
  static TRIMAT_INLINE auto in_parts(Right right) {
    return [=](int j, int step) {
      const Pair<Complex<T>> pair = right(j, step / 2);
      const Complex<T> own = step % 2 ? pair.second : pair.first;
      return Pair<T>{own.re, own.im};
    };
  }
};

}  // namespace trimat::solves
