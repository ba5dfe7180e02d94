// A launch that looks at all the rows of a result, to compute again those that are not finite.
#pragma once
#include "arch/dependent_launch.cuh"
#include "attention/warp_rows.cuh"

namespace trimat {

// Calls visit(matrix, rows) for this warp's runs of rows. They are so long that it has about one.
template <int kThreads, class Visit>
TRIMAT_INLINE void for_each_run_of_rows(uint32 matrices, int rows, Visit visit) {
  const uint32 warps = gridDim.x * (kThreads / 32);
  const int count = min(ceil_div<int64>(int64(matrices) * rows, warps), 64LL);
  const int64 down = ceil_div<int64>(rows, count);
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int64 i = int64(blockIdx.x) * (kThreads / 32) + warp_index(); i < down * matrices; i += warps) {
    const int top = i % down * count;
    visit(uint32(i / down), Range{top, top + min(count, rows - top)});
  }
}

}  // namespace trimat
