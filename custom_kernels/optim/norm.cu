// A block adds up the squares of one matrix, and finds the factor `scale / max(norm, eps)`. A matrix that
// this would leave below `linear_norm` gets a larger factor, and a gain below 1 that undoes it in the end.
#include "optim/passes.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) trimat_muon_norm(const __grid_constant__ Norm p) {
  const double* own = p.squares + uint64(blockIdx.x) * p.chunks;
  double squares = 0;
  wait_for_previous_kernel();
#pragma unroll 8
  for (uint32 chunk = threadIdx.x; chunk < p.chunks; chunk += kThreads) squares += own[chunk];
  const double norm = sqrt(sum_over_block(squares)) / p.scale;
  if (threadIdx.x > 0) return;
  const auto at_least = [](double x, double least) { return x < least ? least : x; };  // NaN stays
  constexpr double kTiny = 0x1p-126;  // so that the factor is finite
  const double wanted = at_least(norm, at_least(p.eps / p.scale, kTiny));
  const double divisor = norm < wanted * p.linear_norm ? at_least(norm / p.linear_norm, kTiny) : wanted;
  p.factors[blockIdx.x] = 1 / divisor, p.gains[blockIdx.x] = divisor / wanted;
}
