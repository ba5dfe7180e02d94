// Cholesky factors of order up to kOrder: that many lanes share a matrix, and each keeps a row.
#include "arch/dependent_launch.cuh"
#include "arch/roots.cuh"
#include "solves/system.cuh"
#include "tile/shuffle.cuh"

extern "C" __global__ void __launch_bounds__(128, 4)
    trimat_solve_small_factor(const __grid_constant__ trimat::Factorization p) {
  using namespace trimat;
  using T = Config::T;
  using Real = RealPart<T>;
  constexpr int kOrder = Config::kOrder;
  wait_for_previous_kernel();
  const uint64 flat = (uint64(blockIdx.x) * blockDim.x + threadIdx.x) / kOrder;
  const int row = threadIdx.x % kOrder;
  const bool has_row = row < p.n && flat < p.batch[0] * p.batch[1] * p.batch[2];
  const BatchIndex matrix = BatchIndex::of(has_row ? flat : 0, p.batch);
  const auto a = View<const T>::of(p.a, p.a_strides, matrix);
  const auto l = View<T>::of(p.l, p.l_strides, matrix);

  T x[kOrder];
#pragma unroll
  for (int col = 0; col < kOrder; ++col)
    x[col] = has_row && col <= row ? conjugate(a(row, col), p.conjugates_a) : T(col == row);
  int failure = 0;
  Real own_square = 1;
#pragma unroll
  for (int k = 0; k < kOrder; ++k) {
    if (k >= p.n) break;
    const Real square = from_lane(real_part(x[k]), k, kOrder);
    if (!failure && !(square > 0)) failure = k + 1;
    x[k] *= reciprocal_root(square);
    if (k == row) own_square = square;
    if (has_row && k != row) l(row, k) = k < row ? x[k] : T(0);
#pragma unroll
    for (int col = k + 1; col < kOrder; ++col)
      x[col] = fma(-x[k], conjugate(from_lane(x[k], col, kOrder)), x[col]);
  }
  if (has_row) l(row, row) = sqrt(own_square);
  if (has_row && row == 0) p.report(matrix, 0, failure);
}
