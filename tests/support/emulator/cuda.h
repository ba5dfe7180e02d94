// CUDA's keywords, types and built-in functions, for g++.
#pragma once
#include "runtime.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
// g++ would call even these, where it does not optimise.
#define HOST_INLINE inline __attribute__((always_inline))

using size_t = __SIZE_TYPE__;
struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
struct float4 {
  float x, y, z, w;
};

#define HOST_UNARY(name)                                                \
  HOST_INLINE float name##f(float x) { return __builtin_##name##f(x); } \
  HOST_INLINE float name(float x) { return __builtin_##name##f(x); }    \
  HOST_INLINE double name(double x) { return __builtin_##name(x); }
#define HOST_BINARY(name)                                                           \
  HOST_INLINE float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  HOST_INLINE float name(float x, float y) { return __builtin_##name##f(x, y); }    \
  HOST_INLINE double name(double x, double y) { return __builtin_##name(x, y); }
HOST_UNARY(exp)
HOST_UNARY(exp2)
HOST_UNARY(fabs)
HOST_UNARY(floor)
HOST_UNARY(log)
HOST_UNARY(log2)
HOST_UNARY(sqrt)
HOST_UNARY(tanh)
HOST_BINARY(copysign)
HOST_BINARY(fmax)
HOST_BINARY(fmin)
HOST_INLINE float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
HOST_INLINE float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
HOST_INLINE double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
HOST_INLINE float __fdividef(float x, float y) { return x / y; }
// Only for exact sums, where rounding down makes a zero negative.
#define __fadd_rd(x, y) ((x) + (y) == 0 ? -0.0f : (x) + (y))
#define __dadd_rd __fadd_rd
HOST_INLINE double __dmul_rn(double x, double y) { return x * y; }

template <class A, class B>
HOST_INLINE constexpr auto min(A a, B b) {
  return b < a ? b : a;
}
template <class A, class B>
HOST_INLINE constexpr auto max(A a, B b) {
  return a < b ? b : a;
}

#define __uint_as_float(x) __builtin_bit_cast(float, static_cast<unsigned>(x))
#define __int_as_float(x) __builtin_bit_cast(float, static_cast<int>(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, static_cast<float>(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, static_cast<double>(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, static_cast<long long>(x))
#define __double2hiint(x) int(__double_as_longlong(x) >> 32)
#define __double2float_rz host::truncate
#define memcpy __builtin_memcpy
#define llabs __builtin_llabs
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __popc __builtin_popcount
#define __ldg(pointer) (*(pointer))
#define __ldca __ldg
#define __ldcg __ldg

inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (size_t(high) << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (size_t(high) << 32 | low) >> shift % 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i)
    chosen |= ((size_t(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return chosen;
}

HOST_INLINE unsigned __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const char*>(pointer) - host::memory + host::kFirstAddress;
}
HOST_INLINE void* __cvta_shared_to_generic(unsigned address) {
  return host::memory + (address - host::kFirstAddress);
}

inline unsigned atomicAdd(unsigned* word, unsigned x) { return (*word += x) - x; }
inline int atomicExch(int* word, int x) {
  const int old = *word;
  return *word = x, old;
}
inline int atomicMin(int* word, int x) {
  const int old = *word;
  return *word = min(old, x), old;
}

#define __syncthreads() host::sync_block(__LINE__)
#define __syncthreads_count host::count_in_block
#define __syncthreads_or(vote) bool(host::count_in_block(vote))
#define __syncwarp host::sync_warp
HOST_INLINE unsigned __ballot_sync(unsigned, bool vote) { return host::ballot(vote); }
HOST_INLINE bool __any_sync(unsigned, bool vote) { return host::ballot(vote); }
template <class T>
T __reduce_max_sync(unsigned, T x) {
  return host::largest_in_warp(x);
}
template <class T>
T __reduce_min_sync(unsigned, T x) {
  return -host::largest_in_warp(-static_cast<long long>(x));
}

template <class T>
T __shfl_sync(unsigned, T x, int lane, int width = 32) {
  static_assert(sizeof(T) <= 8);
  union {
    unsigned long long bits;
    T value;
  } word{.value = x};
  word.bits = host::shuffle(word.bits, threadIdx.x % 32 / width * width + lane % width);
  return word.value;
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T x, int distance) {
  return __shfl_sync(lanes, x, threadIdx.x % 32 ^ distance);
}

namespace host {

template <int... kIndices>
struct Indices {};

template <class... Parameters, int... kIndices>
void call(void (*kernel)(Parameters...), void** parameters, Indices<kIndices...>) {
  kernel(*static_cast<Parameters*>(parameters[kIndices])...);
}
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** parameters) {
  call(kernel, parameters, Indices<__integer_pack(sizeof...(Parameters))...>{});
}

}  // namespace host

// Comes after the kernel, and defines the function that Python calls.
#define HOST_ENTRY(entry)                                                                               \
  extern "C" __attribute__((visibility("default"))) int launch(void** parameters, unsigned blocks,      \
                                                               unsigned threads, unsigned shared_bytes, \
                                                               unsigned cluster, unsigned resident) {   \
    alignas(1024) static char arena[host::kArenaBytes];                                                 \
    const auto kernel = [](void** parameters) { host::call(entry, parameters); };                       \
    return host::run({kernel, parameters, arena, blocks, threads, shared_bytes, cluster, resident});    \
  }
