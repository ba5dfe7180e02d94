// Rewrites float32 matrices as bfloat16 pieces. A row becomes kPieces runs of `width` values, padded with
// zeros. What the pieces cannot hold becomes NaN, so that the results it reaches are computed again from the
// float32 operands: see recompute.cuh.
#include "arch/dependent_launch.cuh"
#include "tile/batch.cuh"
#include "tile/pieces.cuh"

namespace trimat {

struct Decomposition {
  const float* source;
  BFloat16* target;
  Strides strides;
  uint32 batch[3];
  int rows, cols, width, vector_rows;
};

extern "C" __global__ void __launch_bounds__(256)
    trimat_attention_decompose(const __grid_constant__ Decomposition p) {
  constexpr int kPieces = Config::kPieces, kPerThread = 8;
  const uint32 row_threads = p.width / kPerThread, col = threadIdx.x % row_threads * kPerThread;
  const uint64 flat = uint64(blockIdx.x) * (blockDim.x / row_threads) + threadIdx.x / row_threads;
  const uint64 matrix = flat / p.rows;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (matrix >= p.batch[0] * p.batch[1] * p.batch[2]) return;

  const float* source =
      p.source + p.strides.start(BatchIndex::of(matrix, p.batch)) + p.strides.at(flat % p.rows, col);
  struct alignas(16) Run {
    float x[kPerThread];
  } run;
  if (p.vector_rows && col + kPerThread <= p.cols) {
    run = *reinterpret_cast<const Run*>(source);
  } else {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) run.x[i] = col + i < p.cols ? source[i * p.strides.col] : 0;
  }
  float largest = 0;
#pragma unroll
  for (float x : run.x) largest = fmaxf(largest, fabsf(x));
  // Tiny entries beside larger ones in their row do not matter.
  const uint32 own_row = ((1u << row_threads) - 1) << threadIdx.x % 32 / row_threads * row_threads;
  const bool row_is_tiny = !(__ballot_sync(kAllLanes, largest >= kLeastForPieces) & own_row);
  if (!fits_pieces(largest) && (row_is_tiny || largest >= kLeastForPieces)) {
#pragma unroll
    for (float& x : run.x) x = quiet_nan();
  }
  uint32 pairs[kPerThread / 2][kPieces];
#pragma unroll
  for (int i = 0; i < kPerThread / 2; ++i) decompose_pair<BFloat16>(run.x[2 * i], run.x[2 * i + 1], pairs[i]);
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    BFloat16* target = p.target + (flat * kPieces + i) * p.width + col;
    *reinterpret_cast<uint4*>(target) = {pairs[0][i], pairs[1][i], pairs[2][i], pairs[3][i]};
  }
}

}  // namespace trimat
