// A triangular product multiplies the values outside a window or a document by zero. A warp takes a few of
// its rows, and repairs what NaN or Inf there has spoilt.
#include "arch/dependent_launch.cuh"
#include "attention/recompute.cuh"

// Looking needs many warps. What spills is the repair, which is rare.
extern "C" __global__ void __launch_bounds__(Config::kThreads, 8)
    trimat_attention_repair(const __grid_constant__ trimat::Attention p) {
  using namespace trimat;
  constexpr int kWarps = Config::kThreads / 32;
  const int count = rows_of_a_warp(int64(p.batch_count()) * p.queries);
  const int64 down = ceil_div<int64>(p.queries, count);
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int64 i = int64(blockIdx.x) * kWarps + warp_index(); i < down * p.batch_count();
       i += gridDim.x * kWarps) {
    const BatchIndex batch = BatchIndex::of(i / down, p.batch);
    const int top = i % down * count;
    const WarpRows<Config::Out> stored(p.out, p.out_strides, batch, p.value_size);
    if (!stored.scan_finite({top, top + min(count, p.queries - top)}))
      Recompute<Config>(p, batch, top, count).results();
  }
}
