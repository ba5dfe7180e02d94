// The first pass of 3xFP16: the summary of each row of the factors.
#include "products/fp16x3/factor.cuh"
#include "tile/shuffle.cuh"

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

// The bits of magnitudes among the finite entries that are not zero, in some runs of eight.
struct Extent {
  uint32 largest;
  uint32 least, least_of_other_runs;  // one less, so that zero wraps round

  static TRIMAT_INLINE Extent empty() { return {0, ~0u, ~0u}; }
  static TRIMAT_INLINE Extent of_run(const float (&run)[8]) {
    Extent own = empty();
#pragma unroll
    for (float x : run) {
      const uint32 bits = is_finite(x) ? __float_as_uint(fabs(x)) : 0;
      own.largest = max(own.largest, bits), own.least = min(own.least, bits - 1);
    }
    return own;
  }
  TRIMAT_INLINE void include(Extent other) {
    least_of_other_runs = min(min(least_of_other_runs, other.least_of_other_runs), max(least, other.least));
    largest = max(largest, other.largest), least = min(least, other.least);
  }
  // At most so many of `all` squares have an entry below x.
  TRIMAT_INLINE int squares_below(float x, int all) const {
    return least_of_other_runs < __float_as_uint(x) - 1 ? all : least < __float_as_uint(x) - 1;
  }
};

// That of row top + lane, over this warp's squares.
TRIMAT_INLINE Extent extent_in_warp(const Entries& entries, int top) {
  Extent of_rows[4] = {Extent::empty(), Extent::empty(), Extent::empty(), Extent::empty()}, own;
#pragma unroll 1
  for (int left = threadIdx.x / 32 * kRows; left < entries.k; left += kWarps * kRows) {
    if (top >= entries.factor.rows || !entries.factor.band.touches(top, left, kRows, kRows)) continue;
    float x[4][8];
    entries.load_square(x, top, left);
#pragma unroll
    for (int i = 0; i < 4; ++i) of_rows[i].include(Extent::of_run(x[i]));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Extent& x = of_rows[i];
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      x.include({from_partner_lane(x.largest, distance), from_partner_lane(x.least, distance),
                 from_partner_lane(x.least_of_other_runs, distance)});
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

  // All the terms of a square with a small entry count as lost.
  float lost = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i)
    lost += kRows * of_warps[i][lane].squares_below(kLeastHeld * unit, ceil_div(args.k, kWarps * kRows));
  args.summary(strip.which, strip.matrix, kUnit)[row] = unit;
  args.summary(strip.which, strip.matrix, kNeeded)[row] = !largest      ? -1
                                                          : is_in_range ? lost * kNeededPerTerm
                                                                        : __uint_as_float(0x7f800000);
}

}  // namespace trimat::fp16x3
