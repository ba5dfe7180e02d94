// Reciprocals and reciprocal square roots with no branch, which would keep other work from running under
// their latency.
#pragma once
#include "arch/numeric.cuh"

namespace trimat {

// To 22 bits in float32, and 20 in float64. A subnormal counts as zero.
template <class T>
TRIMAT_INLINE T rough_rsqrt(T x) {
  T y;
  if constexpr (kSame<T, float>) asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  if constexpr (kSame<T, double>) asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(x));
  return y;
}

// To the same bits. Subnormal results are zero.
template <class T>
TRIMAT_INLINE T rough_reciprocal(T x) {
  T y;
  if constexpr (kSame<T, float>) asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  if constexpr (kSame<T, double>) asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(x));
  return y;
}

// To the last bit or so. It is NaN unless x is positive.
template <class T>
TRIMAT_INLINE T reciprocal_root(T x) {
  const T plain = rough_rsqrt(x), of_tiny = rough_rsqrt(x * T(0x1p64)) * T(0x1p32);
  const T estimate = x < T(0x1p-100) ? of_tiny : plain;
  // Inf times its estimate of zero would be NaN. A clamp is off the critical path, but slow in float64.
  if constexpr (kSame<T, float>) {
    return fma(T(0.5) * estimate, fma(-fminf(x, 0x1.fffffep127f) * estimate, estimate, T(1)), estimate);
  } else {
    const T error = fma(-x * estimate, estimate, T(1));
    const T better = fma(estimate * error, fma(error, T(0.375), T(0.5)), estimate);
    return plain == 0 ? 0 : better;
  }
}

}  // namespace trimat
