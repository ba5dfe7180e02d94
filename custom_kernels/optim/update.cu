// Weight decay and the step along a float16 stack: x = (1 - lr * decay) * x - lr * lr_factor * gain * stack.
#include "optim/passes.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) trimat_muon_update(const __grid_constant__ Update p) {
  using T = Config::Element;
  using Wide = Accumulator<T>;
  constexpr int kWidth = Config::kWidth;
  const Chunk<kWidth> chunk{p.shape};
  T* const param = chunk.matrix<T>(p.params, p.steps);
  wait_for_previous_kernel();
  const double lr = p.lr_on_card ? *p.lr_on_card : p.lr;
  const Wide kept = 1 - lr * p.decay, rate = lr * p.lr_factor * p.gains[chunk.stacked];
#pragma unroll 1
  for (int run = 0; run < Chunk<kWidth>::kRuns; run += kAccesses) {
    Run<T, kWidth> values[kAccesses] = {};
    Run<Half, kWidth> moves[kAccesses] = {};
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      if (const Place at = chunk.place(run + i); at.in_tensor)
        values[i] = at.of<kWidth>(param, p.steps), moves[i] = chunk.in_stack<Half>(p.stack, run + i);
    }
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        T& x = values[i].x[e];
        x = convert<T>(fma(-rate, convert<Wide>(moves[i].x[e]), kept * convert<Wide>(x)));
      }
      if (const Place at = chunk.place(run + i); at.in_tensor) at.of<kWidth>(param, p.steps) = values[i];
    }
  }
}
