// The Cholesky factor of a tile on the diagonal, eight columns and one barrier at a time.
#pragma once
#include "solves/panel.cuh"

namespace trimat::solves {

template <class T, bool kStreams>
struct alignas(16) Diagonal {
  using Own = Block<T>;
  using Real = RealPart<T>;
  using Column = Terms<T, 1, true>;
  using Factor = Staged<T, true, false, kTile, kTile, Own::kTileThreads>;

  T factor[Factor::kElements];
  T corners[2][8][8];  // the one that is being factored, and the next
  Real squares[kTile];
  int failures[2];  // of each half of the rows

  // Turns the tile into its factor. Thread 0 gets the order of the first pivot that is not positive, or 0.
  template <class Tile>
  TRIMAT_INLINE int factor_in(Tile& tile, Stream<T> stream) {
    Own* const blocks = tile.blocks;
    const int bottom = tile.warp_has_rows() ? Own::first_row_of_warp() + Own::kRows : 0;
    share_corner(blocks[0], 0);
    __syncthreads();
    const Factor known{factor};
    Column x;
    if (bottom) x = eliminate(blocks, 0, tile.exact_start, stream);
    __syncthreads();
    if (bottom && tile.exact_start)
      Own::template subtract_pairs<7>(
          blocks + 1, [&](int half) { return known.pair(Own::row(half), 0); },
          [&](int col) { return known.pair(8 + col, 0); });
#pragma unroll 1
    for (int first = 8; first < tile.cols; first += 8) {
      if (first < bottom) {
        // The blocks move up, which keeps this loop short. Some spare ones get garbage, as more
        // branches would lengthen the critical path.
#pragma unroll
        for (int j = 0; j < 7; ++j) blocks[j] = blocks[j + 1];
        const auto right = [&](int j, int) {
          return Own::factor(known, min(first + 8 * j, kTile - 8), first - 8);
        };
        x.template subtract_from<3>(blocks, right);
        if (bottom - first > 24)
          x.template subtract_from<4>(blocks + 3, [&](int j, int) { return right(3 + j, 0); });
        x = eliminate(blocks, first, false, stream);
      }
      __syncthreads();
    }
    if (const int i = threadIdx.x; i < kTile) {
      const Real square = i < tile.cols ? squares[i] : 1;
      Factor{factor}(i, i) = sqrt(square);
      const uint32 failed = __ballot_sync(kAllLanes, !(square > 0));
      if (i % 32 == 0) failures[i / 32] = failed ? i + __ffs(failed) : 0;
    }
    __syncthreads();
    if (bottom) {
#pragma unroll
      for (int j = 0; j < 8; ++j) blocks[j] = Own::read(Factor{factor}, 8 * j);
      tile.transform([](int row, int col, T value) { return col <= row ? value : T(0); });
    }
    return failures[0] ? failures[0] : failures[1];
  }

 private:
  static TRIMAT_INLINE Pair<T> half_of(const Own& block, int first_row) {
    const T *const top = block.values, *const bottom = top + Own::kValues - 2;
    return first_row % 16 ? Pair<T>{bottom[0], bottom[1]} : Pair<T>{top[0], top[1]};
  }

  template <class U>
  static TRIMAT_INLINE void write(U& target, Pair<U> pair) {
    reinterpret_cast<Pair<U>&>(target) = pair;
  }

  TRIMAT_INLINE void share_corner(const Own& block, int first) {
    if (Own::tile_thread() / 32 == first / Own::kRows)
      write(corners[first / 8 % 2][Own::row_in_eight()][Own::col()], half_of(block, first));
  }

  static TRIMAT_INLINE Own with_reciprocals(Own x, const Real (&reciprocals)[8], int first) {
    Real reciprocal = reciprocals[0];
#pragma unroll
    for (int k = 1; k < 8; ++k) reciprocal = Own::row_in_eight() == k ? reciprocals[k] : reciprocal;
#pragma unroll
    for (int i = 0; i < Own::kValues; ++i)
      if (Own::row(i / 2) == first + Own::col() + i % 2) x.values[i] = reciprocal;
    return x;
  }

  // Factors the corner, and gives the x with x @ factor.mH = own.
  static TRIMAT_INLINE Own solve_corner(const T (&given)[8][8], Own own, Real (&squares)[8],
                                        Real (&reciprocals)[8]) {
    if constexpr (kComplex<T>) {
      // A whole corner would not fit in a thread's registers, so it is spread over the warp as a block is.
      // A column is passed on before it is scaled, so that its shuffles run under the root.
      Own corner = Own::of(
          [&](int) { return reinterpret_cast<const Pair<T>&>(given[Own::row_in_eight()][Own::col()]); });
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const T column = corner.values[k % 2];
        squares[k] = from_lane(column.re, 4 * k + k / 2);
        const Real reciprocal = reciprocals[k] = reciprocal_root(squares[k]);
        const T of_corner = from_lane(column, k / 2, 4) * reciprocal;
        const T of_own = from_lane(own.values[k % 2], k / 2, 4) * reciprocal;
        T others[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          others[i] = conjugate(from_lane(column, 4 * (Own::col() + i) + k / 2)) * reciprocal;
          corner.values[i] = fma(-of_corner, others[i], corner.values[i]);
        }
        own.eliminate(k, of_own, [&](int i) { return others[i]; });
      }
      return own;
    } else {
      Corner<T> corner = Corner<T>::read([&](int row, int col) { return given[row][col]; }, 0);
      corner.factor(squares);
#pragma unroll
      for (int k = 0; k < 8; ++k) reciprocals[k] = corner.at[k][k];
      return own.template solved<true>(corner);
    }
  }

  // Finishes the columns [first, first + 8), which are blocks[0]. The warp with the rows of the next corner
  // has all that its update needs, and does not wait for the others.
  TRIMAT_INLINE Column eliminate(const Own* blocks, int first, bool exact_start, Stream<T> stream) {
    Real own_squares[8], reciprocals[8];
    const Own x = solve_corner(corners[first / 8 % 2], blocks[0], own_squares, reciprocals);
    Own next = blocks[1];
    if (exact_start)
      Own::template subtract_pairs<1>(
          &next, [&](int half) { return x.first_pair(half, Own::row_in_eight()); },
          [&](int col) { return x.first_pair(Own::kHalves - 1, col); });
    Column terms;
    terms.set(0, exact_start ? x.without_first_pair() : x);
    terms.template subtract_from<1>(&next, [&](int, int) { return half_of(x, first + 8); });
    share_corner(next, first + 8);
    if constexpr (kStreams) stream.send(first / 8, with_reciprocals(x, reciprocals, first));
    x.write(Factor{factor}, first);
    if (Own::tile_thread() == first / Own::kRows * 32) {
#pragma unroll
      for (int k = 0; k < 8; k += 2) write(squares[first + k], {own_squares[k], own_squares[k + 1]});
    }
    return terms;
  }
};

}  // namespace trimat::solves
