// Turns pivots into a permutation. Each thread follows one row back through all the exchanges, so none waits
// for another, and a run of exchanges that miss its row costs only their comparisons.
#include "arch/dependent_launch.cuh"
#include "solves/lu/pivots.cuh"
#include "tile/batch.cuh"

namespace trimat {

struct Permutation {
  const int* pivots;
  int* order;  // contiguous: the row of a that is each row of L @ U. All are -1 if a pivot is out of range.
  Strides pivots_strides;
  uint32 batch[3];
  int rows, steps;
  int inverse;  // whether `order` is the other way round
};

extern "C" __global__ void __launch_bounds__(256)
    trimat_solve_lu_permutation(const __grid_constant__ Permutation p) {
  constexpr int kStaged = Config::kStaged, kRun = 16;
  extern __shared__ __align__(16) char staged[];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint32 blocks = ceil_div<uint32>(p.rows, blockDim.x), flat = blockIdx.x / blocks;
  const uint32 row = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  const int* const pivots = p.pivots + p.pivots_strides.start(BatchIndex::of(flat, p.batch));

  int place = row;
  bool is_invalid = false;
  for (int first = (p.steps - 1) / kStaged * kStaged; first >= 0; first -= kStaged) {
    const int count = ceil_div(min(p.steps - first, kStaged), kRun) * kRun;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const bool exists = i < p.steps - first;
      const uint32 partner = exists ? pivots[(first + i) * p.pivots_strides.col] - 1u : first + i;
      is_invalid |= exists && partner >= p.rows;
      ((uint32*)staged)[i] = partner;
    }
    __syncthreads();
    for (int run = count - kRun; run >= 0; run -= kRun) {
      union {
        uint4 vectors[kRun / 4];
        int partners[kRun];
      };
      bool is_moved = uint32(place) - uint32(first + run) < kRun;
#pragma unroll
      for (int i = 0; i < kRun / 4; ++i) vectors[i] = ((const uint4*)staged)[run / 4 + i];
#pragma unroll
      for (int i = 0; i < kRun; ++i) is_moved |= place == partners[i];
      if (!is_moved) continue;
#pragma unroll
      for (int i = kRun - 1; i >= 0; --i)
        place = solves::across_exchange(place, first + run + i, partners[i]);
    }
    is_invalid = __syncthreads_or(is_invalid);
  }
  if (row >= p.rows) return;
  int* const order = p.order + int64(flat) * p.rows;
  if (is_invalid) {
    order[row] = -1;
  } else {
    order[p.inverse ? place : row] = p.inverse ? row : place;
  }
}

}  // namespace trimat
