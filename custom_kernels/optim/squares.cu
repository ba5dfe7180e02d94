// Sums the squares of each chunk of one tensor's matrices, for norm.cu.
#include "optim/passes.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    trimat_muon_squares(const __grid_constant__ OneTensor p) {
  using T = Config::Element;
  const Chunk<Config::kWidth> chunk{p.shape};
  SumOfSquares squares;
  wait_for_previous_kernel();
  chunk.read(static_cast<T*>(p.source), p.steps, [&](int, const Run<T, Config::kWidth>& values) {
#pragma unroll
    for (const T x : values.x) squares.add(convert<float>(x));
  });
  const double total = sum_over_block(squares.total());
  if (threadIdx.x == 0) p.squares[blockIdx.x] = total;
}
