// A pivot as a factor of a determinant: its sign, which is 0 for 0, and the logarithm of its magnitude.
#pragma once
#include "arch/complex.cuh"

namespace trimat::solves {

// x over its largest part, so that its squares stay in range.
template <class T>
TRIMAT_INLINE Complex<double> near_one(Complex<T> x) {
  const double largest = largest_part(x);
  return convert<Complex<double>>(x) / (largest != 0 && is_finite(largest) ? largest : 1);
}

TRIMAT_INLINE double modulus(Complex<double> x) { return sqrt(x.re * x.re + x.im * x.im); }

template <class T>
TRIMAT_INLINE auto sign_of(T x) {
  if constexpr (kComplex<T>)
    return near_one(x) / (x == T{} ? 1 : modulus(near_one(x)));
  else
    return (x > 0) - (x < 0);
}

template <class T>
TRIMAT_INLINE double log_magnitude(T x) {
  if constexpr (kComplex<T>)
    return log(double(largest_part(x))) + log(modulus(near_one(x)));
  else
    return log(fabs(double(x)));
}

}  // namespace trimat::solves
