// A triangular product multiplies incoming gradients by zero for the keys that a window, a document or the
// key mask hides. A warp takes each row of grad_v, and repairs what NaN or Inf there has spoilt.
#include "arch/dependent_launch.cuh"
#include "attention/recompute_gradients.cuh"

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    trimat_attention_backward_repair(const __grid_constant__ trimat::Backward g) {
  using namespace trimat;
  using Repair = RecomputeGradients<Config::In, Config::In, Config::kOptions, false>;
  constexpr int kWarps = Config::kThreads / 32;
  const Attention& p = g.forward;
  const int64 rows = int64(p.batch[0] * p.batch[1]) * p.keys;
  wait_for_previous_kernel();
  for (int64 i = int64(blockIdx.x) * kWarps + warp_index(); i < rows; i += int64(gridDim.x) * kWarps)
    Repair(g, BatchIndex::of(i / p.keys * p.batch[2], p.batch), i % p.keys, 1).of_keys(true);
}
