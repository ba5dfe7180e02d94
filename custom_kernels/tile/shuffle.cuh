// Passes sums of any type between the lanes of a warp.
#pragma once
#include "arch/compensated.cuh"

namespace trimat {

// The value of that lane among each `width`. All lanes must call it.
template <class T>
TRIMAT_INLINE T from_lane(T x, int lane, int width = 32) {
  if constexpr (kComplex<T>) {
    return {from_lane(x.re, lane, width), from_lane(x.im, lane, width)};
  } else {
    return __shfl_sync(kAllLanes, x, lane, width);
  }
}

// The value of the lane whose number differs in the bits of `distance`. All lanes must call it.
template <class T>
TRIMAT_INLINE T from_partner_lane(T x, int distance) {
  if constexpr (kComplex<T>) {
    return {from_partner_lane(x.re, distance), from_partner_lane(x.im, distance)};
  } else {
    return __shfl_xor_sync(kAllLanes, x, distance);
  }
}

template <class T>
TRIMAT_INLINE Compensated<T> from_partner_lane(Compensated<T> x, int distance) {
  return Compensated<T>(from_partner_lane(x.sum, distance), from_partner_lane(x.lost, distance));
}

}  // namespace trimat
