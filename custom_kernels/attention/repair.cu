// A triangular product multiplies the values outside a window or a document by zero. A warp takes each of its
// rows, and repairs what NaN or Inf there has spoilt.
#include "arch/dependent_launch.cuh"
#include "attention/recompute.cuh"

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    trimat_attention_repair(const __grid_constant__ trimat::Attention p) {
  using namespace trimat;
  constexpr int kWarps = Config::kThreads / 32;
  wait_for_previous_kernel();
  Visibility<kWarps, 1>{p}.for_each_job(1, blockIdx.x, gridDim.x, [&](BatchIndex batch, int64 top, int64) {
    const int64 row = top + warp_index();
    if (row < p.queries) Recompute<Config>(p, batch, row, 1).results();
  });
}
