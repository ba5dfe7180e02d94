// The first pass of 3xFP16: the summary of each row of the factors.
#include "products/fp16x3/factor.cuh"

namespace trimat::fp16x3 {

constexpr int kWarps = 16;
// Within this, the product of two units is a normal number.
constexpr int kWidestExponent = 48;
// A scaled entry from here on loses nothing to FP16's range.
constexpr float kLeastHeld = 0x1p-12f;
// A term with a smaller entry loses under 2**-19. A row and a column may each lose 2**-25 of |a| @ |b|.
constexpr float kNeededPerTerm = 0x1p6f;
// For Inf and NaN in a sample. What sees them is computed again, but a masked zero must not see them.
constexpr float kNotFinite = 0x1p60f;

// The bits of the largest and of the least magnitude among finite entries that are not zero.
struct Extent {
  uint32 largest, below_least;  // one less, so that zero wraps round

  TRIMAT_INLINE void include(Extent other) {
    largest = max(largest, other.largest), below_least = min(below_least, other.below_least);
  }
  TRIMAT_INLINE void include(float x) {
    const uint32 bits = is_finite(x) ? __float_as_uint(fabs(x)) : 0;
    include(Extent{bits, bits - 1});
  }
  TRIMAT_INLINE bool has_less_than(float x) const { return below_least < __float_as_uint(x) - 1; }
};

// That of row top + lane, over this warp's squares.
TRIMAT_INLINE Extent extent_in_warp(const Entries& entries, int top) {
  Extent of_rows[4] = {{0, ~0u}, {0, ~0u}, {0, ~0u}, {0, ~0u}}, own;
#pragma unroll 1
  for (int left = threadIdx.x / 32 * kRows; left < entries.k; left += kWarps * kRows) {
    if (top >= entries.factor.rows || !entries.factor.band.touches(top, left, kRows, kRows)) continue;
    float x[4][8];
    entries.load_square(x, top, left);
#pragma unroll
    for (int i = 0; i < 32; ++i) of_rows[i / 8].include(x[i / 8][i % 8]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Extent& x = of_rows[i];
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      x.include(Extent{__shfl_xor_sync(kAllLanes, x.largest, distance),
                       __shfl_xor_sync(kAllLanes, x.below_least, distance)});
    }
    if (i == 0 || threadIdx.x % 4 == i) own = x;
  }
  return own;
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    trimat_fp16x3_measure(const __grid_constant__ PassArguments args) {
  __shared__ Extent of_warps[kWarps][kRows];
  const Strip strip = Strip::of(args, blockIdx.x);
  const Entries entries = strip.entries(args);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = strip.top + lane;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.refused = 0;

  // Any terms bound |a| @ |b| from below. These are the ones that the shortest rows of a triangle have.
  constexpr int kEach = kSampled / kWarps;
  const bool is_upper = args.factors[0].band.low > -args.factors[0].rows;
  float sample[kEach];
  entries.load_terms(sample, row, (is_upper ? max(args.k - kSampled, 0) : 0) + warp * kEach);

  of_warps[warp][lane] = extent_in_warp(entries, strip.top);
  __syncthreads();
  uint32 largest = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) largest = max(largest, of_warps[i][lane].largest);
  const int exponent = int(largest >> 23) - 127;
  const bool is_in_range = -kWidestExponent <= exponent && exponent <= kWidestExponent;
  const float unit = is_in_range ? __uint_as_float(uint32(exponent - kTopExponent + 127) << 23) : 1;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    args.summary(strip.which, strip.matrix, kSample + warp * kEach + i)[row] =
        is_finite(sample[i]) ? fabs(sample[i]) * reciprocal_of_unit(unit) : kNotFinite;
  }
  if (warp > 0) return;

  // All the terms of a warp that has met a small entry count as lost.
  const float terms_of_warp = float(ceil_div(args.k, kWarps * kRows)) * kRows;
  float lost = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i)
    lost += of_warps[i][lane].has_less_than(kLeastHeld * unit) ? terms_of_warp : 0;
  args.summary(strip.which, strip.matrix, kUnit)[row] = unit;
  args.summary(strip.which, strip.matrix, kNeeded)[row] = !largest      ? -1
                                                          : is_in_range ? lost * kNeededPerTerm
                                                                        : __uint_as_float(0x7f800000);
}

}  // namespace trimat::fp16x3
