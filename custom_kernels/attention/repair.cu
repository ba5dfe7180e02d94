// A triangular product multiplies the values outside a window or a document by zero. A warp takes a few of
// its rows, and repairs what NaN or Inf there has spoilt.
#include "attention/recompute.cuh"
#include "attention/repair.cuh"

// Looking needs many warps. What spills is the repair, which is rare.
extern "C" __global__ void __launch_bounds__(Config::kThreads, 8)
    trimat_attention_repair(const __grid_constant__ trimat::Attention p) {
  using namespace trimat;
  for_each_run_of_rows<Config::kThreads>(p.batch_count(), p.queries, [&](uint32 matrix, Range rows) {
    const BatchIndex batch = BatchIndex::of(matrix, p.batch);
    const WarpRows<Config::Out> stored(p.out, p.out_strides, batch, p.value_size);
    if (!stored.scan_finite(rows)) Recompute<Config>(p, batch, rows.begin, rows.end - rows.begin).results();
  });
}
