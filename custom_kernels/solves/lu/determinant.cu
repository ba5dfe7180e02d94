// The sign of a determinant and the logarithm of its magnitude, from LU factors. A few lanes share a matrix.
#include "arch/dependent_launch.cuh"
#include "solves/lu/polar.cuh"
#include "solves/system.cuh"
#include "tile/shuffle.cuh"

namespace trimat {

struct Determinant {
  const void* lu;
  const int* pivots;
  void* sign;
  void* logarithm;
  Strides lu_strides, pivots_strides, result_strides;
  uint32 batch[3];
  int n;
  int lanes;  // a power of two
};

extern "C" __global__ void __launch_bounds__(128)
    trimat_solve_lu_determinant(const __grid_constant__ Determinant p) {
  using T = Config::T;
  using Sign = Either<kComplex<T>, Complex<double>, T>;
  wait_for_previous_kernel();
  const uint64 flat = (uint64(blockIdx.x) * blockDim.x + threadIdx.x) / p.lanes;
  const bool exists = flat < p.batch[0] * p.batch[1] * p.batch[2];
  const uint32 lane = threadIdx.x % p.lanes;
  const BatchIndex matrix = BatchIndex::of(exists ? flat : 0, p.batch);
  const auto lu = View<const T>::of(p.lu, p.lu_strides, matrix);
  const auto pivots = View<const int>::of(p.pivots, p.pivots_strides, matrix);

  Sign sign = convert<Sign>(1.0f);
  double logarithm = 0;  // whose terms may cancel
#pragma unroll 4
  for (uint32 k = lane; k < p.n; k += p.lanes) {
    const T pivot = lu(k, k);
    sign *= solves::sign_of(pivot) * (pivots(0, k) == k + 1 ? 1 : -1);
    logarithm += solves::log_magnitude(pivot);
  }
  for (int distance = p.lanes / 2; distance > 0; distance /= 2) {
    sign *= from_partner_lane(sign, distance);
    logarithm += from_partner_lane(logarithm, distance);
  }
  if (!exists || lane) return;
  static_cast<T*>(p.sign)[p.result_strides.start(matrix)] =
      sign == Sign{} ? T{} : convert<T>(sign);  // never -0
  static_cast<RealPart<T>*>(p.logarithm)[p.result_strides.start(matrix)] = logarithm;
}

}  // namespace trimat
