// Applies a panel's interchanges to columns in place, as LAPACK's laswp does, but all at once.
#include "arch/dependent_launch.cuh"
#include "arch/predicated.cuh"
#include "solves/lu/interchanges.cuh"
#include "tile/batch.cuh"

namespace trimat {

struct Swaps {
  void* x;  // column-major, from the panel's first row on
  const int* pivots;
  Strides x_strides, pivots_strides;
  uint32 batch[3];
  int cols, steps;
  int before;             // the rows above x
  int panel, panel_cols;  // where the panel is among the columns
  int job_cols;           // each run of so many has had the interchanges up to its end
  int buckets, turns;     // a block takes kColumns columns in each turn
};

// A thread for each step fetches the row that the step raises, and the one that it sends below the panel's
// top.
extern "C" __global__ void __launch_bounds__(1024) trimat_solve_lu_swaps(const __grid_constant__ Swaps p) {
  using T = Config::T;
  constexpr int kColumns = Config::kColumns;
  extern __shared__ __align__(16) char memory[];
  const uint32 runs = ceil_div(p.cols, kColumns * p.turns);
  const BatchIndex matrix = BatchIndex::of(blockIdx.x / runs, p.batch);
  const int step = threadIdx.x, first_col = blockIdx.x % runs * kColumns * p.turns;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int target = step < p.steps ? p.pivots[p.pivots_strides.start(matrix) + step] - 1 - p.before : step;
  const auto interchanges = solves::lu::Interchanges::of(reinterpret_cast<int*>(memory), p.buckets, target);
  const bool stays_down = target >= p.steps && interchanges.last_to(target, p.steps) == step;

  int raised, lowered, known = -1;
  for (int col = first_col; col < min(first_col + kColumns * p.turns, p.cols); col += kColumns) {
    const int in_panel = col - p.panel;
    const int first = uint32(in_panel) < p.panel_cols ? (in_panel / p.job_cols + 1) * p.job_cols : 0;
    if (first != known) {
      raised = interchanges.source(target, first, step), lowered = interchanges.source(step, first, step);
      known = first;
    }
    const bool raises = step >= first && step < p.steps && raised != step,
               lowers = step >= first && stays_down;
    T* const x = static_cast<T*>(p.x) + p.x_strides.start(matrix) + col * p.x_strides.col;
    T up[kColumns] = {}, down[kColumns] = {};
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      load_if(raises && col + c < p.cols, x + c * p.x_strides.col + raised, up[c]);
      load_if(lowers && col + c < p.cols, x + c * p.x_strides.col + lowered, down[c]);
    }
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      store_if(raises && col + c < p.cols, x + c * p.x_strides.col + step, up[c]);
      store_if(lowers && col + c < p.cols, x + c * p.x_strides.col + target, down[c]);
    }
  }
}

}  // namespace trimat
