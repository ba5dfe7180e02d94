// Solves with LU factors of order up to kOrder, pivots and both triangles in one launch. That many lanes
// share kColumns right-hand sides, and each keeps a row of the factors.
#include "arch/dependent_launch.cuh"
#include "solves/divisor.cuh"
#include "solves/lu/pivots.cuh"
#include "solves/system.cuh"
#include "tile/shuffle.cuh"

namespace trimat {

struct FactoredSystems {
  const void* lu;  // with the strides of its transpose, if `transposed`
  const int* pivots;
  const void* b;  // null for the identity
  void* x;
  Strides lu_strides, pivots_strides, b_strides, x_strides;
  uint32 batch[3];
  int n, columns;
  int transposed;  // then the upper triangle has the unit diagonal, and the exchanges come last
  int conj_lu, conj_b;
};

extern "C" __global__ void __launch_bounds__(128)
    trimat_solve_lu_small_solve(const __grid_constant__ FactoredSystems p) {
  using T = Config::T;
  constexpr int kOrder = Config::kOrder, kColumns = Config::kColumns;
  wait_for_previous_kernel();
  const uint64 group = (uint64(blockIdx.x) * blockDim.x + threadIdx.x) / kOrder;
  const uint32 groups = ceil_div<uint32>(p.columns, kColumns);  // of a matrix
  const uint64 flat = kColumns == 1 ? group : group / groups;
  const int row = threadIdx.x % kOrder, first = (group - flat * groups) * kColumns;
  const bool has_row = row < p.n && flat < p.batch[0] * p.batch[1] * p.batch[2];
  const BatchIndex matrix = BatchIndex::of(has_row ? flat : 0, p.batch);
  const auto lu = View<const T>::of(p.lu, p.lu_strides, matrix);
  const auto b = View<const T>::of(p.b, p.b_strides, matrix);
  const auto x = View<T>::of(p.x, p.x_strides, matrix);

  const int partner = has_row ? View<const int>::of(p.pivots, p.pivots_strides, matrix)(0, row) - 1u : row;
  T factors[kOrder] = {}, diagonal = convert<T>(1.0f);
#pragma unroll
  for (int k = 0; k < kOrder; ++k) load_if(has_row & (k < p.n), &lu(row, k), factors[k]);
  load_if(has_row, &lu(row, row), diagonal);

  int place = row;
  bool is_valid = true;
#pragma unroll
  for (int k = kOrder - 1; k >= 0; --k) {
    const int other = __shfl_sync(kAllLanes, partner, k, kOrder);
    is_valid &= k >= p.n || uint32(other) < p.n;
    place = solves::across_exchange(place, k, other);
  }
  const int source = is_valid && !p.transposed ? place : row, target = is_valid && p.transposed ? place : row;
  T values[kColumns];
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    values[j] = convert<T>(RealPart<T>(source == first + j));
    load_if(has_row & bool(p.b) & (j < p.columns - first), &b(source, first + j), values[j]);
  }

  // With conjugated factors it solves for the conjugate of x.
#pragma unroll
  for (int j = 0; j < kColumns; ++j) values[j] = conjugate(values[j], p.conj_lu != p.conj_b);

  // A lane's entry is final once its turn comes, and it divides only then.
  const auto eliminate = [&](int k, bool divides, bool is_pending, const solves::Divisor<T>& divisor) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      if (divides && row == k) values[j] = divisor.divide(values[j]);
      const T known = from_lane(values[j], k, kOrder);
      if (is_pending) values[j] = fma(-factors[k], known, values[j]);
    }
  };
  const solves::Divisor<T> divisor(diagonal);
#pragma unroll
  for (int k = 0; k < kOrder; ++k)
    if (k < p.n) eliminate(k, p.transposed, row > k, divisor);
#pragma unroll
  for (int k = kOrder - 1; k >= 0; --k)
    if (k < p.n) eliminate(k, !p.transposed, row < k, divisor);

#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    const T value = is_valid ? conjugate(values[j], p.conj_lu) : solves::not_a_number<T>();
    store_if(has_row & (j < p.columns - first), &x(target, first + j), value);
  }
}

}  // namespace trimat
