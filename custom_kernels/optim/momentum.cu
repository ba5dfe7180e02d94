// Takes gradients into their momentum, and stacks the directions in bfloat16, with sums of their squares.
#include "optim/passes.cuh"

// It starts from the nearer end, as torch.lerp does, and so has the same bits.
template <class T>
TRIMAT_INLINE T between(T from, T to, T weight) {
  const bool near = -T(0.5) < weight && weight < T(0.5);
  return fma(near ? weight : weight - 1, to - from, near ? from : to);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    trimat_muon_momentum(const __grid_constant__ Momentum p) {
  using T = Config::Element;
  using Wide = Accumulator<T>;
  constexpr int kWidth = Config::kWidth;
  const Chunk<kWidth> chunk{p.shape};
  T* const grad = chunk.matrix<T>(p.grads, p.grad_steps);
  T* const average = chunk.matrix<T>(p.averages, p.average_steps);
  SumOfSquares squares;
  wait_for_previous_kernel();
#pragma unroll 1
  for (int run = 0; run < Chunk<kWidth>::kRuns; run += kAccesses) {
    Run<T, kWidth> grads[kAccesses] = {}, averages[kAccesses] = {};
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      if (const Place at = chunk.place(run + i); at.in_tensor)
        grads[i] = at.of<kWidth>(grad, p.grad_steps), averages[i] = at.of<kWidth>(average, p.average_steps);
    }
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      Run<BFloat16, kWidth> direction;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        const Wide g = convert<Wide>(grads[i].x[e]);
        T& mean = averages[i].x[e];
        mean = convert<T>(between(convert<Wide>(mean), g, Wide(p.grad_weight)));
        direction.x[e] = convert<BFloat16>(between(g, convert<Wide>(mean), Wide(p.average_weight)));
        squares.add(convert<float>(direction.x[e]));
      }
      const Place at = chunk.place(run + i);
      if (at.in_tensor) at.of<kWidth>(average, p.average_steps) = averages[i];
      if (at.in_stack) chunk.in_stack<BFloat16>(p.stack, run + i) = direction;
    }
  }
  const double total = sum_over_block(squares.total());
  if (threadIdx.x == 0) p.squares[blockIdx.x] = total;
}
