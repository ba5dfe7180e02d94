// LAPACK's pivots: step k exchanges rows k and pivots[k] - 1.
#pragma once
#include "arch/numeric.cuh"

namespace trimat::solves {

// Where the row at `place` is on the other side of one exchange.
TRIMAT_INLINE int across_exchange(int place, int step, int partner) {
  return place == step ? partner : place == partner ? step : place;
}

// A caller's pivots may be anything. One that names no row turns its matrix's result into this.
template <class T>
TRIMAT_INLINE T not_a_number() {
  if constexpr (kComplex<T>)
    return {not_a_number<RealPart<T>>(), not_a_number<RealPart<T>>()};
  else
    return T(__uint_as_float(0x7fc00000));
}

}  // namespace trimat::solves
