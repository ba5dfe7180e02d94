// The slow path of the substitutions on tensor cores, for the ends of the number range.
//
// Whatever the fast path cannot do (Inf, NaN, huge terms, an extreme diagonal) makes an entry Inf or NaN, and
// with it every later one of its system. So the finite entries are right and stay, and one thread does the
// rest of that system again.
#pragma once
#include "solves/divisor.cuh"
#include "solves/system.cuh"

namespace trimat::solves {

// The terms [first, last) of the kCount entries from `top` on, added up in two levels.
template <int kCount, class T>
TRIMAT_INLINE void add_terms(T (&sums)[kCount], const System<T>& system, View<T> x, int top, int end,
                             int first, int last) {
#pragma unroll 1
  for (; first < last; first += 32) {
    T parts[kCount] = {};
#pragma unroll 8
    for (int k = first; k < min(first + 32, last); ++k) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        parts[i] = fma(system.a(min(top + i, end - 1), k), system.stored(x(0, k)), parts[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += parts[i];
  }
}

// Solves for the entries [first, end) of one system. x holds those before, and b must still hold its own.
template <class T>
TRIMAT_INLINE void finish_in_plain_arithmetic(const System<T>& system, bool unit, int own, int first,
                                              int end) {
  constexpr int kAtOnce = 4;
  const View<T> x = system.x.from(own, 0);
  const int start = system.inverts ? own : 0;
  T latest = first > start ? x(0, first - 1) : T(0);
#pragma unroll 1
  for (; first < end && !is_nan(latest); first += kAtOnce) {
    T sums[kAtOnce] = {};
    add_terms(sums, system, x, first, end, start, first);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int entry = first + i;
      if (entry >= end) break;
      const T rest = system.right_hand_side(own, entry, true) - sums[i];
      latest = unit ? rest : quotient(rest, system.a(entry, entry));
      x(0, entry) = system.stored(latest);
#pragma unroll
      for (int j = i + 1; j < kAtOnce; ++j)
        sums[j] = fma(system.a(min(first + j, end - 1), entry), latest, sums[j]);
    }
  }
  // NaN is a term of all that follows.
#pragma unroll 4
  for (; first < end; ++first) x(0, first) = latest;
}

}  // namespace trimat::solves
