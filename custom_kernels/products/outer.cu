// Large results of a few terms, also of small triangles, which are bound by their stores. A block holds its
// parts of both operands in shared memory, and its lanes run along the lines of the result, across the ends
// of lines and of matrices.
#include "arch/complex.cuh"
#include "arch/dependent_launch.cuh"
#include "arch/predicated.cuh"
#include "products/product.cuh"

namespace trimat {

// A block takes `rows` by `cols` of so many `matrices`. Both are whole multiples of a thread's.
struct OuterArguments {
  Product product;
  uint32 matrices, rows, cols;
};

using In = Config::In;
using Out = Config::Out;
using Sum = Accumulator<In>;
using Matrix = Elements<In, Out, Sum>;
// A thread takes a run of rows of a few columns, which lie evenly apart.
constexpr int kThreads = Config::kThreads, kRun = Config::kRun, kColumns = Config::kColumns;

struct alignas(16) Run {
  Sum x[kRun];
};

// Of numbers below 2 ** 20, without the cost of a division.
struct Divisor {
  uint32 value;
  float reciprocal = 1.0f / value;

  TRIMAT_INLINE uint32 quotient(uint32 x) const { return uint32((x + 0.5f) * reciprocal); }
};

// Copies `count` rows of a, or columns of b, of each matrix, k by k. Those beyond the matrix repeat its last.
// Where k is contiguous, a few neighbouring lanes share a line, so that a load touches fewer cache lines.
TRIMAT_INLINE void stage(Sum* to, const Product& p, bool of_a, uint32 first_matrix, uint32 matrices,
                         int first, uint32 count) {
  const Strides& strides = of_a ? p.a_strides : p.b_strides;
  const int64 line_stride = of_a ? strides.row : strides.col, k_stride = of_a ? strides.col : strides.row;
  const int log_lanes = k_stride > line_stride ? 0 : p.k > 2 * kRun ? 2 : p.k > kRun, lanes = 1 << log_lanes;
  const bool has_ones = p.unit && of_a == p.triangular_a();
  const Divisor lines{count};
  for (uint32 i = threadIdx.x >> log_lanes; i < matrices * count; i += kThreads >> log_lanes) {
    const uint32 matrix = lines.quotient(i), line = i - matrix * count;
    const In* from = static_cast<const In*>(of_a ? p.a : p.b) +
                     strides.start(BatchIndex::of(first_matrix + matrix, p.batch)) +
                     min(first + int(line), (of_a ? p.m : p.n) - 1) * line_stride;
    Sum* own = to + matrix * p.k * count + line;
#pragma unroll 1
    for (int k = threadIdx.x & (lanes - 1); k < p.k; k += kRun * lanes) {
      In held[kRun] = {};
#pragma unroll
      for (int j = 0; j < kRun; ++j) load_if(k + j * lanes < p.k, from + (k + j * lanes) * k_stride, held[j]);
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (k + j * lanes < p.k)
          own[(k + j * lanes) * count] = convert<Sum>(conjugate(held[j], p.has(of_a ? kConjA : kConjB)));
      }
    }
    const int diagonal = first + line;
    if (has_ones && diagonal < p.k && ((diagonal ^ threadIdx.x) & (lanes - 1)) == 0)
      own[diagonal * count] = convert<Sum>(1.0f);
  }
}

// A term that does not count is left out, since either factor may be NaN.
TRIMAT_INLINE void multiply(CommutingSum<Sum> (&sums)[kColumns][kRun], const Product& p, const Run* rows,
                            uint32 runs, const Sum* column, uint32 cols, uint32 apart, int top, int col) {
  const auto add = [&](int begin, int end, auto counts) {
    const Run* of_a = rows + begin * runs;
    const Sum* of_b = column + begin * cols;
#pragma unroll(kColumns > 1 ? 1 : 2)
    for (int k = begin; k < end; ++k, of_a += runs, of_b += cols) {
      const Run x = *of_a;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const Sum y = of_b[j * apart];
        if (Config::kTriangularB && !p.b_band.contains(col + j * int(apart), k)) continue;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (counts(top + i, k)) sums[j][i].add(x.x[i], y);
        }
      }
    }
  };
  Range whole{0, p.k};  // the terms of all rows
  if constexpr (Config::kTriangularA) {
    const Band band = p.a_band();
    const int last = min(top + kRun, p.m) - 1;
    const Range any = Range{band.begin(top), band.end(last)}.within(whole);
    whole = Range{band.begin(last), band.end(top)}.within(any);
    // One side of the band lies beyond the matrix.
    const Range cut = p.upper() ? Range{any.begin, whole.begin} : Range{whole.end, any.end};
    add(cut.begin, cut.end, [&](int row, int k) { return band.contains(row, k); });
  }
  add(whole.begin, whole.end, [](int, int) { return true; });
}

TRIMAT_INLINE void store(const Run& sums, const Product& p, BatchIndex batch, int top, int col) {
  if (p.c || p.structure == kMirrored) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (top + i < p.m) Matrix{p, batch}.store(top + i, col, sums.x[i]);
    }
    return;
  }
  // Nothing is mirrored here: both halves of a @ a.mT or a @ a.mH are the same products in the same order.
  const Sum alpha = Matrix::scalar<Sum>(p.alpha, p.alpha_imag);
  const auto result = [&](int i) {
    const bool is_real = p.has(kHermitian) && top + i == col;
    const Sum value = alpha * drop_imaginary(sums.x[i], is_real);
    return convert<Out>(drop_imaginary(conjugate(value, p.has(kConjD)), is_real));
  };
  Out* d = static_cast<Out*>(p.d) + p.d_strides.start(batch) + p.d_strides.at(top, col);
  if (p.structure != kResult) {
#pragma unroll
    for (int i = 0; i < kRun; ++i, d += p.d_strides.row) store_if(top + i < p.m, d, result(i));
    return;
  }
  const Out fill = convert<Out>(p.fill);
#pragma unroll
  for (int i = 0; i < kRun; ++i, d += p.d_strides.row) {
    const bool inside = p.result_band().contains(top + i, col);
    store_if(top + i < p.m && (inside || p.fills), d, inside ? result(i) : fill);
  }
}

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSM)
    trimat_outer(const __grid_constant__ trimat::OuterArguments args) {
  using namespace trimat;
  extern __shared__ __align__(128) char memory[];
  const Product& p = args.product;
  const uint32 across = ceil_div<uint32>(p.n, args.cols), down = ceil_div<uint32>(p.m, args.rows);
  const uint32 first_matrix = blockIdx.x / across / down * args.matrices;
  const uint32 matrices = min(args.matrices, p.batch_count() - first_matrix);
  const int top = blockIdx.x / across % down * args.rows, left = blockIdx.x % across * args.cols;
  const uint32 width = min(args.cols, uint32(p.n - left));
  const Divisor apart{ceil_div<uint32>(width, kColumns)};
  const uint32 cols = apart.value * kColumns;
  const Divisor runs{ceil_div<uint32>(min(args.rows, uint32(p.m - top)), kRun)};
  Sum *a = reinterpret_cast<Sum*>(memory), *b = a + args.matrices * p.k * args.rows;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (p.structure == kResult && !p.fills && !p.computed().touches(top, left, args.rows, args.cols)) return;
  stage(a, p, true, first_matrix, matrices, top, runs.value * kRun);
  stage(b, p, false, first_matrix, matrices, left, cols);
  __syncthreads();

#pragma unroll 1
  for (uint32 i = threadIdx.x; i < matrices * runs.value * apart.value; i += kThreads) {
    const uint32 line = apart.quotient(i), col = i - line * apart.value;
    const uint32 matrix = runs.quotient(line), run = line - matrix * runs.value;
    const Run* rows = reinterpret_cast<const Run*>(a) + matrix * p.k * runs.value + run;
    CommutingSum<Sum> sums[kColumns][kRun];
    multiply(sums, p, rows, runs.value, b + matrix * p.k * cols + col, cols, apart.value, top + run * kRun,
             left + col);
    const BatchIndex batch = BatchIndex::of(first_matrix + matrix, p.batch);
#pragma unroll 1
    for (uint32 own = col; own < width; own += apart.value) {
      Run totals;
#pragma unroll
      for (int row = 0; row < kRun; ++row) {
        totals.x[row] = sums[0][row].total();
#pragma unroll
        for (int j = 1; j < kColumns; ++j) sums[j - 1][row] = sums[j][row];
      }
      store(totals, p, batch, top + run * kRun, left + own);
      if (kColumns == 1) break;
    }
  }
}
