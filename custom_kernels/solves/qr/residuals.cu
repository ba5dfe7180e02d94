// A step towards the squared norm of each column of b - a @ x: a warp adds up a part of a column.
#include "arch/dependent_launch.cuh"
#include "solves/system.cuh"
#include "tile/shuffle.cuh"

namespace trimat {

struct Residuals {
  const void* a;
  const void* x;
  const void* b;
  void* sums;  // a row for each part
  Strides a_strides, x_strides, b_strides, sums_strides;
  uint32 batch[3];
  int rows, terms, systems;  // With no terms, b is the residual itself.
  int part_rows, parts;
  int squares;  // or else b holds the sums of an earlier step
};

extern "C" __global__ void trimat_solve_qr_residuals(const __grid_constant__ Residuals p) {
  using T = Config::T;
  wait_for_previous_kernel();
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  const int64 per_matrix = int64(p.parts) * p.systems;
  const int64 jobs = int64(p.batch[0]) * p.batch[1] * p.batch[2] * per_matrix;
  for (int64 job = int64(blockIdx.x) * warps + threadIdx.x / 32; job < jobs;
       job += int64(gridDim.x) * warps) {
    const BatchIndex matrix = BatchIndex::of(job / per_matrix, p.batch);
    const int part = job % per_matrix / p.systems, system = job % p.systems, top = part * p.part_rows;
    const auto a = View<const T>::of(p.a, p.a_strides, matrix),
               x = View<const T>::of(p.x, p.x_strides, matrix);
    const auto b = View<const T>::of(p.b, p.b_strides, matrix);
    const int bottom = top + min(p.part_rows, p.rows - top);
    T sum = 0;
    for (int row = top + lane; row < bottom; row += 32) {
      T rest = b(row, system);
      for (int k = 0; k < p.terms; ++k) rest -= a(row, k) * x(k, system);
      sum += p.squares ? rest * rest : rest;
    }
    for (int distance = 16; distance; distance /= 2) sum += from_partner_lane(sum, distance);
    if (lane == 0) View<T>::of(p.sums, p.sums_strides, matrix)(part, system) = sum;
  }
}

}  // namespace trimat
