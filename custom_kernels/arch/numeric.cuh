// Number types and conversions. They need no toolkit header, which keeps a first call's compile short.
#pragma once

#define TRIMAT_INLINE __device__ __forceinline__
#define TRIMAT_OFFSET(type, member) __INTADDR__(&((type*)0)->member)

namespace trimat {

using int64 = long long;
using uint64 = unsigned long long;
using uint32 = unsigned;
using uint16 = unsigned short;

[[maybe_unused]] constexpr uint32 kAllLanes = 0xffffffff;

struct Half {
  uint16 bits;
};
struct BFloat16 {
  uint16 bits;
};

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;
  Complex() = default;
  TRIMAT_INLINE constexpr Complex(T re, T im = 0) : re(re), im(im) {}
  TRIMAT_INLINE Complex operator+(Complex x) const { return {re + x.re, im + x.im}; }
  TRIMAT_INLINE Complex operator-(Complex x) const { return {re - x.re, im - x.im}; }
  TRIMAT_INLINE Complex operator-() const { return {-re, -im}; }
  TRIMAT_INLINE bool operator==(Complex x) const { return re == x.re && im == x.im; }
  TRIMAT_INLINE bool operator!=(Complex x) const { return re != x.re || im != x.im; }
  TRIMAT_INLINE Complex operator*(Complex x) const { return {re * x.re - im * x.im, re * x.im + im * x.re}; }
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kComplex = false;
template <class T>
constexpr bool kComplex<Complex<T>> = true;

template <bool kFirst, class A, class B>
struct Select {
  using Type = A;
};
template <class A, class B>
struct Select<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Either = typename Select<kFirst, A, B>::Type;

template <class T>
struct RealOf {
  using Type = T;
};
template <class T>
struct RealOf<Complex<T>> {
  using Type = T;
};
// The type of T's real part.
template <class T>
using RealPart = typename RealOf<T>::Type;

template <class T>
TRIMAT_INLINE T conjugate(T x, bool wanted = true) {
  if constexpr (kComplex<T>) x.im = wanted ? -x.im : x.im;
  return x;
}

template <class T>
TRIMAT_INLINE T drop_imaginary(T x, bool wanted = true) {
  if constexpr (kComplex<T>) x.im = wanted ? 0 : x.im;
  return x;
}

// The type in which products of T are added up, and the widest type of T's kind.
template <class T>
using Accumulator = Either<sizeof(T) == 2, float, T>;
template <class T>
using Widest = Either<kComplex<T>, Complex<double>, double>;

template <class T>
TRIMAT_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
TRIMAT_INLINE constexpr T clamp(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

TRIMAT_INLINE bool rarely(bool condition) { return __builtin_expect(condition, false); }

// The value, hidden from the optimiser, so that what follows from it is not hoisted into registers.
template <class T>
TRIMAT_INLINE T opaque(T x) {
  if constexpr (alignof(T) == 8) {
    static_assert(sizeof(T) == 8);
    asm volatile("" : "+l"(reinterpret_cast<uint64&>(x)));
  } else {
#pragma unroll
    for (int word = 0; word < sizeof(T) / 4; ++word)
      asm volatile("" : "+r"(reinterpret_cast<uint32*>(&x)[word]));
  }
  return x;
}

// Converts with one rounding, to nearest.
template <class To, class From>
TRIMAT_INLINE To convert(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kComplex<To> && kComplex<From>) {
    return {decltype(To::re)(x.re), decltype(To::re)(x.im)};
  } else if constexpr (kComplex<To>) {
    return {decltype(To::re)(x), 0};
  } else if constexpr (kSame<From, BFloat16>) {
    return convert<To>(__uint_as_float(uint32(x.bits) << 16));
  } else if constexpr (kSame<From, Half>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return convert<To>(wide);
  } else if constexpr (sizeof(To) == 2 && kSame<From, double>) {
    // Rounding to odd on the way keeps the second rounding exact.
    const float truncated = __double2float_rz(x);
    return convert<To>(__uint_as_float(__float_as_uint(truncated) | (double(truncated) != x)));
  } else if constexpr (kSame<To, Half>) {
    Half y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
  } else if constexpr (kSame<To, BFloat16>) {
    BFloat16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
  } else {
    return To(x);
  }
}

// Two values rounded to a 16-bit type, `first` in the low half.
template <class T>
TRIMAT_INLINE uint32 pack_pair(float first, float second) {
  static_assert(sizeof(T) == 2);
  uint32 pair;
  if constexpr (kSame<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class T>
TRIMAT_INLINE bool is_finite(T x) {
  if constexpr (kComplex<T>)
    return is_finite(x.re) && is_finite(x.im);
  else
    return fabs(x) < T(__uint_as_float(0x7f800000));
}

template <class T>
TRIMAT_INLINE bool is_nan(T x) {
  if constexpr (kComplex<T>)
    return is_nan(x.re) || is_nan(x.im);
  else
    return x != x;
}

// The pieces of `decompose_scaled` are 2**23 times too large, so that none is subnormal. This undoes it for
// their product.
[[maybe_unused]] constexpr float kUnscale = 0x1p-46f;

// x * 2**23 = high + low to 23 bits, both read as TF32; high*high + high*low + low*high is then a float32
// product. From 2**92 on, and for Inf, the pieces are not finite.
TRIMAT_INLINE void decompose_scaled(float x, uint32& high, uint32& low) {
  const float nearest = fmaf(x, 0x1p36f, -(x * 0x1.fffp35f));  // Veltkamp's rounding to 11 bits
  high = __float_as_uint(nearest), low = __float_as_uint(fmaf(x, 0x1p23f, -nearest));
}

// The same for two more instructions. `low` has one bit more than TF32 holds. Rounding that away from zero,
// as seen from x, makes up for the product of the low pieces, which is left out and is positive in a square.
TRIMAT_INLINE void decompose_rounded(float x, uint32& high, uint32& low) {
  decompose_scaled(x, high, low);
  low += (low ^ __float_as_uint(x) ^ 0x80000000) >> 19;
}

// Plain TF32: tensor cores would truncate.
TRIMAT_INLINE uint32 round_tf32(float x) {
  uint32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

}  // namespace trimat
