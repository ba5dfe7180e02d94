// The naive references, in double precision: a thread for each system, and a block for each factorization.
// They read the call as it was made, and share no description and no indexing with the kernels that they
// check.
#include "solves/divisor.cuh"
#include "tile/raw_layout.cuh"

namespace trimat {

struct RawSolve {
  const void* a;
  const void* b;  // null for the identity
  void* x;
  int* info;   // only for a factorization. It is contiguous.
  void* wide;  // a place for every element of x
  double alpha, alpha_imag;
  RawLayout a_layout, b_layout, x_layout;
  int left, upper, unit;
  int with_factor;  // whether the matrix is a Cholesky factor, which takes two passes
  int a_is_conjugate, b_is_conjugate;
};

using Wide = Widest<Config::In>;

// Solves with the triangle of a, or with its transpose, which for a factor is the adjoint. Entries of x are
// `step` apart.
template <class In>
TRIMAT_INLINE void substitute(const RawSolve& p, const In* a, bool transposed, Wide* x, int64 step) {
  const int64 n = p.a_layout.rows;
  const auto entry = [&](int64 i, int64 k) {
    const In given = a[transposed ? p.a_layout.at(k, i) : p.a_layout.at(i, k)];
    return conjugate(convert<Wide>(given), p.a_is_conjugate != (transposed && p.with_factor));
  };
  const bool backwards = bool(p.upper) != transposed;
  for (int64 turn = 0; turn < n; ++turn) {
    const int64 i = backwards ? n - 1 - turn : turn;
    Wide rest = x[i * step];
    for (int64 k = backwards ? i + 1 : 0; k < (backwards ? n : i); ++k) rest -= entry(i, k) * x[k * step];
    x[i * step] = p.unit ? rest : solves::quotient(rest, entry(i, i));
  }
}

template <class In, class Out>
TRIMAT_INLINE void solve_systems(const RawSolve& p) {
  const int64 n = p.a_layout.rows, systems = p.left ? p.x_layout.cols : p.x_layout.rows;
  const int64 count = systems * p.x_layout.matrices();
  for (int64 index = int64(blockIdx.x) * blockDim.x + threadIdx.x; index < count;
       index += int64(gridDim.x) * blockDim.x) {
    const int64 matrix = index / systems, system = index % systems;
    const auto at = [&](const RawLayout& x, int64 i, int64 j) {
      return x.start(matrix) + (p.left ? x.at(i, j) : x.at(j, i));
    };
    const In* const a = static_cast<const In*>(p.a) + p.a_layout.start(matrix);
    const In* const b = static_cast<const In*>(p.b);
    Wide* const x = static_cast<Wide*>(p.wide) + index;
    for (int64 i = 0; i < n; ++i)
      x[i * count] = b ? from_parts<Wide>(p.alpha, p.alpha_imag) *
                             conjugate(convert<Wide>(b[at(p.b_layout, i, system)]), p.b_is_conjugate)
                       : Wide(i == system);
    substitute(p, a, p.with_factor ? p.upper : !p.left, x, count);
    if (p.with_factor) substitute(p, a, !p.upper, x, count);

    Out* const result = static_cast<Out*>(p.x);
    const bool is_hermitian = !p.b && p.with_factor, is_triangle = !p.b && !p.with_factor;
    for (int64 i = is_hermitian ? system : 0; i < n; ++i) {
      const bool is_zero = is_triangle && (p.upper ? i > system : i < system);
      const Wide value = is_zero ? Wide(0) : drop_imaginary(x[i * count], is_hermitian && i == system);
      if (is_hermitian) result[at(p.x_layout, system, i)] = convert<Out>(conjugate(value));
      result[at(p.x_layout, i, system)] = convert<Out>(value);
    }
  }
}

template <class In, class Out>
TRIMAT_INLINE void factor_matrices(const RawSolve& p) {
  const int64 n = p.a_layout.rows;
  for (int64 matrix = blockIdx.x; matrix < p.x_layout.matrices(); matrix += gridDim.x) {
    const auto at = [&](const RawLayout& x, int64 i, int64 j) {
      return x.start(matrix) + (p.upper ? x.at(j, i) : x.at(i, j));
    };
    const auto l = [&](int64 i, int64 j) -> Wide& {
      return static_cast<Wide*>(p.wide)[(matrix * n + j) * n + i];
    };
    const auto rest = [&](int64 i, int64 j) {
      Wide sum =
          conjugate(convert<Wide>(static_cast<const In*>(p.a)[at(p.a_layout, i, j)]), p.a_is_conjugate);
      for (int64 k = 0; k < j; ++k) sum -= l(i, k) * conjugate(l(j, k));
      return sum;
    };
    int failure = 0;
    for (int64 j = 0; j < n; ++j) {
      const double pivot = real_part(rest(j, j)), root = sqrt(pivot);
      if (!failure && !(pivot > 0)) failure = j + 1;
      __syncthreads();  // x may be a, whose pivot all threads must have read
      for (int64 i = threadIdx.x; i < n; i += blockDim.x) {
        l(i, j) = i < j ? Wide(0) : i == j ? Wide(root) : rest(i, j) / root;
        static_cast<Out*>(p.x)[at(p.x_layout, i, j)] = convert<Out>(l(i, j));
      }
      __syncthreads();
    }
    if (threadIdx.x == 0) p.info[matrix] = failure;
  }
}

extern "C" __global__ void trimat_solve_reference(const __grid_constant__ RawSolve p) {
  if (p.info) {
    factor_matrices<Config::In, Config::Out>(p);
  } else {
    solve_systems<Config::In, Config::Out>(p);
  }
}

}  // namespace trimat
