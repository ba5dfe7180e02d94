// What must come before CUTLASS's kernel headers.
#pragma once
#include <cuda/std/utility>
#include <cute/config.hpp>

// With this macro CuTe declares a std::tuple_size of its own, which clashes with that of CCCL 3.2 and newer.
// It serves only structured bindings of CuTe's tuples, and no plan has one.
#undef CUTE_STL_NAMESPACE_IS_CUDA_STD

#include <cutlass/blas3_types.h>
#include <cutlass/numeric_conversion.h>

#include "arch/numeric.cuh"

// The host half of CUTLASS's TRMM names std::swap, and NVRTC has no standard library.
namespace std {
using cuda::std::swap;
}

// A float32 as the two values of 3xTF32. CUTLASS's own loses the digits of tiny values, and truncates
// the high part, which biases sums of one sign. This one is scaled, which plan.cu undoes.
template <>
struct cutlass::NumericConverterFastF32<cutlass::FloatRoundStyle::round_toward_zero,
                                        cutlass::FloatRoundStyle::round_half_ulp_truncate> {
  TRIMAT_INLINE Array<tfloat32_t, 2> operator()(float x) const {
    trimat::uint32 high, low;
    trimat::decompose_rounded(x, high, low);
    Array<tfloat32_t, 2> parts;
    parts[0] = tfloat32_t::bitcast(high);
    parts[1] = tfloat32_t::bitcast(low);
    return parts;
  }
};
