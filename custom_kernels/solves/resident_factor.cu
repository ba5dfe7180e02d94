// A left-looking Cholesky factorization of a matrix that stays in one block's shared memory.
#include "arch/dependent_launch.cuh"
#include "arch/roots.cuh"
#include "solves/resident.cuh"
#include "tile/shuffle.cuh"

namespace trimat::solves {

using T = Config::T;
using Real = RealPart<T>;

// Finishes eight columns of a warp's rows, of which the first eight are the corner's. Gives the lane's pivot,
// or 1 below the corner. A column is passed on before it is scaled, so that its shuffles run under the root.
TRIMAT_INLINE Real eliminate(Eight<T>& x, Eight<Real>& reciprocals) {
  const int lane = threadIdx.x % 32;
  Real own_square = 1;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const T given = x.at[k];
    const Real reciprocal = reciprocal_root(from_lane(real_part(given), k));
    if (lane == k) own_square = real_part(given);
    reciprocals.at[k] = reciprocal, x.at[k] *= reciprocal;
#pragma unroll
    for (int j = k + 1; j < 8; ++j)
      x.at[j] = fma(-x.at[k], conjugate(from_lane(given, j)) * reciprocal, x.at[j]);
  }
  return own_square;
}

// The eight rows or columns from `first` on, whichever lie along the lines of l. Both are finished by now.
TRIMAT_INLINE void store_lines(View<T> l, PackedTriangle<T> factor, int first, bool has_vectors) {
  const int n = factor.n;
  if (l.row_stride < l.col_stride) {
#pragma unroll 1
    for (int row = threadIdx.x; row < n; row += blockDim.x) {
      Eight<T> x = {};
      if (row >= first) x = Eight<T>::read(factor.row(row) + first);
      store_eight(&l(row, first), l.col_stride, x, n - first);
    }
  } else if (has_vectors) {
    constexpr int kVector = PackedTriangle<T>::kVector;
    const int row = first + threadIdx.x / 4 % 8, step = blockDim.x / 8 * kVector;
    const T* const from = factor.row(row);
    T* const to = &l(row, 0);
#pragma unroll 1
    for (int col = (threadIdx.x / 32 * 4 + threadIdx.x % 4) * kVector; col < n; col += step)
      store_if(row < n, to + col, col <= row ? *reinterpret_cast<const uint4*>(from + col) : uint4{});
  } else {
    const T* const rows = factor.row(first);
#pragma unroll 1
    for (int col = threadIdx.x; col < n; col += blockDim.x) {
      Eight<T> x = {};
      if (col < first + 8) {
#pragma unroll
        for (int i = 0; i < 8; ++i) x.at[i] = rows[i * factor.pitch(first) + col];
      }
      store_eight(&l(first, col), l.row_stride, x, n - first);
    }
  }
}

extern "C" __global__ void __launch_bounds__(256, sizeof(Config::T) < 16 ? 2 : 1)
    trimat_solve_resident_factor(const __grid_constant__ Factorization p) {
  extern __shared__ __align__(16) char memory[];
  Real* const shared_reciprocals = reinterpret_cast<Real*>(memory);
  const PackedTriangle<T> factor{reinterpret_cast<T*>(shared_reciprocals + 8), p.n};
  const BatchIndex matrix = BatchIndex::of(blockIdx.x, p.batch);
  const auto l = View<T>::of(p.l, p.l_strides, matrix);
  // The warp with the corners has the most work, so blocks give them to different schedulers.
  const int lane = threadIdx.x % 32;
  const int warp =
      __shfl_sync(kAllLanes, (threadIdx.x / 32 + (blockIdx.x * 0x9e3779b1u >> 24)) % (blockDim.x / 32), 0);
  wait_for_previous_kernel();
  let_next_kernel_start();
  factor.fetch(View<const T>::of(p.a, p.a_strides, matrix));
  sm80::commit_copies();
  sm80::wait_for_copies<0>();
  __syncthreads();

  int failure = 0;
#pragma unroll 1
  for (int first = 0; first < p.n; first += 8) {
#pragma unroll 1
    for (int pass = first; pass < p.n; pass += blockDim.x) {
      const int top = pass + 32 * warp;
      const bool has_row = top + lane < p.n;
      T* const own = factor.row(top + lane) + first;
      Eight<T> x;
      Eight<Real> reciprocals;
      if (top < p.n)
        x = remainder<true>(
            factor, [&](int i) { return factor.row(top + i); }, p.n - top, 0, first,
            [&](T given) { return conjugate(given, p.conjugates_a); });
      if (top == first) {
        const Real square = eliminate(x, reciprocals);
        const uint32 failed = __ballot_sync(kAllLanes, has_row && !(square > 0));
        if (failed && !failure) failure = first + __ffs(failed);
#pragma unroll
        for (int j = 1; j < 8; ++j) x.at[j] = j < lane ? x.at[j] : T(0);
        if (has_row) x.write(own);
        if (has_row && lane < 8) own[lane] = sqrt(square);
        if (lane == 0) reciprocals.write(shared_reciprocals);
      }
      if (pass == first) __syncthreads();
      if (top != first && has_row) {
        reciprocals = Eight<Real>::read(shared_reciprocals);
        solve_corner<true>(factor, first, x, [&](int j, T value) { return value * reciprocals.at[j]; });
        x.write(own);
      }
    }
    __syncthreads();
    store_lines(l, factor, first, p.l_vectors);
  }
  if (warp == 0 && lane == 0) p.report(matrix, 0, failure);
}

}  // namespace trimat::solves
