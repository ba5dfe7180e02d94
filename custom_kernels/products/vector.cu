// Products with a few columns, bound by reading `a` once. Threads share a row's k, and their sums are
// added as a LongTotal in a fixed order. It takes any stride, and needs no tensor core.
#include "arch/compensated.cuh"
#include "arch/complex.cuh"
#include "arch/dependent_launch.cuh"
#include "products/split_k.cuh"

namespace trimat {

struct VectorArguments {
  SplitProduct split_k;
  int log_lanes;  // 2**log_lanes threads share a row
  int k_fastest;  // neighbouring threads take neighbouring k; otherwise neighbouring rows
};

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSM)
    trimat_vector(const __grid_constant__ trimat::VectorArguments args) {
  using namespace trimat;
  using In = Config::In;
  using Sum = Accumulator<In>;
  using Total = LongTotal<Sum, Config::kCompensated>;
  constexpr int kThreads = Config::kThreads, kColumns = Config::kColumns;
  // Elements of one load. If more than one, both operands are contiguous along k.
  constexpr int kWidth = Config::kWidth;
  constexpr int kInFlight = kWidth > 1 || sizeof(In) == 16 || (kColumns > 1 && sizeof(In) == 8) ? 4 : 8;
  struct alignas(kWidth * sizeof(In)) Load {
    In x[kWidth];
  };
  __shared__ Total totals[kColumns][kThreads];
  const Product& p = args.split_k.product;

  const int lanes = 1 << args.log_lanes, rows = kThreads >> args.log_lanes;
  const int lane = args.k_fastest ? threadIdx.x % lanes : threadIdx.x / rows;
  const uint32 across = ceil_div(p.n, kColumns), down = ceil_div(p.m, rows);
  // Backwards, so that the long rows of a lower triangle start first.
  const uint32 block = p.upper() ? args.split_k.block() : args.split_k.blocks() - 1 - args.split_k.block();
  const Elements<In, Config::Out, Sum> matrix{p, BatchIndex::of(block / across / down, p.batch)};
  const int top = block / across % down * rows, col = block % across * kColumns;
  const int row = top + (args.k_fastest ? threadIdx.x / lanes : threadIdx.x % rows);

  // The range of k that this row reads. A unit diagonal is not part of it.
  const Range own = args.split_k.own_k();
  const int begin = max(max(int(p.k_begin(row)), own.begin), p.unit && p.a_band().low == 0 ? row + 1 : 0);
  const int end =
      row < p.m ? min(min(int(p.k_end(row)), own.end), p.unit && p.a_band().high == 0 ? row : p.k) : 0;
  const In* a = static_cast<const In*>(p.a) + p.a_strides.start(matrix.batch) + row * p.a_strides.row;
  const In* b = static_cast<const In*>(p.b) + p.b_strides.start(matrix.batch) + col * p.b_strides.col;
  const int step = lanes * kWidth;
  const int64 a_step = step * p.a_strides.col, b_step = step * p.b_strides.row;
  wait_for_previous_kernel();
  let_next_kernel_start();

  Total total[kColumns] = {};
  const auto add_from = [&](int first, auto reads) {
    const auto load = [&](const In* from, int k) {
      Load loaded{};
      if (reads(k, kWidth)) loaded = *reinterpret_cast<const Load*>(from);
      return loaded;
    };
    Load held[kInFlight];
    const In* from = a + first * p.a_strides.col;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, from += a_step) held[i] = load(from, first + i * step);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      if (j > 0 && col + j >= p.n) break;
      Sum sums[2] = {};
      from = b + p.b_strides.at(first, j);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, from += b_step) {
        const Load factor = load(from, first + i * step);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          if (kWidth == 1 || reads(first + i * step + e, 1))
            sums[i % 2] = fma(convert<Sum>(conjugate(held[i].x[e], p.has(kConjA))),
                              convert<Sum>(conjugate(factor.x[e], p.has(kConjB))), sums[i % 2]);
        }
      }
      total[j] = total[j] + (convert<Total>(sums[0]) + convert<Total>(sums[1]));
    }
  };
  for (int k = max(int(p.k_begin(top)), own.begin) / step * step + lane * kWidth; k < end;
       k += kInFlight * step) {
    if (k >= begin && k + (kInFlight - 1) * step + kWidth <= end) {
      add_from(k, [](int, int) { return true; });
    } else {
      add_from(k, [&](int at, int count) { return begin < at + count && at < end; });
    }
  }

  const int lane_step = args.k_fastest ? 1 : rows;
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (half <= lane && lane < 2 * half) {
      for (int j = 0; j < kColumns; ++j) totals[j][threadIdx.x] = total[j];
    }
    __syncthreads();
    if (lane < half) {
      for (int j = 0; j < kColumns; ++j) total[j] = total[j] + totals[j][threadIdx.x + half * lane_step];
    }
  }
  if (lane > 0 || row >= p.m) return;
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    if (col + j >= p.n) break;
    if (p.unit && own.has(row)) total[j] = total[j] + convert<Total>(matrix.b(row, col + j));
    matrix.store(row, col + j, settled(total[j]), args.split_k.own_offset());
  }
}
