// The arithmetic with which one kernel serves real and complex types alike.
#pragma once
#include "arch/numeric.cuh"

namespace trimat {

using ::fma;

template <class T>
TRIMAT_INLINE Complex<T> fma(Complex<T> a, Complex<T> b, Complex<T> c) {
  return {fma(-a.im, b.im, fma(a.re, b.re, c.re)), fma(a.im, b.re, fma(a.re, b.im, c.im))};
}
template <class T>
TRIMAT_INLINE Complex<T> fma(Complex<T> a, T b, Complex<T> c) {
  return {fma(a.re, b, c.re), fma(a.im, b, c.im)};
}

// A real factor takes half the work, and does not mix an infinite part into the other.
template <class T>
TRIMAT_INLINE Complex<T> operator*(Complex<T> a, RealPart<T> b) {
  return {a.re * b, a.im * b};
}
template <class T>
TRIMAT_INLINE Complex<T> operator/(Complex<T> a, RealPart<T> b) {
  return {a.re / b, a.im / b};
}

template <class T>
TRIMAT_INLINE Complex<T>& operator+=(Complex<T>& a, Complex<T> b) {
  return a = a + b;
}
template <class T>
TRIMAT_INLINE Complex<T>& operator-=(Complex<T>& a, Complex<T> b) {
  return a = a - b;
}
template <class T, class Factor>
TRIMAT_INLINE Complex<T>& operator*=(Complex<T>& a, Factor b) {
  return a = a * b;
}

// A sum of products that has the same bits whichever factor comes first, as both halves of a symmetric result
// must. For that, the two products of an imaginary part are added up apart.
template <class T>
struct CommutingSum {
  T sum = {};
  RealPart<T> other = 0;

  TRIMAT_INLINE void add(T x, T y) {
    if constexpr (kComplex<T>) {
      sum = {fma(-x.im, y.im, fma(x.re, y.re, sum.re)), fma(x.re, y.im, sum.im)};
      other = fma(x.im, y.re, other);
    } else {
      sum = fma(x, y, sum);
    }
  }

  TRIMAT_INLINE T total() const {
    if constexpr (kComplex<T>)
      return {sum.re, sum.im + other};
    else
      return sum;
  }
};

// A real type has no use for the second.
template <class T>
TRIMAT_INLINE T from_parts(double re, double im) {
  if constexpr (kComplex<T>)
    return T(re, im);
  else
    return re;
}

template <class T>
TRIMAT_INLINE RealPart<T> real_part(T x) {
  if constexpr (kComplex<T>)
    return x.re;
  else
    return x;
}

// The magnitude, to within a factor of sqrt(2). It cannot overflow.
template <class T>
TRIMAT_INLINE RealPart<T> largest_part(T x) {
  if constexpr (kComplex<T>)
    return fmax(fabs(x.re), fabs(x.im));
  else
    return fabs(x);
}

// 1 / x, by Smith's method, which squares nothing. It is accurate wherever x and the result are normal.
template <class T>
TRIMAT_INLINE T reciprocal_of(T x) {
  if constexpr (kComplex<T>) {
    using Real = RealPart<T>;
    const bool is_flat = fabs(x.re) >= fabs(x.im);
    const Real large = is_flat ? x.re : x.im, small = is_flat ? x.im : x.re;
    const Real ratio = small == 0 ? 0 : small / large, first = 1 / fma(small, ratio, large);
    return is_flat ? T{first, -ratio * first} : T{ratio * first, -first};
  } else {
    return 1 / x;
  }
}

}  // namespace trimat
