// The one reflector of a matrix with one column. Part of a warp keeps it in registers.
#include "arch/dependent_launch.cuh"
#include "solves/qr/reflector.cuh"
#include "solves/system.cuh"

namespace trimat {

struct QrColumn {
  const void* a;
  void* x;
  void* tau;  // if it is null, x gets only R
  Strides a_strides, x_strides, tau_strides;
  uint32 batch[3];
  int rows, log_lanes;
};

extern "C" __global__ void __launch_bounds__(256) trimat_solve_qr_column(const __grid_constant__ QrColumn p) {
  using T = Config::T;
  constexpr int kRun = Config::kRun;
  const uint64 flat = (uint64(blockIdx.x) * blockDim.x + threadIdx.x) >> p.log_lanes;
  const int lanes = 1 << p.log_lanes, first = threadIdx.x & (lanes - 1);
  const int rows = flat < p.batch[0] * p.batch[1] * p.batch[2] ? p.rows : 0;
  const BatchIndex matrix = BatchIndex::of(rows ? flat : 0, p.batch);
  const auto a = View<const T>::of(p.a, p.a_strides, matrix);
  const auto x = View<T>::of(p.x, p.x_strides, matrix);
  const auto is_below = [&](int i) { return (first + i > 0) & (first + i * lanes < rows); };
  const auto total = [&](T own) {
    for (int distance = 1; distance < lanes; distance *= 2) own += __shfl_xor_sync(kAllLanes, own, distance);
    return own;
  };
  wait_for_previous_kernel();

  T alpha = 0, below[kRun] = {}, size = 0, squares = 0;
  load_if(rows > 0, &a(0, 0), alpha);
#pragma unroll
  for (int i = 0; i < kRun; ++i) load_if(is_below(i), &a(first + i * lanes, 0), below[i]);
#pragma unroll
  for (const T entry : below) size += fabs(entry);
  size = total(size);
  const auto magnitude = qr::Magnitude<T>::of(size + fabs(alpha));
#pragma unroll
  for (T& entry : below) entry *= magnitude.reciprocal, squares = fma(entry, entry, squares);
  auto reflector = qr::Reflector<T>::of(alpha * magnitude.reciprocal, total(squares));
  reflector.beta *= magnitude.unit;
  if (size == 0) reflector = qr::Reflector<T>::of_nothing(alpha);

  __syncwarp();  // x may be a
  store_if(rows && first == 0, &x(0, 0), reflector.beta);
  store_if(rows && first == 0 && p.tau, View<T>::of(p.tau, p.tau_strides, matrix).data, reflector.tau);
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    store_if(is_below(i) && p.tau, &x(first + i * lanes, 0), below[i] * reflector.inverse);
}

}  // namespace trimat
