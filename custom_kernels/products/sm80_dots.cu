// Small or thin results of long sums, which are bound by reading the operands once. The warps of a block
// share out the k of a tile, and load their fragments straight from global memory, so that nothing is padded
// but registers. It takes any stride and dtype.
#include "arch/complex.cuh"
#include "arch/dependent_launch.cuh"
#include "products/split_k.cuh"
#include "tile/fragment.cuh"
#include "tile/lane_terms.cuh"

namespace trimat::sm80 {

struct DotsArguments {
  SplitProduct split_k;
  int log_sharers;  // 2**log_sharers warps share a tile
};

using In = Config::In;
using Sum = Accumulator<In>;
constexpr int kRows = Config::kRows, kCols = Config::kCols, kWarps = Config::kWarps;
// A turn of the loop takes kTerms of k in each lane, in runs of kRun neighbours.
constexpr int kTerms = Config::kTerms, kRun = Config::kRun, kTurn = 4 * kTerms;
using Terms = LaneTerms<In, Config::k3xTF32, kRows, kCols, kTerms>;
using Sums = Terms::Sums;

// A lane's rows of a, or its columns of b. Those beyond the matrix read its last one.
// With kAlongK, k is contiguous and a run is one aligned load.
template <int kCount, bool kAlongK>
struct Lines {
  static constexpr int kWidth = kAlongK ? kRun : 1;
  struct alignas(kWidth * sizeof(In)) Load {
    In x[kWidth];
  };
  const In* data[kCount];
  int64 k_stride;

  TRIMAT_INLINE Lines(const In* matrix, int64 stride, int64 k_stride, int first, int all, int k)
      : k_stride(kAlongK ? 1 : k_stride) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      data[i] = matrix + min(first + lane_index() / 4 + 8 * i, all - 1) * stride + k * this->k_stride;
  }

  // What lies `left` or more ahead is zero.
  TRIMAT_INLINE void read_and_advance(In (&x)[kCount][kTerms], int left, int distance) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int term = 0; term < kTerms; term += kWidth) {
        const int ahead = term / kRun * 4 * kRun + term % kRun;
        Load loaded{};
        if (ahead < left) loaded = *reinterpret_cast<const Load*>(data[i] + ahead * k_stride);
        memcpy(&x[i][term], &loaded, sizeof(Load));
      }
      data[i] += distance * k_stride;
    }
  }
};

// For complex types it gives the sums of conj(a) * b if just one operand is conjugated, and else of a * b.
TRIMAT_INLINE void accumulate(Sums& sums, Sums& imaginary, const Product& p, BatchIndex batch, int top,
                              int left, Range own, int distance) {
  const int first = own.begin + lane_index() % 4 * kRun;
  Lines<kRows / 8, Config::kAAlongK> rows(static_cast<const In*>(p.a) + p.a_strides.start(batch),
                                          p.a_strides.row, p.a_strides.col, top, p.m, first);
  Lines<kCols / 8, Config::kBAlongK> cols(static_cast<const In*>(p.b) + p.b_strides.start(batch),
                                          p.b_strides.col, p.b_strides.row, left, p.n, first);
#pragma unroll 1
  for (int k = own.begin; k < own.end; k += distance) {
    Terms terms;
    const int rest = own.end - k - (first - own.begin);
    rows.read_and_advance(terms.a, rest, distance);
    if constexpr (Config::kIsSquare)
      memcpy(terms.b, terms.a, sizeof(terms.b));
    else
      cols.read_and_advance(terms.b, rest, distance);
#pragma unroll
    for (int i = 0; i < kRows / 8 * kTerms; ++i) {
      In& x = terms.a[i / kTerms][i % kTerms];
      x = conjugate(x, p.has(kConjA) != p.has(kConjB));
    }
    if constexpr (sizeof(Terms::Real) == 8) {
      terms.add_to(sums, imaginary);
    } else {  // tensor cores truncate as they accumulate
      Sums of_turn[2] = {};
      terms.add_to(of_turn[0], of_turn[1]);
#pragma unroll
      for (int i = 0; i < kRows * kCols / 32; ++i) {
        const int slab = i / (kCols / 2), at = i % (kCols / 2);
        sums[slab][at] += of_turn[0][slab][at], imaginary[slab][at] += of_turn[1][slab][at];
      }
    }
  }
}

}  // namespace trimat::sm80

extern "C" __global__ void __launch_bounds__(32 * Config::kWarps, Config::kBlocksPerSM)
    trimat_sm80_dots(const __grid_constant__ trimat::sm80::DotsArguments args) {
  using namespace trimat;
  using namespace trimat::sm80;
  __shared__ Sum of_warps[kWarps][kRows][kCols + 1];
  const Product& p = args.split_k.product;
  const int warp = warp_index(), sharers = 1 << args.log_sharers, sharer = warp & (sharers - 1);
  const uint32 tile = (args.split_k.block() * kWarps + warp) >> args.log_sharers;
  const uint32 across = ceil_div(p.n, kCols), down = ceil_div(p.m, kRows), strip = tile / across;
  const bool exists = strip / down < p.batch_count();
  const BatchIndex batch = BatchIndex::of(exists ? strip / down : 0, p.batch);
  const int top = strip % down * kRows, left = tile % across * kCols;
  const Range own = args.split_k.own_k();
  wait_for_previous_kernel();

  Sums sums = {}, imaginary = {};
  if (exists && p.computed().touches(top, left, kRows, kCols))
    accumulate(sums, imaginary, p, batch, top, left, {own.begin + sharer * kTurn, own.end}, sharers * kTurn);
  let_next_kernel_start();
#pragma unroll
  for (int slab = 0; slab < kRows / 16; ++slab) {
    for_each_in_slab<kCols / 2>(16 * slab, 0, [&](int i, int row, int col) {
      of_warps[warp][row][col] = from_parts<Sum>(sums[slab][i], imaginary[slab][i]);
    });
  }
  __syncthreads();

  const uint32 height = exists ? min(p.m - top, kRows) : 0, width = min(p.n - left, kCols);
#pragma unroll 1
  for (uint32 i = 32 * sharer + lane_index(); i < height * width; i += 32 * sharers) {
    const int row = i / width, col = i % width;
    Sum sum{};
    for (int other = 0; other < sharers; ++other) sum = sum + of_warps[warp - sharer + other][row][col];
    sum = conjugate(sum, p.has(kConjB));
    // As in recompute.cuh.
    if (kSame<RealPart<In>, float> && rarely(!is_finite(sum)))
      sum = convert<Sum>(Elements<In, In, Widest<Sum>>{p, batch}.plain_sum(top + row, left + col, own));
    Elements<In, Config::Out, Sum>{p, batch}.store(top + row, left + col, sum, args.split_k.own_offset());
  }
}
