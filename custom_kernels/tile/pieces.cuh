// BF16x6: float32 on 16-bit tensor cores. A value is the sum of three bfloat16 pieces, each 2 ** -8 of the
// one before, and a product is that of the six pairs of pieces that matter. Unlike TF32 pairs, pieces keep
// the layouts of the 16-bit kernels, and their short products lose next to nothing when a tensor core
// truncates its sum.
#pragma once
#include "tile/fragment.cuh"

namespace trimat {

// Pieces end at 2 ** -133, so a row whose largest entry is tiny would lose digits. With a huge one, products
// of small pieces may overflow first, and with the wrong sign. Callers make such rows NaN.
[[maybe_unused]] constexpr float kLeastForPieces = 0x1p-110f, kMostForPieces = 0x1p60f;
TRIMAT_INLINE bool fits_pieces(float largest) {
  return largest == 0 || (kLeastForPieces <= largest && largest <= kMostForPieces);
}
TRIMAT_INLINE float quiet_nan() { return __uint_as_float(0x7fc00000); }

// Piece i of both values, packed.
template <class T, int kPieces>
TRIMAT_INLINE void decompose_pair(float first, float second, uint32 (&pieces)[kPieces]) {
  static_assert(kPieces == 1 || kSame<T, BFloat16>);
  pieces[0] = pack_pair<T>(first, second);
#pragma unroll
  for (int i = 1; i < kPieces; ++i) {
    first -= __uint_as_float(pieces[i - 1] << 16);
    second -= __uint_as_float(pieces[i - 1] & 0xffff0000);
    pieces[i] = pack_pair<T>(first, second);
  }
}

// Calls term(piece of a, piece of b, whether it is the first), smallest first.
template <int kPieces, int kOrder = kPieces - 1, int kLeft = 0, class Term>
TRIMAT_INLINE void for_each_term(Term term) {
  term(kLeft, kOrder - kLeft, kOrder == kPieces - 1 && kLeft == 0);
  if constexpr (kLeft < kOrder) {
    for_each_term<kPieces, kOrder, kLeft + 1>(term);
  } else if constexpr (kOrder > 0) {
    for_each_term<kPieces, kOrder - 1, 0>(term);
  }
}

[[maybe_unused]] constexpr int kPieceStep = 16;  // how much of k one matrix instruction takes

// A slab as the left operand of a product, in registers.
template <class Piece, int kPieces, int kCols>
struct LeftOperand {
  uint32 x[kPieces][kCols / kPieceStep][4];

  TRIMAT_INLINE void set(const Fragment<kCols>& tile) {
#pragma unroll
    for (int pair = 0; pair < kCols / 4; ++pair) {
      uint32 pieces[kPieces];
      decompose_pair<Piece>(tile.x[2 * pair], tile.x[2 * pair + 1], pieces);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) x[piece][pair / 4][pair % 4] = pieces[piece];
    }
  }
};

}  // namespace trimat
