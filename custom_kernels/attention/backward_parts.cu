// The reduction of split-K over a GQA group: adds up the parts' float32 gradients of k and v, in their order.
#include "arch/dependent_launch.cuh"
#include "tile/batch.cuh"

namespace trimat {

struct GroupParts {
  const float* parts[2];  // contiguous: by key head, part, key and column
  void* totals[2];
  Strides strides[2];  // of the totals
  uint32 batch[3];     // the last is the parts
  int keys, cols[2];
};

constexpr int kThreads = 256, kLanes = 32;

extern "C" __global__ void __launch_bounds__(kThreads)
    trimat_attention_backward_parts(const __grid_constant__ GroupParts p) {
  const uint32 row = blockIdx.x / 2 * (kThreads / kLanes) + threadIdx.x / kLanes, which = blockIdx.x % 2;
  const uint32 first_part = row / p.keys * p.batch[2], key = row % p.keys;
  const int cols = p.cols[which];
  const int64 area = int64(p.keys) * cols;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= p.batch[0] * p.batch[1] * p.keys) return;

  const float* parts = p.parts[which] + first_part * area + int64(key) * cols;
  auto* total =
      static_cast<Config::In*>(p.totals[which]) + p.strides[which].start(BatchIndex::of(first_part, p.batch));
  for (int left = threadIdx.x % kLanes; left < cols; left += 4 * kLanes) {
    float sums[4] = {};
#pragma unroll 4
    for (uint32 part = 0; part < p.batch[2]; ++part) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[i] += left + i * kLanes < cols ? parts[part * area + left + i * kLanes] : 0;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (left + i * kLanes < cols)
        total[p.strides[which].at(key, left + i * kLanes)] = convert<Config::In>(sums[i]);
    }
  }
}

}  // namespace trimat
