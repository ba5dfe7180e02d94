// The naive reference: one thread per output element, float64 accumulation.
// It reads the call as it was made, and shares no description and no indexing with the kernels that it
// checks.
#include "tile/raw_layout.cuh"

namespace trimat {

struct RawProduct {
  const void *a, *b, *c;  // c may be null
  void* d;
  double alpha, alpha_imag, beta, beta_imag, fill;
  RawLayout a_layout, b_layout, c_layout, d_layout;
  int64 diagonal;
  int left;  // otherwise the product is b @ a
  int upper, unit, fills, triangular_a, triangular_d, mirrors, c_has_result_type;
  int triangular_b, b_upper;
  int summed;  // a and b have this many matrices for each one of d
  int conj_a, conj_b, conj_c, hermitian;

  TRIMAT_INLINE bool in_triangle(int64 row, int64 col) const {
    return upper ? col - row >= diagonal : col - row <= diagonal;
  }
};

template <class Sum>
TRIMAT_INLINE Sum scalar_as(double re, double im) {
  if constexpr (kComplex<Sum>) {
    return Sum{re, im};
  } else {
    return re;
  }
}

}  // namespace trimat

extern "C" __global__ void trimat_reference(const __grid_constant__ trimat::RawProduct p) {
  using namespace trimat;
  using In = Config::In;
  using Out = Config::Out;
  using Sum = Widest<In>;
  const int64 area = p.d_layout.rows * p.d_layout.cols, count = area * p.d_layout.matrices();
  for (int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x; i < count;
       i += int64(gridDim.x) * blockDim.x) {
    const int64 matrix = i / area, row = i % area / p.d_layout.cols, col = i % p.d_layout.cols;
    Out* d = static_cast<Out*>(p.d) + p.d_layout.start(matrix);
    if (p.triangular_d && !p.in_triangle(row, col)) {
      if (p.fills) d[p.d_layout.at(row, col)] = convert<Out>(p.fill);
      continue;
    }

    Sum sum{};
    for (int64 term = matrix * p.summed; term < (matrix + 1) * p.summed; ++term) {
      const In* a = static_cast<const In*>(p.a) + p.a_layout.start(term);
      const In* b = static_cast<const In*>(p.b) + p.b_layout.start(term);
      for (int64 k = 0; k < (p.left ? p.a_layout.cols : p.a_layout.rows); ++k) {
        const int64 a_row = p.left ? row : k, a_col = p.left ? k : col;
        if (p.triangular_a && !p.in_triangle(a_row, a_col)) continue;
        if (p.triangular_b && (p.b_upper ? k > col : k < col)) continue;
        const Sum factor =
            convert<Sum>(conjugate(b[p.left ? p.b_layout.at(k, col) : p.b_layout.at(row, k)], p.conj_b));
        const bool is_one = p.unit && a_row == a_col;
        sum = sum + (is_one ? convert<Sum>(1.0f)
                            : convert<Sum>(conjugate(a[p.a_layout.at(a_row, a_col)], p.conj_a))) *
                        factor;
      }
    }
    const bool is_real = p.hermitian && row == col;
    sum = scalar_as<Sum>(p.alpha, p.alpha_imag) * drop_imaginary(sum, is_real);
    if (p.c) {
      const int64 at = p.c_layout.start(matrix) + p.c_layout.at(row, col);
      const Sum c = p.c_has_result_type ? convert<Sum>(static_cast<const Out*>(p.c)[at])
                                        : convert<Sum>(static_cast<const In*>(p.c)[at]);
      sum = sum + scalar_as<Sum>(p.beta, p.beta_imag) * drop_imaginary(conjugate(c, p.conj_c), is_real);
    }
    sum = drop_imaginary(sum, is_real);
    d[p.d_layout.at(row, col)] = convert<Out>(sum);
    if (p.mirrors) d[p.d_layout.at(col, row)] = convert<Out>(conjugate(sum, p.hermitian && !is_real));
  }
}
