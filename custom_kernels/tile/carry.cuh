// Accumulators that wait in local memory, and long sums that are carried there (two-level accumulation).
#pragma once
#include "tile/band.cuh"

namespace trimat {

// A thread's accumulators, out of its registers. Unlike those, they can be indexed at run time.
// A kernel has one: with more than 1 KB of stack, its first launch would make the driver allocate memory.
template <class Sum, int kCount>
struct Parked {
  alignas(16) Sum memory[kCount];

  // Grids have one dimension. The compiler cannot know that, and so leaves the array in memory.
  TRIMAT_INLINE Sum* data() { return memory + 4 * opaque(blockIdx.y); }
  TRIMAT_INLINE Sum& operator[](int i) { return data()[i]; }

  TRIMAT_INLINE void put(const Sum (&x)[kCount]) {
    Sum* own = data();
#pragma unroll
    for (int i = 0; i < kCount; ++i) own[i] = x[i];
  }
  TRIMAT_INLINE void take(Sum (&x)[kCount]) {
    const Sum* own = data();
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = own[i];
  }
  // A true loop, since there are no registers to load all at once.
  template <int kInFlight>
  TRIMAT_INLINE void add_to(Sum (&x)[kCount]) {
#pragma unroll 1
    for (int first = 0; first < kCount; first += kInFlight) {
      const Sum* own = data() + first;
      Sum loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = own[i];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i / kInFlight * kInFlight == first) x[i] += loaded[i % kInFlight];
      }
    }
  }
};

// The same in registers, where there are enough.
template <class Sum, int kCount>
struct Held {
  Sum held[kCount];

  TRIMAT_INLINE void put(const Sum (&x)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) held[i] = x[i];
  }
  template <int>
  TRIMAT_INLINE void add_to(Sum (&x)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] += held[i];
  }
};

// Tensor cores truncate as they accumulate, so a sum of one sign loses about 6e-9 of itself with each term.
// They get at most so many terms in a row. The product engines have the most to carry, and do so less often.
[[maybe_unused]] constexpr int kLongestRun = 8192, kEngineRun = 12288;
// float64 rounds to nearest, but the errors of like terms add up all the same.
[[maybe_unused]] constexpr int kFloat64Run = 64;

// `multiply(run)` sets the sums to the products of a range of blocks of k. The runs are added as usual, by
// way of `carried`, which is `Parked` or `Held`.
template <int kBlockK, int kInFlight, int kRun = kEngineRun, class Sum, int kCount, class Carried,
          class Multiply>
TRIMAT_INLINE void sum_in_runs(Sum (&sums)[kCount], Carried& carried, const Range& blocks,
                               Multiply multiply) {
#pragma unroll 1
  for (int begin = blocks.begin;;) {
    const int end = begin + min(blocks.end - begin, kRun / kBlockK);
    multiply(Range{begin, end});
    if (rarely(end - blocks.begin > kRun / kBlockK)) carried.template add_to<kInFlight>(sums);
    if (!rarely(end < blocks.end)) return;
    carried.put(sums);
    begin = end;
  }
}

}  // namespace trimat
