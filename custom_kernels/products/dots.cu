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
// Elements of one load. If more than one, both operands are whole loads along k, or else it peels: the rows
// of a patch lie kWidth apart, and so have the same ragged ends. Only those, and b, are read by elements.
constexpr int kWidth = Config::kWidth, kInFlight = Config::kInFlight;
constexpr bool kPeels = Config::kPeels;
constexpr int kRowStep = kPeels ? kWidth : 1;

// A patch's rows of a, or its columns of b. Those beyond the matrix read its first one.
template <int kCount>
struct Lines {
  const In* data[kCount];
  int64 k_stride;

  TRIMAT_INLINE Lines(const In* matrix, int64 stride, int64 k_stride, int first, int step, int all)
      : k_stride(k_stride) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      data[i] = matrix + (first + i * step < all ? first + i * step : first) * stride;
  }

  template <bool kAtOnce, int kLength>
  TRIMAT_INLINE void read(In (&x)[kCount][kLength], int k, bool wanted) const {
    struct alignas(kLength * sizeof(In)) Load {
      In x[kLength];
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kAtOnce && kLength > 1) {
        const Load loaded = wanted ? *reinterpret_cast<const Load*>(data[i] + k) : Load{};
        memcpy(x[i], &loaded, sizeof(Load));
      } else {
#pragma unroll
        for (int e = 0; e < kLength; ++e) x[i][e] = wanted ? data[i][(k + e) * k_stride] : In{};
      }
    }
  }
};

// The terms of one load from each row and column.
template <int kLength>
struct Terms {
  In a[kRows][kLength], b[kCols][kLength];

  TRIMAT_INLINE void read(const Lines<kRows>& rows, const Lines<kCols>& cols, int k, bool wanted) {
    rows.read<true>(a, k, wanted), cols.read<!kPeels>(b, k, wanted);
  }

  TRIMAT_INLINE void add_to(Sum (&sums)[kRows * kCols], bool conjugates_rows) const {
#pragma unroll
    for (int e = 0; e < kLength; ++e) {
#pragma unroll
      for (int at = 0; at < kRows * kCols; ++at)
        sums[at] = fma(convert<Sum>(conjugate(a[at / kCols][e], conjugates_rows)),
                       convert<Sum>(b[at % kCols][e]), sums[at]);
    }
  }
};

TRIMAT_INLINE void accumulate(Sum (&sums)[kRows * kCols], const Lines<kRows>& rows, const Lines<kCols>& cols,
                              Range own, int lane, int lanes, bool conjugates_rows) {
  Range body = own;
  Terms<1> head, tail;  // a patch that peels has at least kWidth lanes
  if constexpr (kPeels) {
    body.begin = min(own.begin + int(-uint64(rows.data[0] + own.begin) / sizeof(In) % kWidth), own.end);
    body.end -= uint32(own.end - body.begin) % kWidth;
    head.read(rows, cols, own.begin + lane, own.begin + lane < body.begin);
    tail.read(rows, cols, body.end + lane, body.end + lane < own.end);
  }
  const int step = lanes * kWidth;
#pragma unroll 1
  for (int k = body.begin + lane * kWidth; k < body.end; k += kInFlight * step) {
    Terms<kWidth> terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) terms[i].read(rows, cols, k + i * step, k + i * step < body.end);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) terms[i].add_to(sums, conjugates_rows);
  }
  if constexpr (kPeels) head.add_to(sums, conjugates_rows), tail.add_to(sums, conjugates_rows);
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
  const uint32 across = ceil_div(p.n, kCols), down = ceil_div(p.m, kRows * kRowStep) * kRowStep,
               strip = patch / across;
  const bool exists = strip / down < p.batch_count();
  const Elements<In, Config::Out, Sum> matrix{p, BatchIndex::of(exists ? strip / down : 0, p.batch)};
  const int top = strip % down / kRowStep * kRowStep * kRows + strip % kRowStep,
            left = patch % across * kCols;
  const Lines<kRows> rows(static_cast<const In*>(p.a) + p.a_strides.start(matrix.batch), p.a_strides.row,
                          p.a_strides.col, top, kRowStep, p.m);
  const Lines<kCols> cols(static_cast<const In*>(p.b) + p.b_strides.start(matrix.batch), p.b_strides.col,
                          p.b_strides.row, left, 1, p.n);
  const Range own = args.split_k.own_k();
  wait_for_previous_kernel();
  let_next_kernel_start();

  // a * conj(b) is conj(conj(a) * b), so only one operand changes within the loop.
  Sum sums[kRows * kCols] = {};
  if (exists && p.computed().touches(top, left, kRows * kRowStep, kCols))
    accumulate(sums, rows, cols, own, lane, lanes, p.has(kConjA) != p.has(kConjB));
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
    const int row = top + (first + at) / kCols * kRowStep, col = left + (first + at) % kCols;
    if (row < p.m && col < p.n)
      matrix.store(row, col, conjugate(sum, p.has(kConjB)), args.split_k.own_offset());
  }
}
