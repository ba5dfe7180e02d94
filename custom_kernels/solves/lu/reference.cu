// The naive references of LU, in double precision: a block for each factorization, and a thread for each
// system or determinant. They read the call as it was made, and share no indexing with the kernels that they
// check.
#include "solves/divisor.cuh"
#include "solves/lu/pivots.cuh"
#include "solves/lu/polar.cuh"
#include "tile/raw_layout.cuh"

namespace trimat {

using T = Config::T;
using Wide = Widest<T>;

enum Stage { kFactors, kSystems, kDeterminants };

struct RawLU {
  const void* a;
  void* lu;
  int* pivots;
  int* info;      // contiguous
  const void* b;  // null for the identity
  void* x;
  void* sign;  // contiguous
  void* wide;  // a place for every element of this stage's result
  RawLayout a_layout, lu_layout, pivots_layout, b_layout, x_layout;
  int stage, left, adjoint;
  int conj_a, conj_lu, conj_b;
};

// LAPACK's, times a scale that keeps a sum from overflowing.
template <class Number>
TRIMAT_INLINE double magnitude(Number x, double scale) {
  if constexpr (kComplex<Number>)
    return scale * fabs(x.re) + scale * fabs(x.im);
  else
    return fabs(x);
}

// The first of the largest magnitudes in column[first : end]. Every thread of the block gets it.
TRIMAT_INLINE int find_pivot(const Wide* column, int first, int end) {
  extern __shared__ __align__(16) char memory[];
  int* const candidates = reinterpret_cast<int*>(memory);
  const auto better = [&](int best, int other) {
    const double scale = largest_part(column[best]) > 1 ? 0.5 : 1;
    const double own = magnitude(column[best], scale), its = magnitude(column[other], scale);
    return its > own || (its == own && other < best) ? other : best;
  };
  int best = first;
  for (int64 i = int64(first) + threadIdx.x; i < end; i += blockDim.x) best = better(best, i);
  candidates[threadIdx.x] = best;
  __syncthreads();
  best = first;
  for (int i = 0; i < blockDim.x && i < end - first; ++i) best = better(best, candidates[i]);
  __syncthreads();
  return best;
}

TRIMAT_INLINE void factor_matrices(const RawLU& p) {
  const int64 m = p.a_layout.rows, n = p.a_layout.cols;
  for (int64 matrix = blockIdx.x; matrix < p.a_layout.matrices(); matrix += gridDim.x) {
    const T* const a = static_cast<const T*>(p.a) + p.a_layout.start(matrix);
    T* const lu = static_cast<T*>(p.lu) + p.lu_layout.start(matrix);
    Wide* const w = static_cast<Wide*>(p.wide) + matrix * m * n;  // column-major
    for (int64 at = threadIdx.x; at < m * n; at += blockDim.x)
      w[at] = convert<Wide>(conjugate(a[p.a_layout.at(at % m, at / m)], p.conj_a));
    __syncthreads();
    int failure = 0;
    for (int64 k = 0; k < m && k < n; ++k) {
      const int row = find_pivot(w + k * m, k, m);
      if (threadIdx.x == 0) p.pivots[p.pivots_layout.start(matrix) + p.pivots_layout.at(0, k)] = row + 1;
      for (int64 j = threadIdx.x; j < n; j += blockDim.x) {
        const Wide upper = w[j * m + k];
        w[j * m + k] = w[j * m + row], w[j * m + row] = upper;
      }
      __syncthreads();
      const Wide pivot = w[k * m + k];
      if (!failure && convert<T>(pivot) == T{}) failure = k + 1;
      for (int64 i = k + 1 + threadIdx.x; i < m; i += blockDim.x) {
        if (pivot != Wide{}) w[k * m + i] = solves::quotient(w[k * m + i], pivot);
        for (int64 j = k + 1; j < n; ++j) w[j * m + i] -= w[k * m + i] * w[j * m + k];
      }
      __syncthreads();
    }
    for (int64 at = threadIdx.x; at < m * n; at += blockDim.x)
      lu[p.lu_layout.at(at % m, at / m)] = convert<T>(w[at]);
    if (threadIdx.x == 0) p.info[matrix] = failure;
  }
}

TRIMAT_INLINE void solve_system(const RawLU& p, int64 matrix, int64 system, Wide* wide, int64 step) {
  const int64 n = p.lu_layout.rows;
  const bool transposed = bool(p.left) == bool(p.adjoint);
  const T* const lu = static_cast<const T*>(p.lu) + p.lu_layout.start(matrix);
  const auto entry = [&](int64 i, int64 k) {
    const T stored = lu[transposed ? p.lu_layout.at(k, i) : p.lu_layout.at(i, k)];
    return convert<Wide>(conjugate(stored, p.conj_lu != p.adjoint));
  };
  const auto at = [&](const RawLayout& of, int64 i) {
    return of.start(matrix) + (p.left ? of.at(i, system) : of.at(system, i));
  };
  const auto x = [&](int64 i) -> Wide& { return wide[i * step]; };
  bool is_valid = true;
  const auto exchange = [&](int64 k) {
    const int64 row = int64(p.pivots[p.pivots_layout.start(matrix) + p.pivots_layout.at(0, k)]) - 1;
    if (row < 0 || row >= n) {
      is_valid = false;
      return;
    }
    const Wide own = x(k);
    x(k) = x(row), x(row) = own;
  };

  for (int64 i = 0; i < n; ++i)
    x(i) = p.b ? convert<Wide>(conjugate(static_cast<const T*>(p.b)[at(p.b_layout, i)], p.conj_b))
               : convert<Wide>(double(i == system));
  for (int64 k = 0; k < n && !transposed; ++k) exchange(k);
  for (int64 i = 0; i < n; ++i) {
    for (int64 k = 0; k < i; ++k) x(i) -= entry(i, k) * x(k);
    if (transposed) x(i) = solves::quotient(x(i), entry(i, i));
  }
  for (int64 i = n - 1; i >= 0; --i) {
    for (int64 k = i + 1; k < n; ++k) x(i) -= entry(i, k) * x(k);
    if (!transposed) x(i) = solves::quotient(x(i), entry(i, i));
  }
  for (int64 k = n - 1; k >= 0 && transposed; --k) exchange(k);
  for (int64 i = 0; i < n; ++i)
    static_cast<T*>(p.x)[at(p.x_layout, i)] = is_valid ? convert<T>(x(i)) : solves::not_a_number<T>();
}

TRIMAT_INLINE void multiply_pivots(const RawLU& p, int64 matrix) {
  Wide sign = convert<Wide>(1.0);
  double logarithm = 0;
  for (int64 k = 0; k < p.lu_layout.rows; ++k) {
    const T pivot = static_cast<const T*>(p.lu)[p.lu_layout.start(matrix) + p.lu_layout.at(k, k)];
    if (p.pivots[p.pivots_layout.start(matrix) + p.pivots_layout.at(0, k)] != k + 1) sign = -sign;
    sign *= solves::sign_of(pivot);
    logarithm += solves::log_magnitude(pivot);
  }
  static_cast<T*>(p.sign)[matrix] = sign == Wide{} ? T{} : convert<T>(sign);
  static_cast<RealPart<T>*>(p.x)[p.x_layout.start(matrix)] = logarithm;
}

extern "C" __global__ void trimat_solve_lu_reference(const __grid_constant__ RawLU p) {
  if (p.stage == kFactors) return factor_matrices(p);
  const int64 systems = p.left ? p.x_layout.cols : p.x_layout.rows, count = systems * p.x_layout.matrices();
  for (int64 index = int64(blockIdx.x) * blockDim.x + threadIdx.x; index < count;
       index += int64(gridDim.x) * blockDim.x) {
    if (p.stage == kSystems) {
      solve_system(p, index / systems, index % systems, static_cast<Wide*>(p.wide) + index, count);
    } else {
      multiply_pivots(p, index);
    }
  }
}

}  // namespace trimat
