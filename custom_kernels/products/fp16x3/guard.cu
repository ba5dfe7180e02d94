// The second pass of 3xFP16: refuses a product of which FP16's range would cost any element its accuracy.
// A block takes a square of the result, and a thread one row and one column of that.
#include "products/fp16x3/factor.cuh"

namespace trimat::fp16x3 {

constexpr int kSide = 256;
// A thread adds so many terms between two looks at its sum. A late verdict would make refused data slow, so
// it refuses rather than take more such rounds than kRounds, or one for every kTermsPerRound of k.
constexpr int kRound = 8, kRounds = 40, kTermsPerRound = 100;

// This thread's row of a or of b.mT.
struct Row {
  const float* summary;
  int64 pitch;
  int first;  // of the block's rows
  float needed;

  static TRIMAT_INLINE Row of(const PassArguments& args, int which, BatchIndex i, int first) {
    const Factor& factor = args.factors[which];
    const uint32(&sizes)[3] = factor.batch;
    const uint32 matrix =
        (i.outer % sizes[0] * sizes[1] + i.middle % sizes[1]) * sizes[2] + i.inner % sizes[2];
    const int index = first + threadIdx.x;
    const float* summary = args.summary(which, matrix, 0) + index;
    const int64 pitch = factor.padded_rows;
    return {summary, pitch, first, index < factor.rows ? summary[kNeeded * pitch] : -1};
  }

  TRIMAT_INLINE float sample(int term) const { return summary[(kSample + term) * pitch]; }
};

// The block's rows of one factor that need anything.
struct Needy {
  alignas(16) float samples[kSide][kSampled + 4];  // padded against bank conflicts
  float needed[kSide];
  int index[kSide];
  uint32 count;
};

// Whether the samples cover what the rows of one factor need, with this thread's row of the other factor.
// `computed` is the band of the elements (row, other) that count. All threads must call it.
TRIMAT_INLINE bool is_covered(const Row& row, const Row& other, Band computed, Needy& needy,
                              int& rounds_left) {
  if (!__syncthreads_or(row.needed > 0)) return true;
  if (threadIdx.x == 0) needy.count = 0;
  __syncthreads();
  float own[kSampled];
#pragma unroll
  for (int i = 0; i < kSampled; ++i) own[i] = other.needed < 0 ? 0 : other.sample(i);
  if (row.needed > 0) {
    const uint32 place = atomicAdd(&needy.count, 1u);
    needy.needed[place] = row.needed, needy.index[place] = row.first + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kSampled; ++i) needy.samples[place][i] = row.sample(i);
  }
  __syncthreads();

  const uint32 count = other.needed < 0 ? 0 : needy.count;
  for (uint32 place = 0; place < count; ++place) {
    const float needed = needy.needed[place];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kSampled; ++i) {
      if (i % kRound == 0) {
        if (sum >= needed) break;
        --rounds_left;
      }
      sum = fmaf(needy.samples[place][i], own[i], sum);
    }
    if (rounds_left < 0) return false;
    if (sum < needed && computed.contains(needy.index[place], other.first + int(threadIdx.x))) return false;
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(kSide)
    trimat_fp16x3_guard(const __grid_constant__ PassArguments args) {
  __shared__ Needy needy;
  const uint32 across = ceil_div(args.factors[1].rows, kSide),
               squares = ceil_div(args.factors[0].rows, kSide) * across;
  const BatchIndex batch = BatchIndex::of(blockIdx.x / squares, args.batch);
  const int top = blockIdx.x % squares / across * kSide, left = blockIdx.x % across * kSide;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!args.result_band.touches(top, left, kSide, kSide)) return;

  const Row row = Row::of(args, 0, batch, top), col = Row::of(args, 1, batch, left);
  int rounds = max(kRounds, args.k / kTermsPerRound);
  const int least_rounds = __syncthreads_count(row.needed > 0) + __syncthreads_count(col.needed > 0);
  bool refuses = __syncthreads_or(least_rounds > rounds || !is_finite(row.needed) || !is_finite(col.needed));
  if (!refuses) refuses = __syncthreads_or(!is_covered(row, col, args.result_band, needy, rounds));
  if (!refuses)
    refuses = __syncthreads_or(!is_covered(col, row, args.result_band.transposed(), needy, rounds));
  if (refuses && threadIdx.x == 0) *args.refused = 1;
}

}  // namespace trimat::fp16x3
