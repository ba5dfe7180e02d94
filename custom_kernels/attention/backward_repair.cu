// A triangular product multiplies incoming gradients by zero for the keys that a window, a document or the
// key mask hides. A warp takes a few rows of grad_v, and repairs what NaN or Inf there has spoilt.
#include "attention/recompute_gradients.cuh"
#include "attention/repair.cuh"

// Looking needs many warps. What spills is the repair, which is rare.
extern "C" __global__ void __launch_bounds__(Config::kThreads, 8)
    trimat_attention_backward_repair(const __grid_constant__ trimat::Backward g) {
  using namespace trimat;
  using Repair = RecomputeGradients<Config::In, Config::In, Config::kOptions, false>;
  const Attention& p = g.forward;
  for_each_run_of_rows<Config::kThreads>(p.batch[0] * p.batch[1], p.keys, [&](uint32 matrix, Range rows) {
    const BatchIndex batch = BatchIndex::of(matrix * p.batch[2], p.batch);
    const WarpRows<Config::In> stored(g.grad_v, g.grad_v_strides, batch, p.value_size);
    if (!stored.scan_finite(rows)) Repair(g, batch, rows.begin, rows.end - rows.begin).of_keys(true);
  });
}
