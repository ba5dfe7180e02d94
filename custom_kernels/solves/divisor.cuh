// Division by a triangle's diagonal, as a product with a reciprocal that is taken off the critical path.
#pragma once
#include "arch/complex.cuh"

namespace trimat::solves {

template <class T>
constexpr T kSmallestNormal = kSame<T, float> ? 0x1p-126 : 0x1p-1022;

// For any diagonal. The scale is 1 unless the reciprocal would overflow, or be subnormal and lose digits.
template <class T>
struct Divisor {
  using Real = RealPart<T>;
  Real scale;
  T reciprocal;

  static TRIMAT_INLINE bool is_tiny(T diagonal) { return largest_part(diagonal) < kSmallestNormal<Real>; }
  static TRIMAT_INLINE bool is_huge(T diagonal) { return largest_part(diagonal) > 1 / kSmallestNormal<Real>; }

  TRIMAT_INLINE explicit Divisor(T diagonal)
      : scale(is_tiny(diagonal)   ? Real(0x1p64)
              : is_huge(diagonal) ? Real(0x1p-64)
                                  : 1),
        reciprocal(reciprocal_of(diagonal * scale)) {}

  TRIMAT_INLINE T divide(T x) const { return x * scale * reciprocal; }
};

// x / y. A complex one overflows only where its magnitude does.
template <class T>
TRIMAT_INLINE T quotient(T x, T y) {
  if constexpr (kComplex<T>)
    return Divisor<T>(y).divide(x);
  else
    return x / y;
}

// For kernels that go on to `finish_in_plain_arithmetic`: where the reciprocal will not do, no product with
// this is finite.
template <class T>
TRIMAT_INLINE T reciprocal_or_infinity(T diagonal) {
  const T reciprocal = reciprocal_of(diagonal);
  return largest_part(reciprocal) < kSmallestNormal<RealPart<T>> ? T(__uint_as_float(0x7f800000))
                                                                 : reciprocal;
}

}  // namespace trimat::solves
