// A triangular product multiplies incoming gradients by zero for the keys that a window, a document or the
// key mask hides. A warp takes a few rows of grad_v, and repairs what NaN or Inf there has spoilt.
#include "arch/dependent_launch.cuh"
#include "attention/recompute_gradients.cuh"

// Looking needs many warps. What spills is the repair, which is rare.
extern "C" __global__ void __launch_bounds__(Config::kThreads, 8)
    trimat_attention_backward_repair(const __grid_constant__ trimat::Backward g) {
  using namespace trimat;
  using Repair = RecomputeGradients<Config::In, Config::In, Config::kOptions, false>;
  constexpr int kWarps = Config::kThreads / 32;
  const Attention& p = g.forward;
  const int count = rows_of_a_warp(int64(p.batch[0] * p.batch[1]) * p.keys);
  const int64 down = ceil_div<int64>(p.keys, count), jobs = down * (p.batch[0] * p.batch[1]);
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int64 i = int64(blockIdx.x) * kWarps + warp_index(); i < jobs; i += gridDim.x * kWarps) {
    const BatchIndex batch = BatchIndex::of(i / down * p.batch[2], p.batch);
    const int top = i % down * count;
    const WarpRows<Config::In> stored(g.grad_v, g.grad_v_strides, batch, p.value_size);
    if (!stored.scan_finite({top, top + min(count, p.keys - top)}))
      Repair(g, batch, top, count).of_keys(true);
  }
}
