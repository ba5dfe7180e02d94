// 3xFP16: a float32 product from three FP16 products. This is what the passes before the product share.
// docs/internals/products.md derives the constants.
#pragma once
#include "arch/dependent_launch.cuh"
#include "arch/shared_memory.cuh"
#include "tile/band.cuh"
#include "tile/batch.cuh"

namespace trimat::fp16x3 {

// A row is scaled by a power of two, so that its largest finite entry has this exponent.
[[maybe_unused]] constexpr int kTopExponent = 14;
// An entry is then high + low / kLowScale. That keeps the low piece as far from underflow as the high one.
[[maybe_unused]] constexpr float kLowScale = 0x1p11f;
// The passes that read a whole factor give a block kRows rows, and its warps squares of them in turn.
[[maybe_unused]] constexpr int kRows = 32;

// What the first pass finds out about a row. Each is a line of floats, with one for every padded row.
enum Summary : int {
  kUnit,    // what a scaled entry of 1 stands for
  kNeeded,  // the least |a| @ |b| that makes its loss negligible; negative for zeros, and Inf out of range
  kSample,  // kSampled lines: the scaled magnitudes of some terms
};
[[maybe_unused]] constexpr int kSampled = 32;

// a, or b.mT. Its rows or its columns are aligned vectors.
struct Factor {
  Strides strides;
  uint32 batch[3];  // 1 where it broadcasts
  uint32 strips;    // of kRows padded rows, in all matrices; none for b where it is a.mT
  int rows, padded_rows;
  Band band;
  int unit;
};

struct PassArguments {
  const float* from[2];
  uint32* refused;
  float* summaries[2];
  uint4* pieces[2];  // by matrix and row: for every 32 terms, their high and then their low pieces
  Factor factors[2];
  uint32 batch[3];
  int k, slices;  // the last pass has a block for each slice of k
  Band result_band;

  TRIMAT_INLINE float* summary(int which, int64 matrix, int line) const {
    return summaries[which] + (matrix * (kSample + kSampled) + line) * factors[which].padded_rows;
  }
};

// Exact for the units that the guard accepts.
TRIMAT_INLINE float reciprocal_of_unit(float unit) {
  return __uint_as_float(0x7f000000 - __float_as_uint(unit));
}

// One matrix of a factor as the product sees it. What lies outside its band is never read.
struct Entries {
  const Factor& factor;
  const float* start;
  int k;

  template <int kCount>
  TRIMAT_INLINE void load_terms(float (&x)[kCount], int row, int first) const {
    const Range read = factor.band.narrowed(factor.unit).row(row).within({0, row < factor.rows ? k : 0});
    const int one = factor.unit && row < min(factor.rows, k) ? row : -1;
    const float* at = start + factor.strides.at(row, first);
#pragma unroll
    for (int i = 0; i < kCount; ++i, at += factor.strides.col)
      x[i] = read.has(first + i) ? *at : float(first + i == one);
  }

  // A lane's share of the square at (top, left): from row top + lane / 4 * 4 and term left + lane % 4 * 8.
  TRIMAT_INLINE void load_square(float (&x)[4][8], int top, int left) const {
    const int row = top + late_lane_index() / 4 * 4, term = left + late_lane_index() % 4 * 8;
    const float* at = start + factor.strides.at(row, term);
    if (top + kRows > factor.rows || left + kRows > k ||
        !factor.band.narrowed(factor.unit).covers(top, left, kRows, kRows)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) load_terms(x[i], row + i, term);
    } else if (factor.strides.col == 1 && factor.strides.row % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i, at += factor.strides.row) {
        const float4 v = reinterpret_cast<const float4*>(at)[0], w = reinterpret_cast<const float4*>(at)[1];
        x[i][0] = v.x, x[i][1] = v.y, x[i][2] = v.z, x[i][3] = v.w;
        x[i][4] = w.x, x[i][5] = w.y, x[i][6] = w.z, x[i][7] = w.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i, at += factor.strides.col) {
        const float4 v = *reinterpret_cast<const float4*>(at);
        x[0][i] = v.x, x[1][i] = v.y, x[2][i] = v.z, x[3][i] = v.w;
      }
    }
  }
};

// A block's rows.
struct Strip {
  int which, top;
  uint32 matrix;

  static TRIMAT_INLINE Strip of(const PassArguments& args, uint32 number) {
    const int which = number >= args.factors[0].strips;
    const uint32 index = number - which * args.factors[0].strips,
                 per_matrix = args.factors[which].padded_rows / kRows;
    return {which, int(index % per_matrix) * kRows, index / per_matrix};
  }

  TRIMAT_INLINE Entries entries(const PassArguments& args) const {
    const Factor& factor = args.factors[which];
    return {factor, args.from[which] + factor.strides.start(BatchIndex::of(matrix, factor.batch)), args.k};
  }
};

}  // namespace trimat::fp16x3
