// Applies a panel's interchanges to columns in place, as LAPACK's laswp does, but all at once.
#include "arch/dependent_launch.cuh"
#include "arch/element_copy.cuh"
#include "solves/lu/interchanges.cuh"
#include "tile/batch.cuh"

namespace trimat {

struct Swaps {
  void* x;  // column-major, from the panel's first row on
  const int* pivots;
  Strides x_strides, pivots_strides;
  uint32 batch[3];
  int rows, cols, steps;
  int before;             // the rows above x
  int panel, panel_cols;  // where the panel is among the columns
  int job_cols;           // each run of so many has had the interchanges up to its end
  int buckets, turns;     // a block takes kColumns columns in each turn
};

namespace solves::lu {

using T = Config::T;
constexpr int kColumns = Config::kColumns;

// The last of them stands in for those beyond the matrix.
struct SomeColumns {
  T* data;
  int64 stride;
  int count;

  TRIMAT_INLINE T& operator()(int row, int col) const { return data[min(col, count - 1) * stride + row]; }
};

// A step's thread moves the row that it raises, and the one that it sends below the panel's top.
struct Moves {
  int step, target, raised, lowered;
  bool raises, lowers;

  TRIMAT_INLINE void apply(SomeColumns x) const {
    T up[kColumns], down[kColumns];
#pragma unroll
    for (int c = 0; c < kColumns; ++c)
      up[c] = raises ? x(raised, c) : T{}, down[c] = lowers ? x(lowered, c) : T{};
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      if (raises) x(step, c) = up[c];
      if (lowers) x(target, c) = down[c];
    }
  }

  // Where most sectors would be touched anyway, it is faster to stream the columns through shared memory.
  TRIMAT_INLINE void apply_staged(SomeColumns x, T* memory, int first, int rows) const {
    const SomeColumns staged{memory, rows, kColumns};
    for (int row = first + step; row < rows; row += blockDim.x) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) sm80::copy_element_async(true, &staged(row, c), &x(row, c));
    }
    sm80::commit_copies(), sm80::wait_for_copies<0>();
    __syncthreads();
    apply(staged);
    __syncthreads();
#pragma unroll 4
    for (int row = first + step; row < rows; row += blockDim.x) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) x(row, c) = staged(row, c);
    }
    __syncthreads();
  }
};

extern "C" __global__ void __launch_bounds__(1024) trimat_solve_lu_swaps(const __grid_constant__ Swaps p) {
  extern __shared__ __align__(16) char memory[];
  const uint32 runs = ceil_div(p.cols, kColumns * p.turns);
  const BatchIndex matrix = BatchIndex::of(blockIdx.x / runs, p.batch);
  const int step = threadIdx.x, first_col = blockIdx.x % runs * kColumns * p.turns;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int target = step < p.steps ? p.pivots[p.pivots_strides.start(matrix) + step] - 1 - p.before : step;
  const auto interchanges = Interchanges::of(reinterpret_cast<int*>(memory), p.buckets, target);
  const bool stays_down = target >= p.steps && interchanges.last_to(target, p.steps) == step;

  Moves moves{step, target};
  const int end = first_col + min(kColumns * p.turns, p.cols - first_col);
  for (int col = first_col, count, known = -1; col < end; col += count) {
    const int in_panel = col - p.panel;
    count = min(kColumns, in_panel < p.panel_cols ? min(end, p.panel + p.panel_cols) - col : end - col);
    const int first = uint32(in_panel) < p.panel_cols ? (in_panel / p.job_cols + 1) * p.job_cols : 0;
    if (first >= p.steps) continue;
    if (first != known) {
      moves.raised = interchanges.source(target, first, step);
      moves.lowered = interchanges.source(step, first, step);
      moves.raises = step >= first && step < p.steps && moves.raised != step,
      moves.lowers = step >= first && stays_down;
      known = first;
    }
    T* const start = static_cast<T*>(p.x) + p.x_strides.start(matrix) + col * p.x_strides.col;
    const SomeColumns x{start, p.x_strides.col, count};
    if constexpr (Config::kStaged) {
      moves.apply_staged(x, reinterpret_cast<T*>(memory + 12 * p.buckets), first, p.rows);
    } else {
      moves.apply(x);
    }
  }
}

}  // namespace solves::lu
}  // namespace trimat
