// Estimates the least singular value of a triangle r whose columns have norm 1. After the substitutions
// y = inv(r.mT) @ y and z = inv(r) @ y, the ratio |y| / |z| is just above it.
// A warp does all that for a triangle up to order 32. For a larger one, this kernel is the first and last
// step.
#include "arch/dependent_launch.cuh"
#include "solves/system.cuh"
#include "tile/shuffle.cuh"

namespace trimat {

struct RankEstimate {
  void* r;
  void* vectors;  // the columns y and z, or null for all steps at once
  int* info;      // null for the first step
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

// It has no pattern, so that no singular vector of a structured matrix is at right angles to it.
template <class T>
TRIMAT_INLINE T start_of_y(uint32 row) {
  uint32 bits = (row + 1) * 0x9e3779b9u;
  bits = (bits ^ bits >> 15) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return T(bits >> 31 ? -1 : 1) * (1 + T(bits >> 8 & 0xffff) / 65536);
}

// What gives a column the norm 1, which leaves a solution as accurate as it is. One lane finds it, or a warp.
template <class T>
struct ColumnScale {
  T largest = 0, relative = 0;
  bool has_nan = false;

  TRIMAT_INLINE ColumnScale(View<T> r, int col, int lane, bool by_warp) {
    const int first = by_warp ? lane : 0, step = by_warp ? 32 : 1;
    for (int row = first; row <= col; row += step)
      largest = fmax(largest, fabs(r(row, col))), has_nan |= is_nan(r(row, col));
    if (by_warp) largest = across_warp(largest, [](T x, T y) { return fmax(x, y); });
    if (by_warp) has_nan = __any_sync(kAllLanes, has_nan);
    for (int row = first; row <= col; row += step)
      relative += (r(row, col) / largest) * (r(row, col) / largest);
    relative = sqrt(by_warp ? across_warp(relative, [](T x, T y) { return x + y; }) : relative);
  }

  // A column of zeros, or one that has overflowed, is singular. Only one with a NaN of its own is NaN.
  TRIMAT_INLINE T scaled(T entry) const {
    return has_nan || !is_nan(relative) ? entry / largest / relative : 0;
  }
};

// A lane's share of the rows.
struct RankEvidence {
  double y_squares = 0, z_squares = 0;
  bool has_nan = false, has_small_pivot = false;

  TRIMAT_INLINE void add(double pivot, double y, double z, double least) {
    has_nan |= is_nan(pivot), has_small_pivot |= fabs(pivot) <= least;
    y_squares += y * y, z_squares += z * z;
  }

  // A NaN is no deficiency: the solution shows it.
  TRIMAT_INLINE bool is_deficient(double least) const {
    const auto sum = [](double x, double y) { return x + y; };
    const bool is_sound = across_warp(y_squares, sum) > least * least * across_warp(z_squares, sum);
    return !__any_sync(kAllLanes, has_nan) && (__any_sync(kAllLanes, has_small_pivot) || !is_sound);
  }
};

// A lane has one column's scale, and one row of y and z.
template <class T>
TRIMAT_INLINE RankEvidence iterate_in_warp(const RankEstimate& p, View<T> r, int lane) {
  const int own = min(lane, p.n - 1);
  const ColumnScale<T> scale(r, own, lane, false);
  const T pivot = scale.scaled(r(own, own));
  T y = start_of_y<T>(lane);
  for (int i = 0; i < p.n; ++i) {
    const T solved = __shfl_sync(kAllLanes, y / pivot, i);
    y = own == i ? solved : own > i ? y - scale.scaled(r(i, own)) * solved : y;
  }
  T z = y;
  for (int j = p.n - 1; j >= 0; --j) {
    const T solved = __shfl_sync(kAllLanes, z / pivot, j);
    const T largest = __shfl_sync(kAllLanes, scale.largest, j),
            relative = __shfl_sync(kAllLanes, scale.relative, j);
    z = own == j ? solved : own < j ? z - r(own, j) / largest / relative * solved : z;
  }
  RankEvidence evidence;
  if (lane < p.n) evidence.add(pivot, y, z, p.least);
  return evidence;
}

extern "C" __global__ void trimat_solve_qr_rank(const __grid_constant__ RankEstimate p) {
  using T = Config::T;
  wait_for_previous_kernel();
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32, per_matrix = p.info ? 1 : p.n;
  const int64 jobs = int64(p.batch[0]) * p.batch[1] * p.batch[2] * per_matrix;
  for (int64 job = int64(blockIdx.x) * warps + threadIdx.x / 32; job < jobs;
       job += int64(gridDim.x) * warps) {
    const BatchIndex matrix = BatchIndex::of(p.info ? job : job / per_matrix, p.batch);
    const auto r = View<T>::of(p.r, p.r_strides, matrix);
    const auto vectors = View<T>::of(p.vectors, p.vectors_strides, matrix);
    if (!p.info) {
      const int col = job % per_matrix;
      const ColumnScale<T> scale(r, col, lane, true);
      for (int row = lane; row <= col; row += 32) r(row, col) = scale.scaled(r(row, col));
      if (lane == 0) vectors(col, 0) = start_of_y<T>(col);
      continue;
    }
    RankEvidence evidence = p.vectors ? RankEvidence{} : iterate_in_warp(p, r, lane);
    for (int i = lane; p.vectors && i < p.n; i += 32)
      evidence.add(r(i, i), vectors(i, 0), vectors(i, 1), p.least);
    const int verdict = evidence.is_deficient(p.least);
    const auto info = View<int>::of(p.info, p.info_strides, matrix);
    for (int64 system = lane; system < p.systems; system += 32) info(0, system) = verdict;
  }
}

}  // namespace trimat
