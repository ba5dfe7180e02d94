// LU of matrices of up to 32 rows and columns. A lane keeps a row in registers, and only its place changes.
#include "arch/dependent_launch.cuh"
#include "arch/shared_memory.cuh"
#include "solves/lu/elimination.cuh"
#include "tile/shuffle.cuh"

namespace trimat::solves::lu {

using T = Config::T;
constexpr int kSide = Config::kSide;  // the lanes of a matrix

TRIMAT_INLINE Candidate<T> best_in_matrix(Candidate<T> own) {
#pragma unroll
  for (int distance = 1; kSide < 32 && distance < kSide; distance *= 2) {
    own = own.or_better(
        {__shfl_xor_sync(kAllLanes, own.magnitude, distance), __shfl_xor_sync(kAllLanes, own.row, distance)});
  }
  return kSide < 32 ? own : own.best_in_warp();
}

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    trimat_solve_lu_small(const __grid_constant__ Elimination p) {
  const uint32 flat = blockIdx.x * (Config::kThreads / kSide) + threadIdx.x / kSide;
  const int lane = threadIdx.x % kSide, steps = min(p.rows, p.cols);
  const bool has_row = flat < p.matrices() && lane < p.rows;
  const BatchIndex matrix = BatchIndex::of(min(flat, p.matrices() - 1), p.batch);
  const auto given = View<const T>::of(p.a, p.a_strides, matrix);
  wait_for_previous_kernel();
  let_next_kernel_start();
  T a[kSide] = {};
#pragma unroll
  for (int col = 0; col < kSide; ++col) load_if(has_row && col < p.cols, &given(lane, col), a[col]);
#pragma unroll
  for (int col = 0; col < kSide; ++col) a[col] = conjugate(a[col], p.conj);

  int place = lane, pivot = 0, failure = 0;
#pragma unroll
  for (int k = 0; k < kSide; ++k) {
    if (k >= steps) break;
    const bool takes_part = place >= k && lane < p.rows;
    const Candidate<T> best = best_in_matrix({takes_part ? magnitude_of(a[k]) : -1, place * kSide + lane});
    const int row = uint32(best.row) / kSide, owner = uint32(best.row) % kSide;
    place = lane == owner ? k : place == k ? row : place;
    if (lane == k) pivot = row + 1;
    T l[1] = {a[k]};
    divide_by_pivot(l, from_lane(a[k], owner, kSide));
    if (best.magnitude == 0 && !failure) failure = k + 1;
    if (place > k) a[k] = l[0];
#pragma unroll
    for (int col = k + 1; col < kSide; ++col) {
      const T u = from_lane(a[col], owner, kSide);
      if (place > k) a[col] = fma(-l[0], u, a[col]);
    }
  }

  const auto lu = View<T>::of(p.lu, p.lu_strides, matrix);
#pragma unroll
  for (int col = 0; col < kSide; ++col) store_if(has_row && col < p.cols, &lu(place, col), a[col]);
  if (has_row && lane < steps) p.pivots[p.pivots_strides.start(matrix) + lane] = pivot;
  if (has_row && lane == 0) p.report(matrix, 0, failure);
}

}  // namespace trimat::solves::lu
