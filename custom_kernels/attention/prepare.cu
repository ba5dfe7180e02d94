// Copies up to four operands to aligned rows of a 16-bit type. A row becomes kPieces runs of `width` values,
// padded with zeros. float32 becomes bfloat16 pieces, and what those cannot hold becomes NaN, so that the
// results it reaches are computed again from the float32 operands: see recompute.cuh.
#include "arch/dependent_launch.cuh"
#include "tile/batch.cuh"
#include "tile/pieces.cuh"

namespace trimat {

struct PreparedOperand {
  Strides strides;
  int64 first_thread, end_thread;
  uint32 batch[3];
  int rows, cols, width, vector_rows;
  int row_lanes;  // so many neighbouring threads share a row, and the next ones take the row below
};

struct Preparation {
  const void* sources[4];
  void* targets[4];
  PreparedOperand operands[4];
};

using In = Config::In;
constexpr int kPieces = Config::kPieces, kPerThread = 8;

template <class T>
struct alignas(16) Run {
  T x[kPerThread];
};

template <class T>
TRIMAT_INLINE void store(const Run<T>& run, const PreparedOperand&, uint16* target) {
  *reinterpret_cast<Run<T>*>(target) = run;
}

// The lanes of a whole row must call.
[[maybe_unused]] TRIMAT_INLINE void store(Run<float> run, const PreparedOperand& p, uint16* target) {
  float largest = 0;
#pragma unroll
  for (float x : run.x) largest = fmaxf(largest, fabsf(x));
  // Tiny entries beside larger ones in their row do not matter.
  const uint32 own_row = ((1u << p.row_lanes) - 1) << (threadIdx.x % 32 & -p.row_lanes);
  const bool row_is_tiny = !(__ballot_sync(kAllLanes, largest >= kLeastForPieces) & own_row);
  if (!fits_pieces(largest) && (row_is_tiny || largest >= kLeastForPieces)) {
#pragma unroll
    for (float& x : run.x) x = quiet_nan();
  }
  uint32 pairs[kPerThread / 2][kPieces];
#pragma unroll
  for (int i = 0; i < kPerThread / 2; ++i) decompose_pair<BFloat16>(run.x[2 * i], run.x[2 * i + 1], pairs[i]);
#pragma unroll
  for (int i = 0; i < kPieces; ++i)
    *reinterpret_cast<uint4*>(target + i * p.width) = {pairs[0][i], pairs[1][i], pairs[2][i], pairs[3][i]};
}

extern "C" __global__ void __launch_bounds__(256)
    trimat_attention_prepare(const __grid_constant__ Preparation all) {
  const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  int which = 0;
#pragma unroll
  for (int i = 0; i < 3; ++i) which += which == i && thread >= all.operands[i].end_thread;
  const PreparedOperand& p = all.operands[which];
  if (thread >= p.end_thread) return;

  const uint64 own = thread - p.first_thread, line = own / p.row_lanes, strip = line / p.rows;
  const uint32 strips = p.width / (p.row_lanes * kPerThread), row = line - strip * p.rows;
  const uint32 matrix = strip / strips;
  const int col = ((strip - uint64(matrix) * strips - line) * p.row_lanes + own) * kPerThread;
  const In* source = static_cast<const In*>(all.sources[which]) +
                     p.strides.start(BatchIndex::of(matrix, p.batch)) + p.strides.at(row, col);
  wait_for_previous_kernel();
  let_next_kernel_start();

  Run<In> run;
  if (p.vector_rows && col + kPerThread <= p.cols) {
    run = *reinterpret_cast<const Run<In>*>(source);
  } else {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) run.x[i] = col + i < p.cols ? source[i * p.strides.col] : In{};
  }
  const int64 flat_row = int64(matrix) * p.rows + row;
  store(run, p, static_cast<uint16*>(all.targets[which]) + flat_row * kPieces * p.width + col);
}

}  // namespace trimat
