// Copies a band of diagonals between any strides and types, or writes zeros.
#include "arch/dependent_launch.cuh"
#include "arch/predicated.cuh"
#include "tile/band.cuh"
#include "tile/batch.cuh"

namespace trimat {

enum Change { kUnchanged, kFinite, kPlusTranspose };

struct Move {
  const void* from;  // null for zeros
  void* to;
  const void* gate;  // where it is 0, so is the copy
  Strides from_strides, to_strides, gate_strides;
  uint32 batch[3];
  int rows, cols;
  int low, high;  // of column - row. The rest is neither read nor written.
};

using In = Config::In;
constexpr int kRun = Config::kRun, kSquare = 32;

// Lanes read neighbours in a column, and shared memory turns the block's square around.
TRIMAT_INLINE void load_turned(In (&values)[kRun], const Move& p, const In* source, int top, int left) {
  __shared__ In square[kSquare][kSquare + (sizeof(In) == 2 ? 2 : 1)];
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * kRun;
  const int64 row = int64(top) + lane, col = int64(left) + first;
  const int64 begin = row + p.low - col, end = row < p.rows ? min(row + p.high + 1, int64(p.cols)) - col : 0;
  const In* from = source + p.from_strides.at(row, col);
#pragma unroll
  for (int i = 0; i < kRun; ++i) load_if((begin <= i) & (i < end), from + i * p.from_strides.col, values[i]);
#pragma unroll
  for (int i = 0; i < kRun; ++i) square[first + i][lane] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = square[lane][first + i];
}

// Lanes write neighbours in a row. Each takes a run of rows, so that a thin transposed source gives whole
// sectors. With kTurns, a block takes a square.
extern "C" __global__ void __launch_bounds__(256) trimat_move(const __grid_constant__ Move p) {
  using Out = Config::Out;
  using Gate = Either<Config::kGateBytes == 1, bool, Accumulator<In>>;
  constexpr int kChange = Config::kChange, kHeight = Config::kTurns ? kSquare : kRun,
                kWidth = Config::kTurns ? kSquare : 1;
  const uint64 index = Config::kTurns ? blockIdx.x : uint64(blockIdx.x) * blockDim.x + threadIdx.x;
  const uint64 across = ceil_div<uint32>(p.cols, kWidth), run = index / across;
  const uint64 runs = ceil_div<uint32>(p.rows, kHeight), flat = run / runs;
  int col = (index - run * across) * kWidth, top = (run - flat * runs) * kHeight;
  const BatchIndex matrix = BatchIndex::of(flat, p.batch);
  const In* source = static_cast<const In*>(p.from) + p.from_strides.start(matrix);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (flat >= p.batch[0] * p.batch[1] * p.batch[2]) return;
  In values[kRun] = {}, mirrored[kRun] = {};
  if constexpr (Config::kTurns) {
    if (!Band{p.low, p.high}.touches(int64(top), int64(col), kSquare, kSquare)) return;
    load_turned(values, p, source, top, col);
    top += threadIdx.x / 32 * kRun, col += threadIdx.x % 32;
    if (col >= p.cols) return;
  }
  const In *from = source + p.from_strides.at(top, col), *mirror = source + p.from_strides.at(col, top);
  Out* to = static_cast<Out*>(p.to) + p.to_strides.start(matrix) + p.to_strides.at(top, col);
  const Gate* gate =
      static_cast<const Gate*>(p.gate) + p.gate_strides.start(matrix) + p.gate_strides.at(top, col);
  const int64 first = max(col - top - int64(p.high), int64(0)),
              last = min(col - top - int64(p.low), p.rows - top - int64(1));
  const auto counts = [&](int i) { return (first <= i) & (i <= last); };

#pragma unroll
  for (int i = 0; i < kRun * !Config::kTurns; ++i) {
    const bool is_open = !Config::kGateBytes || (counts(i) && gate[i * p.gate_strides.row] != Gate{});
    load_if(counts(i) & is_open & bool(p.from), from + i * p.from_strides.row, values[i]);
    if (kChange == kPlusTranspose) load_if(counts(i), mirror + i * p.from_strides.col, mirrored[i]);
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const auto wide = convert<Accumulator<In>>(values[i]);
    if (kChange == kFinite && !is_finite(wide)) values[i] = In{};
    if (kChange == kPlusTranspose)
      values[i] = convert<In>(wide + conjugate(convert<Accumulator<In>>(mirrored[i])));
    store_if(counts(i), to + i * p.to_strides.row, convert<Out>(conjugate(values[i], Config::kConjugates)));
  }
}

}  // namespace trimat
