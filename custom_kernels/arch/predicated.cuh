// Accesses to memory under a predicate. Written as `if`, each would become a branch of its own.
#pragma once
#include "arch/numeric.cuh"

namespace trimat {

#define TRIMAT_STORE_IF(type, values, ...)                                                    \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global." type " [%1], " values \
               ";\n}" ::"r"(int(wanted)),                                                     \
               "l"(at), __VA_ARGS__)

template <class T>
TRIMAT_INLINE void store_if(bool wanted, void* at, T x) {
  if constexpr (sizeof(T) == 2) TRIMAT_STORE_IF("b16", "%2", "h"(x.bits));
  if constexpr (kSame<T, uint32>) TRIMAT_STORE_IF("b32", "%2", "r"(x));
  if constexpr (kSame<T, uint4>)
    TRIMAT_STORE_IF("v4.b32", "{%2, %3, %4, %5}", "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
  if constexpr (kSame<T, float>) TRIMAT_STORE_IF("f32", "%2", "f"(x));
  if constexpr (kSame<T, double>) TRIMAT_STORE_IF("f64", "%2", "d"(x));
  if constexpr (kSame<T, Complex<float>>) TRIMAT_STORE_IF("v2.f32", "{%2, %3}", "f"(x.re), "f"(x.im));
  if constexpr (kSame<T, Complex<double>>) TRIMAT_STORE_IF("v2.f64", "{%2, %3}", "d"(x.re), "d"(x.im));
}

// For results too large for L2: it evicts them first, and so keeps the operands.
TRIMAT_INLINE void stream_if(bool wanted, void* at, uint4 x) {
  TRIMAT_STORE_IF("cs.v4.b32", "{%2, %3, %4, %5}", "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}

template <class T>
TRIMAT_INLINE void store_pair_if(bool wanted, void* at, T x, T y) {
  if constexpr (kSame<T, float>) TRIMAT_STORE_IF("v2.f32", "{%2, %3}", "f"(x), "f"(y));
  if constexpr (kSame<T, double>) TRIMAT_STORE_IF("v2.f64", "{%2, %3}", "d"(x), "d"(y));
  if constexpr (kSame<T, Complex<float>>)
    TRIMAT_STORE_IF("v4.f32", "{%2, %3, %4, %5}", "f"(x.re), "f"(x.im), "f"(y.re), "f"(y.im));
}

#define TRIMAT_LOAD_IF(type, value)                                                          \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p ld.global." type " %0, [%2];\n}" \
               : value                                                                       \
               : "r"(int(wanted)), "l"(at))

#define TRIMAT_LOAD_PARTS_IF(type, constraint)                                                        \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.global.v2." type " {%0, %1}, [%3];\n}" \
               : constraint(x.re), constraint(x.im)                                                   \
               : "r"(int(wanted)), "l"(at))

template <class T>
TRIMAT_INLINE void load_if(bool wanted, const T* at, T& x) {
  if constexpr (sizeof(T) == 2) TRIMAT_LOAD_IF("b16", "+h"(x.bits));
  if constexpr (kSame<T, float>) TRIMAT_LOAD_IF("f32", "+f"(x));
  if constexpr (kSame<T, double>) TRIMAT_LOAD_IF("f64", "+d"(x));
  if constexpr (kSame<T, Complex<float>>) TRIMAT_LOAD_PARTS_IF("f32", "+f");
  if constexpr (kSame<T, Complex<double>>) TRIMAT_LOAD_PARTS_IF("f64", "+d");
}

#define TRIMAT_STORE_SHARED_IF(type, value)                                  \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.shared." type \
               " [%1], %2;\n}" ::"r"(int(wanted)),                           \
               "r"(at), value                                                \
               : "memory")

template <class T>
TRIMAT_INLINE void store_shared_if(bool wanted, uint32 at, T x) {
  if constexpr (sizeof(T) == 2) TRIMAT_STORE_SHARED_IF("b16", "h"(x.bits));
  if constexpr (kSame<T, float>) TRIMAT_STORE_SHARED_IF("f32", "f"(x));
  if constexpr (kSame<T, double>) TRIMAT_STORE_SHARED_IF("f64", "d"(x));
}

#undef TRIMAT_STORE_SHARED_IF
#undef TRIMAT_STORE_IF
#undef TRIMAT_LOAD_IF
#undef TRIMAT_LOAD_PARTS_IF

}  // namespace trimat
