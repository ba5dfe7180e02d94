// Substitution with triangles of order up to kOrder: a thread keeps one system in its registers.
#include "arch/dependent_launch.cuh"
#include "solves/divisor.cuh"
#include "solves/system.cuh"

extern "C" __global__ void __launch_bounds__(128)
    trimat_solve_small_substitute(const __grid_constant__ trimat::Substitution p) {
  using namespace trimat;
  using T = Config::T;
  constexpr int kOrder = Config::kOrder;
  wait_for_previous_kernel();
  const uint64 index = uint64(blockIdx.x) * blockDim.x + threadIdx.x, matrix = index / p.columns;
  if (matrix >= p.batch[0] * p.batch[1] * p.batch[2]) return;
  const System<T> system(p, matrix, p.upper);
  const int column = index - matrix * p.columns;

  T x[kOrder];
#pragma unroll
  for (int i = 0; i < kOrder; ++i) x[i] = system.right_hand_side(column, i, i < p.n);
#pragma unroll
  for (int i = 0; i < kOrder; ++i) {
    if (i >= p.n) break;
#pragma unroll
    for (int k = 0; k < i; ++k) x[i] = fma(-system.a(i, k), x[k], x[i]);
    if (!p.unit) x[i] = solves::quotient(x[i], system.a(i, i));
  }
#pragma unroll
  for (int i = 0; i < kOrder; ++i)
    store_if(i < p.n, &system.x(column, i), system.stored(system.kept(column, i, x[i])));
}
