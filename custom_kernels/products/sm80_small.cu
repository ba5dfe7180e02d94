// Small or thin matrices, of any stride and alignment. A warp takes a tile of results, and reads its
// fragments straight from global memory: a pipeline through shared memory would take longer to start than
// this to end.
#include "arch/dependent_launch.cuh"
#include "products/epilogue.cuh"
#include "products/recompute.cuh"
#include "tile/lane_terms.cuh"
#include "tile/row_writer.cuh"

namespace trimat::sm80 {

using In = Config::In;
using Sum = Accumulator<In>;
using Out = Config::Out;
constexpr int kRows = Config::kRows, kCols = Config::kCols, kWarps = Config::kThreads / 32;
constexpr int kSpan = 16;            // of k, in each turn of the loop
constexpr int kPerLane = kSpan / 4;  // neighbours
using Terms = LaneTerms<In, Config::k3xTF32, kRows, kCols, kPerLane>;
using Real = Terms::Real;
using Sums = Terms::Sums;
static_assert(!kComplex<In> || kRows == 16);

// A row of a, or a column of b.
struct Line {
  const In* data;
  int64 stride;
  int begin, count;  // the part of k that is read
  int one;           // where a unit diagonal lies, or -1
  bool conj;

  TRIMAT_INLINE void read(In (&x)[kPerLane], int k) const {
    const In* at = data + k * stride;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i, at += stride) {
      x[i] = k + i == one ? convert<In>(1.0f) : In{};
      const bool wanted = uint32(k + i - begin) < uint32(count);
      if constexpr (kComplex<In>)
        x[i] = conjugate(wanted ? *at : x[i], conj);
      else
        load_if(wanted, at, x[i]);
    }
  }
};

TRIMAT_INLINE Line row_of_a(const Product& p, BatchIndex batch, int row) {
  const bool triangular = p.triangular_a();
  const Band read = p.a_band().narrowed(p.unit);
  const int begin = triangular ? max(read.begin(row), 0) : 0,
            end = triangular ? min(read.end(row), p.k) : p.k;
  return {static_cast<const In*>(p.a) + p.a_strides.start(batch) + row * p.a_strides.row,
          p.a_strides.col,
          begin,
          row < p.m ? max(end - begin, 0) : 0,
          p.unit ? row : -1,
          p.has(kConjA)};
}

TRIMAT_INLINE Line column_of_b(const Product& p, BatchIndex batch, int col) {
  const int begin = Config::kTriangularB ? max(p.b_band.begin(col), 0) : 0,
            end = Config::kTriangularB ? min(p.b_band.end(col), p.k) : p.k;
  return {static_cast<const In*>(p.b) + p.b_strides.start(batch) + col * p.b_strides.col,
          p.b_strides.row,
          begin,
          col < p.n ? end - begin : 0,
          -1,
          p.has(kConjB)};
}

TRIMAT_INLINE void accumulate(Sums& sums, Sums& imaginary, const Product& p, BatchIndex batch, int top,
                              int left) {
  const int lane = threadIdx.x % 32;
  Line rows[kRows / 8], cols[kCols / 8];
#pragma unroll
  for (int i = 0; i < kRows / 8; ++i) rows[i] = row_of_a(p, batch, top + lane / 4 + 8 * i);
#pragma unroll
  for (int j = 0; j < kCols / 8; ++j) cols[j] = column_of_b(p, batch, left + lane / 4 + 8 * j);
  Range spans = blocks_of_rows<kSpan>(p, top, kRows);
  if constexpr (Config::kTriangularB) spans = spans.within(blocks_of_cols<kSpan>(p, left, kCols));
#pragma unroll 1
  for (int span = spans.begin; span < spans.end; ++span) {
    Terms terms;
    const int k = span * kSpan + lane % 4 * kPerLane;
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) rows[i].read(terms.a[i], k);
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) cols[j].read(terms.b[j], k);
    terms.add_to(sums, imaginary);
  }
}

// Straight from registers, the stores would fill half a sector each.
template <class Slab>
TRIMAT_INLINE void store_rows(const Slab& x, const EngineArguments& args, BatchIndex batch, int top,
                              int left) {
  constexpr int kRowBytes = 2 * sizeof(Slab) / sizeof(Sum) * sizeof(Out);
  __shared__ __align__(128) char memory[kWarps][16 * kRowBytes];
  const Product& p = args.product;
  const StagedRows<Out, kRowBytes, AmpereSwizzle> staged{shared_address(memory[warp_index()])};
  staged.stage_pairs(x, threadIdx.x % 32);
  __syncwarp();
  Out* d = static_cast<Out*>(p.d) + p.d_strides.start(batch);
  RowWriter<Out>{d, p.d_strides.row, p.stored(), args.output.vectors != 0}.store(staged, top, left);
}

template <class T, bool kStoresRows>
TRIMAT_INLINE void store(Sums& sums, Sums& imaginary, const EngineArguments& args, BatchIndex batch, int top,
                         int left) {
  const Product& p = args.product;
  if constexpr (kComplex<T>) {
    const Elements<T, Out, Widest<T>, Config::kTriangularB> matrix{p, batch};
    uint32 suspects = 0;  // as in recompute.cuh
    for_each_in_slab<kCols / 2>(top, left, [&](int i, int row, int col) {
      const T sum{sums[0][i], imaginary[0][i]};
      if (row >= p.m || col >= p.n) return;
      is_finite(sum) ? matrix.store(row, col, sum) : void(suspects |= 1 << i);
    });
    for (; suspects; suspects &= suspects - 1) {
      const int i = __ffs(suspects) - 1, row = top + lane_index() / 4 + fragment_row(i),
                col = left + lane_index() % 4 * 2 + fragment_column(i);
      matrix.store(row, col, convert<T>(matrix.plain_sum(row, col, {0, p.k})));
    }
  } else {
    if (has_suspects<kSame<Real, float>, Config::kTriangularB>(sums, p)) {
      Parked<Accumulator<Real>, kRows * kCols / 32> parked;
      const Range once = blocks_of_rows<kSpan>(p, top, kRows);
      const Range spans = Config::kSums ? Range{0, (once.end - once.begin) * p.summed} : once;
      recompute_suspects<Real, Config::kTriangularB, kSpan, Config::kSums, kRows>(sums, p, batch, top, left,
                                                                                  spans, parked);
    }
#pragma unroll 1
    for (int row = top; row < top + kRows && (kRows == 16 || row < p.m); row += 16) {
      T x[kCols / 2];
      take_scaled(x, reinterpret_cast<const T(&)[kRows * kCols / 32]>(sums), (row - top) / 16, T(p.alpha));
      finish_slab<In, Out>(x, p, batch, row, left);
      if constexpr (kStoresRows)
        store_rows(x, args, batch, row, left);
      else
        store_slab<Out>(x, args, batch, row, left);
    }
  }
}

}  // namespace trimat::sm80

// With no bound, ptxas picks too few registers on Ampere for a triangular b or a square 3xTF32 tile, and
// spills.
[[maybe_unused]] constexpr bool kNeedsRoom = Config::kTriangularB || (Config::k3xTF32 && Config::kRows == 32);

extern "C" __global__ void __launch_bounds__(Config::kThreads, trimat::kComplex<Config::In>
                                                                   ? 3
                                                                   : kNeedsRoom && __CUDA_ARCH__ < 900)
    trimat_sm80_small(const __grid_constant__ trimat::EngineArguments args) {
  using namespace trimat;
  using namespace trimat::sm80;
  const Product& p = args.product;
  const uint32 tile = blockIdx.x * kWarps + warp_index();
  if (tile >= args.schedule.jobs) return;
  // Neighbouring warps take the short way across a flat result, and so share what they read of b.
  const uint32 rows = args.schedule.rows, cols = args.schedule.cols;
  const bool goes_down = rows < cols && rows <= 2 * kWarps;
  const uint32 length = goes_down ? rows : cols, lines = goes_down ? cols : rows;
  const uint32 line = tile / length, place = tile - line * length, matrix = line / lines,
               other = line - matrix * lines;
  const BatchIndex batch = BatchIndex::of(matrix, p.batch);
  const int top = (goes_down ? place : other) * kRows, left = (goes_down ? other : place) * kCols;
  wait_for_previous_kernel();
  if (!p.stored().touches(top, left, kRows, kCols)) return;

  Sums sums = {}, imaginary = {};
  if (p.computed().touches(top, left, kRows, kCols)) {
#pragma unroll 1
    for (uint32 i = 0; i < (Config::kSums ? p.summed : 1); ++i)
      accumulate(sums, imaginary, p, {batch.outer, batch.middle, batch.inner + i}, top, left);
  }
  let_next_kernel_start();
  store<Sum, Config::kStoresRows>(sums, imaginary, args, batch, top, left);
}
