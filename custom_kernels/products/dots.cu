// Small results of longer sums, on ordinary cores. Up to a warp's lanes share the k of a patch of results,
// and patches of different matrices share a block, so no tile is left partly empty. It takes any stride and
// dtype.
#include "arch/complex.cuh"
#include "arch/dependent_launch.cuh"
#include "products/split_k.cuh"
#include "tile/shuffle.cuh"

namespace trimat {

struct DotsArguments {
  SplitProduct split_k;
  int log_lanes;  // 2**log_lanes threads share a patch
};

using In = Config::In;
using Sum = Accumulator<In>;
constexpr int kRows = Config::kRows, kCols = Config::kCols;
// Elements of one load. If more than one, both operands are whole loads along k.
constexpr int kWidth = Config::kWidth, kInFlight = Config::kInFlight;

struct alignas(kWidth * sizeof(In)) Load {
  In x[kWidth];
};

// A patch's rows of a, or its columns of b. Those beyond the matrix read its last one.
template <int kCount>
struct Lines {
  const In* data[kCount];
  int64 k_stride;

  TRIMAT_INLINE Lines(const In* matrix, int64 stride, int64 k_stride, int first, int all)
      : k_stride(k_stride) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) data[i] = matrix + min(first + i, all - 1) * stride;
  }

  TRIMAT_INLINE void read(Load (&x)[kCount], int k, bool wanted) const {
    const int64 offset = kWidth > 1 ? k : k * k_stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      x[i] = wanted ? *reinterpret_cast<const Load*>(data[i] + offset) : Load{};
  }
};

TRIMAT_INLINE void accumulate(Sum (&sums)[kRows * kCols], const Lines<kRows>& rows, const Lines<kCols>& cols,
                              int begin, int end, int step, bool conjugates_rows) {
#pragma unroll 1
  for (int k = begin; k < end; k += kInFlight * step) {
    Load a[kInFlight][kRows], b[kInFlight][kCols];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      rows.read(a[i], k + i * step, k + i * step < end);
      cols.read(b[i], k + i * step, k + i * step < end);
    }
#pragma unroll
    for (int term = 0; term < kInFlight * kWidth; ++term) {
      const int i = term / kWidth, e = term % kWidth;
#pragma unroll
      for (int at = 0; at < kRows * kCols; ++at)
        sums[at] = fma(convert<Sum>(conjugate(a[i][at / kCols].x[e], conjugates_rows)),
                       convert<Sum>(b[i][at % kCols].x[e]), sums[at]);
    }
  }
}

// A reduce-scatter: at each step a lane keeps half of its sums, and gives the others to the lane `distance`
// away. It is left with `count` of them, from number `first` on.
template <int kHalf>
TRIMAT_INLINE void scatter(Sum (&sums)[kRows * kCols], int lane, int& distance, int& first, int& count) {
  if constexpr (kHalf > 0) {
    if (distance == 0) return;
    const bool keeps_later = lane & distance;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const Sum early = sums[i], late = sums[kHalf + i];
      sums[i] = (keeps_later ? late : early) + from_partner_lane(keeps_later ? early : late, distance);
    }
    first += keeps_later * kHalf, count = kHalf, distance /= 2;
    scatter<kHalf / 2>(sums, lane, distance, first, count);
  }
}

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    trimat_dots(const __grid_constant__ trimat::DotsArguments args) {
  using namespace trimat;
  const Product& p = args.split_k.product;
  const int lanes = 1 << args.log_lanes, lane = threadIdx.x & (lanes - 1);
  const uint32 patch =
      args.split_k.block() * (Config::kThreads >> args.log_lanes) + (threadIdx.x >> args.log_lanes);
  const uint32 across = ceil_div(p.n, kCols), down = ceil_div(p.m, kRows), strip = patch / across;
  const bool exists = strip / down < p.batch_count();
  const Elements<In, Config::Out, Sum> matrix{p, BatchIndex::of(exists ? strip / down : 0, p.batch)};
  const int top = strip % down * kRows, left = patch % across * kCols;
  const Lines<kRows> rows(static_cast<const In*>(p.a) + p.a_strides.start(matrix.batch), p.a_strides.row,
                          p.a_strides.col, top, p.m);
  const Lines<kCols> cols(static_cast<const In*>(p.b) + p.b_strides.start(matrix.batch), p.b_strides.col,
                          p.b_strides.row, left, p.n);
  const Range own = args.split_k.own_k();
  wait_for_previous_kernel();
  let_next_kernel_start();

  // a * conj(b) is conj(conj(a) * b), so only one operand changes within the loop.
  Sum sums[kRows * kCols] = {};
  if (exists && p.computed().touches(top, left, kRows, kCols))
    accumulate(sums, rows, cols, own.begin + lane * kWidth, own.end, lanes * kWidth,
               p.has(kConjA) != p.has(kConjB));
  int first = 0, count = kRows * kCols, distance = lanes / 2;
  scatter<kRows * kCols / 2>(sums, lane, distance, first, count);
  const bool stores = exists && (lane & max(2 * distance - 1, 0)) == 0;
#pragma unroll 1
  for (; distance > 0; distance /= 2) sums[0] = sums[0] + from_partner_lane(sums[0], distance);
#pragma unroll 1
  for (int at = 0; stores && at < count; ++at) {
    const Sum sum = sums[0];
#pragma unroll
    for (int i = 1; i < kRows * kCols; ++i) sums[i - 1] = sums[i];
    const int row = top + (first + at) / kCols, col = left + (first + at) % kCols;
    if (row < p.m && col < p.n)
      matrix.store(row, col, conjugate(sum, p.has(kConjB)), args.split_k.own_offset());
  }
}
