// Multiplies each matrix of a 16-bit stack by its factor, and leaves it in the same place as float16.
#include "optim/passes.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    trimat_muon_scale(const __grid_constant__ OneTensor p) {
  constexpr int kWidth = 8, kRuns = kChunk / kThreads / kWidth;
  // Backwards: the end of the stack is still in L2, and its start will be when the products begin.
  const uint32 block = gridDim.x - 1 - blockIdx.x, matrix = block / p.shape.chunks;
  const uint64 runs = uint64(p.shape.padded_rows) * p.shape.padded_cols / kWidth;
  const uint64 first = uint64(block % p.shape.chunks) * kRuns * kThreads + threadIdx.x;
  auto* const own = static_cast<Run<uint16, kWidth>*>(p.stack) + matrix * runs + first;
  wait_for_previous_kernel();
  const float factor = p.factors[matrix];
  if (kSame<Config::Element, Half> && factor == 1) return;
  Run<uint16, kWidth> bits[kRuns] = {};
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    if (first + i * kThreads < runs) bits[i] = own[i * kThreads];
  }
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
#pragma unroll
    for (uint16& x : bits[i].x) x = convert<Half>(factor * convert<float>(Config::Element{x})).bits;
    if (first + i * kThreads < runs) own[i * kThreads] = bits[i];
  }
}
