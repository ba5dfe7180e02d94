// The scalars of a Householder reflector I - tau * v * v.mT, as LAPACK's larfg chooses them.
//
// It takes a column with `alpha` on the diagonal and x below to `beta` and zeros. v is 1, then x * inverse.
#pragma once
#include "arch/roots.cuh"

namespace trimat::qr {

template <class T>
struct Reflector {
  T beta, tau, inverse;
  T slope;  // tau * inverse, which takes less time than `inverse`

  // `squares` is x . x. Their sum with the square of alpha must be a normal number.
  static TRIMAT_INLINE Reflector of(T alpha, T squares) {
    const T whole = fma(alpha, alpha, squares), estimate = rough_rsqrt(whole);
    const T error = fma(-whole * estimate, estimate, T(1));
    const T reciprocal =
        fma(estimate * error, sizeof(T) == 4 ? T(0.5) : fma(error, T(0.375), T(0.5)), estimate);
    const T rough = whole * reciprocal, norm = fma(fma(-rough, rough, whole), T(0.5) * reciprocal, rough);
    const T sign = alpha < 0 ? -1 : 1, size = fabs(alpha), ratio = size * reciprocal;
    const T tau = 1 + fma(fma(-ratio, norm, size), reciprocal, ratio);
    const T divisor = size + norm, first = rough_reciprocal(divisor), miss = fma(-divisor, first, T(1));
    const T inverse = fma(first, sizeof(T) == 4 ? miss : fma(miss, miss, miss), first);
    return {-sign * norm, tau, sign * inverse, sign * reciprocal};
  }
  static TRIMAT_INLINE Reflector of_nothing(T alpha) { return {alpha, 0, 0, 0}; }

  // The multiple of v that a column loses, from its entry beside alpha and its product with x.
  TRIMAT_INLINE T weight(T head, T product) const { return fma(slope, product, tau * head); }
};

// Whether a sum of products has neither overflowed nor lost digits to underflow. Zero may have.
template <class T>
TRIMAT_INLINE bool is_in_range(T sum) {
  return fabs(sum) > T(sizeof(T) == 4 ? 0x1p-90 : 0x1p-900) &&
         fabs(sum) < T(sizeof(T) == 4 ? 0x1p120 : 0x1p1000);
}
template <class T>
TRIMAT_INLINE bool can_be_squared(T alpha) {
  return fabs(alpha) < T(sizeof(T) == 4 ? 0x1p60 : 0x1p500);
}

// The greatest normal power of two up to a positive `size`, whose reciprocal is normal too.
template <class T>
struct Magnitude {
  T unit, reciprocal;

  static TRIMAT_INLINE Magnitude of(T size) {
    if constexpr (kSame<T, float>) {
      const int exponent = clamp<int>(__float_as_uint(size) >> 23 & 255, 1, 253);
      return {__int_as_float(exponent << 23), __int_as_float((254 - exponent) << 23)};
    } else {
      const int64 exponent = clamp(__double2hiint(size) >> 20 & 2047, 1, 2045);
      return {__longlong_as_double(exponent << 52), __longlong_as_double((2046 - exponent) << 52)};
    }
  }
};

}  // namespace trimat::qr
