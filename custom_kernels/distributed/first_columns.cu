// A triangle of d = c - a @ b, for at most kDepth terms, on CUDA cores. Each term is subtracted from c by an
// FMA of its own, so only what remains is rounded. It is bound by memory.
#include "arch/complex.cuh"
#include "products/product.cuh"

namespace trimat {

using T = Config::T;
constexpr int kDepth = Config::kDepth, kRows = Config::kRows, kCols = Config::kCols, kThreads = 256;
constexpr int kOwnRows = kRows / (kThreads / 32), kOwnCols = kCols / 32;

struct alignas(16) Factors {
  T a[kDepth][kRows + 16 / sizeof(T)], b[kDepth][kCols + 16 / sizeof(T)];
};

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(trimat::kThreads, 2)
    trimat_first_columns(const __grid_constant__ trimat::Product p) {
  using namespace trimat;
  extern __shared__ __align__(16) char memory[];
  Factors& factors = *reinterpret_cast<Factors*>(memory);
  const uint32 across = ceil_div<uint32>(p.n, kCols), down = ceil_div<uint32>(p.m, kRows);
  const int top = blockIdx.x / across % down * kRows, left = blockIdx.x % across * kCols;
  if (p.triangular_result() && (left - top + kCols <= p.low || left - top - kRows >= p.high)) return;
  const Elements<T, T, T> matrix{p, BatchIndex::of(blockIdx.x / across / down, p.batch)};

  const int own_row = threadIdx.x / 32 * kOwnRows, lane = threadIdx.x % 32;
  const auto is_inside = [&](int i, int j) {
    const int row = top + own_row + i, col = left + lane + 32 * j;
    return row < p.m && col < p.n && p.computes(row, col);
  };
  const auto place = [&](const Strides& strides, int i, int j) {
    return strides.start(matrix.batch) + strides.at(top + own_row, left + lane) + strides.at(i, 32 * j);
  };
  T rest[kOwnRows][kOwnCols] = {};
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
    for (int j = 0; j < kOwnCols; ++j)
      if (is_inside(i, j)) rest[i][j] = static_cast<const T*>(p.c)[place(p.c_strides, i, j)];
  }

  // The terms of a line are neighbours in a panel.
  const int term = threadIdx.x % kDepth;
#pragma unroll 4
  for (int line = threadIdx.x / kDepth; line < kRows; line += kThreads / kDepth)
    factors.a[term][line] = term < p.k && top + line < p.m ? T{} - matrix.a(top + line, term) : T{};
#pragma unroll 4
  for (int line = threadIdx.x / kDepth; line < kCols; line += kThreads / kDepth)
    factors.b[term][line] = term < p.k && left + line < p.n ? matrix.b(term, left + line) : T{};
  __syncthreads();

#pragma unroll 2
  for (int k = 0; k < kDepth; ++k) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int j = 0; j < kOwnCols; ++j)
        rest[i][j] = fma(factors.a[k][own_row + i], factors.b[k][lane + 32 * j], rest[i][j]);
    }
  }
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
    for (int j = 0; j < kOwnCols; ++j)
      if (is_inside(i, j)) static_cast<T*>(p.d)[place(p.d_strides, i, j)] = rest[i][j];
  }
}
