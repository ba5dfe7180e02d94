// Sets up the triangular system for the T of a block reflector I - V @ T @ V.mT.
//
// With D = diag(tau), it is (I + D @ triu(V.mT @ V, 1)) @ T = D, which holds for a tau of 0 too.
#include "arch/dependent_launch.cuh"
#include "solves/system.cuh"

namespace trimat {

struct QrTriangle {
  void* gram;  // its rows are scaled above the diagonal
  const void* tau;
  void* t;  // gets D
  Strides gram_strides, tau_strides, t_strides;
  uint32 batch[3];
  int count;
};

extern "C" __global__ void __launch_bounds__(256)
    trimat_solve_qr_triangle(const __grid_constant__ QrTriangle p) {
  using T = Config::T;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint64 index = uint64(blockIdx.x) * blockDim.x + threadIdx.x, line = index / p.count;
  const uint64 flat = line / p.count;
  if (flat >= p.batch[0] * p.batch[1] * p.batch[2]) return;
  const int col = line - flat * p.count, row = index - line * p.count;
  const BatchIndex matrix = BatchIndex::of(flat, p.batch);
  const T tau = View<const T>::of(p.tau, p.tau_strides, matrix)(row, 0);
  if (row < col) View<T>::of(p.gram, p.gram_strides, matrix)(row, col) *= tau;
  View<T>::of(p.t, p.t_strides, matrix)(row, col) = row == col ? tau : 0;
}

}  // namespace trimat
