// Copies matrices between any strides, with their rows or their columns in the order of permutation.cu.
#include "arch/dependent_launch.cuh"
#include "arch/predicated.cuh"
#include "solves/lu/pivots.cuh"
#include "tile/batch.cuh"

namespace trimat {

struct Gather {
  const void* from;
  const int* order;  // as a matrix like `to`, whose stride is 0 along the side that is not permuted
  void* to;
  Strides from_strides, order_strides, to_strides;  // The first is 0 along the side that is.
  int64 permuted_stride;
  uint32 batch[3];
  int rows, cols;
  int conjugates;
};

// Lanes write neighbours in a row, and each takes a run of rows.
extern "C" __global__ void __launch_bounds__(256) trimat_solve_lu_gather(const __grid_constant__ Gather p) {
  using T = Config::T;
  constexpr int kRun = Config::kRun;
  wait_for_previous_kernel();
  const uint64 index = uint64(blockIdx.x) * blockDim.x + threadIdx.x, run = index / p.cols;
  const uint64 runs = ceil_div<uint32>(p.rows, kRun), flat = run / runs;
  if (flat >= p.batch[0] * p.batch[1] * p.batch[2]) return;
  const int col = index - run * p.cols, top = (run - flat * runs) * kRun, count = p.rows - top;
  const BatchIndex matrix = BatchIndex::of(flat, p.batch);
  const auto corner = [&](const Strides& strides) { return strides.start(matrix) + strides.at(top, col); };
  const T* const from = static_cast<const T*>(p.from) + corner(p.from_strides);
  const int* const order = p.order + corner(p.order_strides);
  T* const to = static_cast<T*>(p.to) + corner(p.to_strides);

  int sources[kRun];
  T values[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) sources[i] = i < count ? order[i * p.order_strides.row] : -1;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    values[i] = solves::not_a_number<T>();
    load_if(sources[i] >= 0, from + i * p.from_strides.row + sources[i] * p.permuted_stride, values[i]);
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    store_if(i < count, to + i * p.to_strides.row, conjugate(values[i], p.conjugates));
}

}  // namespace trimat
