// Copies a band of diagonals between any strides and types, or writes zeros.
#include "arch/dependent_launch.cuh"
#include "arch/predicated.cuh"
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

// Lanes write neighbours in a row. Each takes a run of rows, so that a transposed source gives whole sectors.
extern "C" __global__ void __launch_bounds__(256) trimat_move(const __grid_constant__ Move p) {
  using In = Config::In;
  using Out = Config::Out;
  using Gate = Either<Config::kGateBytes == 1, bool, Accumulator<In>>;
  constexpr int kRun = Config::kRun, kChange = Config::kChange;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint64 index = uint64(blockIdx.x) * blockDim.x + threadIdx.x, run = index / p.cols;
  const uint64 runs = ceil_div<uint32>(p.rows, kRun), flat = run / runs;
  if (flat >= p.batch[0] * p.batch[1] * p.batch[2]) return;
  const int col = index - run * p.cols, top = (run - flat * runs) * kRun;
  const BatchIndex matrix = BatchIndex::of(flat, p.batch);
  const In* source = static_cast<const In*>(p.from) + p.from_strides.start(matrix);
  const In *from = source + p.from_strides.at(top, col), *mirror = source + p.from_strides.at(col, top);
  Out* to = static_cast<Out*>(p.to) + p.to_strides.start(matrix) + p.to_strides.at(top, col);
  const Gate* gate =
      static_cast<const Gate*>(p.gate) + p.gate_strides.start(matrix) + p.gate_strides.at(top, col);
  const int64 first = max(col - top - int64(p.high), int64(0)),
              last = min(col - top - int64(p.low), p.rows - top - int64(1));
  const auto counts = [&](int i) { return (first <= i) & (i <= last); };

  In values[kRun] = {}, mirrored[kRun] = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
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
