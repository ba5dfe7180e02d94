// The two ends of an estimate of a triangle's least singular value. Between them lie two substitutions,
// y = inv(r.mT) @ y and z = inv(r) @ y, after which |y| / |z| is just above that value.
#include "arch/dependent_launch.cuh"
#include "solves/system.cuh"
#include "tile/shuffle.cuh"

namespace trimat {

struct RankEstimate {
  void* r;
  void* vectors;  // the columns y and z
  int* info;      // null at the beginning
  Strides r_strides, vectors_strides, info_strides;
  uint32 batch[3];
  double least;  // singular value
  int n, systems;
};

template <class T, class Join>
TRIMAT_INLINE T across_warp(T x, Join join) {
  for (int distance = 16; distance; distance /= 2) x = join(x, from_partner_lane(x, distance));
  return x;
}

// A warp gives a column of r the norm 1, which leaves a solution as accurate as it is, and starts y.
template <class T>
TRIMAT_INLINE void equilibrate(View<T> r, View<T> vectors, int col, int lane) {
  T largest = 0, squares = 0;
  bool has_nan = false;
  for (int row = lane; row <= col; row += 32) {
    const T x = r(row, col);
    largest = fmax(largest, fabs(x)), has_nan |= x != x;
  }
  largest = across_warp(largest, [](T x, T y) { return fmax(x, y); });
  has_nan = __any_sync(kAllLanes, has_nan);
  for (int row = lane; row <= col; row += 32) {
    const T x = r(row, col) / largest;
    squares += x * x;
  }
  const T norm = sqrt(across_warp(squares, [](T x, T y) { return x + y; }));
  // A column of zeros, or one that has overflowed, is singular. Only a NaN of its own stays NaN.
  for (int row = lane; row <= col; row += 32)
    r(row, col) = has_nan || norm == norm ? r(row, col) / largest / norm : 0;
  if (lane == 0) {
    // With no pattern, so that a structured matrix has no singular vector at right angles to it.
    uint32 bits = (col + 1) * 0x9e3779b9u;
    bits = (bits ^ bits >> 15) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    vectors(col, 0) = T(bits >> 31 ? -1 : 1) * (1 + T(bits >> 8 & 0xffff) / 65536);
  }
}

// A NaN is no deficiency: the solution shows it.
template <class T>
TRIMAT_INLINE bool is_deficient(const RankEstimate& p, View<T> r, View<T> vectors, int lane) {
  double y_squares = 0, z_squares = 0;
  bool has_nan = false, has_small_pivot = false;
  for (int i = lane; i < p.n; i += 32) {
    const double pivot = r(i, i), y = vectors(i, 0), z = vectors(i, 1);
    has_nan |= pivot != pivot, has_small_pivot |= fabs(pivot) <= p.least;
    y_squares += y * y, z_squares += z * z;
  }
  const auto sum = [](double x, double y) { return x + y; };
  const double estimate = sqrt(across_warp(y_squares, sum) / across_warp(z_squares, sum));
  const bool is_sound = estimate > p.least && is_finite(estimate);
  return !__any_sync(kAllLanes, has_nan) && (__any_sync(kAllLanes, has_small_pivot) || !is_sound);
}

extern "C" __global__ void trimat_solve_qr_rank(const __grid_constant__ RankEstimate p) {
  using T = Config::T;
  wait_for_previous_kernel();
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32, per_matrix = p.info ? 1 : p.n;
  const int64 jobs = int64(p.batch[0]) * p.batch[1] * p.batch[2] * per_matrix;
  for (int64 job = int64(blockIdx.x) * warps + threadIdx.x / 32; job < jobs;
       job += int64(gridDim.x) * warps) {
    const BatchIndex matrix = BatchIndex::of(job / per_matrix, p.batch);
    const auto r = View<T>::of(p.r, p.r_strides, matrix);
    const auto vectors = View<T>::of(p.vectors, p.vectors_strides, matrix);
    if (p.info) {
      const int verdict = is_deficient(p, r, vectors, lane);
      const auto info = View<int>::of(p.info, p.info_strides, matrix);
      for (int64 system = lane; system < p.systems; system += 32) info(0, system) = verdict;
    } else {
      equilibrate(r, vectors, job % per_matrix, lane);
    }
  }
}

}  // namespace trimat
