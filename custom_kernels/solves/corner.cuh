// The 8 x 8 blocks on the diagonal: the only ones that are solved by substitution. None is inverted, which
// would lose backward stability on ill-conditioned triangles.
#pragma once
#include "arch/complex.cuh"
#include "arch/roots.cuh"

namespace trimat::solves {

// A lower triangle, whole in every thread, with reciprocals on its diagonal. That each thread does the same
// work makes a shorter critical path than passing every entry on.
template <class T>
struct Corner {
  T at[8][8];

  template <class Tile>
  static TRIMAT_INLINE Corner read(Tile tile, int first) {
    Corner corner;
#pragma unroll
    for (int row = 0; row < 8; ++row) {
#pragma unroll
      for (int col = 0; col <= row; ++col) corner.at[row][col] = tile(first + row, first + col);
    }
    return corner;
  }

  // With kOfFactor it is that of a Cholesky factor: its diagonal is real, and its conjugate is meant.
  template <bool kOfFactor = false>
  TRIMAT_INLINE void substitute(T (&x)[8]) const {
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      x[k] = kOfFactor ? x[k] * real_part(at[k][k]) : x[k] * at[k][k];
#pragma unroll
      for (int later = k + 1; later < 8; ++later)
        x[later] = fma(-x[k], conjugate(at[later][k], kOfFactor), x[later]);
    }
  }

  // Turns the triangle of a real symmetric matrix into its factor. `squares` gets the pivots before their
  // roots.
  TRIMAT_INLINE void factor(T (&squares)[8]) {
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      squares[k] = at[k][k];
      at[k][k] = reciprocal_root(squares[k]);
#pragma unroll
      for (int row = k + 1; row < 8; ++row) {
        at[row][k] *= at[k][k];
#pragma unroll
        for (int col = k + 1; col <= row; ++col) at[row][col] = fma(-at[row][k], at[col][k], at[row][col]);
      }
    }
  }
};

}  // namespace trimat::solves
