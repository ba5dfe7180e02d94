// A block adds up the squares of one matrix, and finds the factor that brings its norm to `wanted`.
#include "optim/stack.cuh"

namespace trimat::optim {

struct Norm {
  const float* squares;
  float* factors;
  double wanted, eps;
  uint32 chunks;
};

}  // namespace trimat::optim

extern "C" __global__ void __launch_bounds__(trimat::optim::kThreads)
    trimat_muon_norm(const __grid_constant__ trimat::optim::Norm p) {
  using namespace trimat;
  using namespace trimat::optim;
  const float* own = p.squares + uint64(blockIdx.x) * p.chunks;
  float squares = 0;
  wait_for_previous_kernel();
#pragma unroll 8
  for (uint32 chunk = threadIdx.x; chunk < p.chunks; chunk += kThreads) squares += own[chunk];
  const float norm = sqrtf(sum_over_block(squares));
  if (threadIdx.x == 0) p.factors[blockIdx.x] = p.wanted / (norm < p.eps ? p.eps : norm);  // NaN stays
}
