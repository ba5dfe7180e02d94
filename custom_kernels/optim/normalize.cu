// Stacks one tensor's matrices in float16, each times its factor.
#include "optim/passes.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    trimat_muon_normalize(const __grid_constant__ OneTensor p) {
  using T = Config::Element;
  constexpr int kWidth = Config::kWidth;
  const Chunk<kWidth> chunk{p.shape};
  wait_for_previous_kernel();
  const float factor = p.factors[chunk.stacked];
  chunk.read(static_cast<T*>(p.source), p.steps, [&](int run, const Run<T, kWidth>& values) {
    Run<Half, kWidth> scaled;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) scaled.x[e] = convert<Half>(factor * convert<float>(values.x[e]));
    if (chunk.place(run).in_stack) chunk.in_stack<Half>(p.stack, run) = scaled;
  });
}
