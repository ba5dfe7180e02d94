// Writes LAPACK's packed reflectors out as in reflectors.cuh, and may start columns of Q in their place.
#include "arch/dependent_launch.cuh"
#include "solves/qr/reflectors.cuh"

namespace trimat {

struct QrUnpack {
  const void* packed;  // `rows` x `count`, from the diagonal on
  const void* tau;
  void* reflectors;
  void* identity;  // or null. Its diagonal starts in row `top`, and from there on it may be `packed`.
  Strides packed_strides, tau_strides, identity_strides;
  uint32 batch[3];
  int rows, count, pitch;
  int top, identity_rows, identity_cols;
  int runs, cols;  // the warps of a column, and the columns that have any
};

extern "C" __global__ void __launch_bounds__(256) trimat_solve_qr_unpack(const __grid_constant__ QrUnpack p) {
  using T = Config::T;
  constexpr int kRun = Config::kRun;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint64 warp = uint64(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32, line = warp / p.runs;
  const uint64 flat = line / p.cols;
  if (flat >= p.batch[0] * p.batch[1] * p.batch[2]) return;
  const int col = line - flat * p.cols, first = (warp - line * p.runs) * 32 * kRun + lane_index() - p.top;
  const BatchIndex matrix = BatchIndex::of(flat, p.batch);
  const auto packed = View<const T>::of(p.packed, p.packed_strides, matrix);
  const auto identity = View<T>::of(p.identity, p.identity_strides, matrix).from(p.top, col);
  const T* tau = &View<const T>::of(p.tau, p.tau_strides, matrix)(col, 0);
  T* reflector = static_cast<T*>(p.reflectors) + (flat * p.count + col) * p.pitch;
  const int tau_row = qr::tau_row<T>(p.rows);

  T values[kRun];
#pragma unroll
  for (int i = 0, row = first; i < kRun; ++i, row += 32) {
    values[i] = row == col;
    const bool is_stored = (row == tau_row) | ((row > col) & (row < p.rows));
    load_if(is_stored & (col < p.count), row == tau_row ? tau : &packed(row, col), values[i]);
  }
#pragma unroll
  for (int i = 0, row = first; i < kRun; ++i, row += 32) {
    store_if((col < p.count) & (row >= 0) & (row < p.pitch), reflector + row, values[i]);
    store_if((col < p.identity_cols) & (row < p.identity_rows - p.top), &identity(row, 0), T(row == col));
  }
}

}  // namespace trimat
