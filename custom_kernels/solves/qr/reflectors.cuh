// Reflectors written out with their ones and zeros, as the jobs of panel.cu pass them on and products read
// them.
//
// Each is a column of whole vectors. A vector of zeros follows, which stands for all further rows, and then
// tau. The memory starts as +0, and a zero is written as -0. So each word tells by itself that it has
// arrived, and a handoff needs neither a fence nor a flag.
#pragma once
#include "arch/signals.cuh"
#include "solves/qr/strip.cuh"

namespace trimat::qr {

// The place of the vector of zeros, and that of tau.
template <class T>
TRIMAT_INLINE int zeros_row(int rows) {
  return ceil_div(rows, Vector<T>::kLength) * Vector<T>::kLength;
}
template <class T>
TRIMAT_INLINE int tau_row(int rows) {
  return zeros_row<T>(rows) + Vector<T>::kLength;
}

template <class T, int kRows>
struct Reflectors {
  using Rows = RowMap<T, kRows>;
  static constexpr int kLength = Rows::kLength, kSlots = Rows::kSlots;

  // A thread's part of one.
  struct Part {
    T v[kRows];
    T tau;

    TRIMAT_INLINE bool has_arrived() const {
      uint32 least = mark(tau);
#pragma unroll
      for (int i = 0; i < kRows; ++i) least = min(least, mark(v[i]));
      return least;
    }
  };

  T* data;
  int64 pitch;
  int zeros;

  TRIMAT_INLINE Part fetch(const Rows& map, int index) const {
    T* const column = opaque(data + index * pitch);
    Part part;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      load_vector_relaxed(column + uint32(min(map.tops[slot], zeros)), part.v + slot * kLength);
    T end[kLength];
    load_vector_relaxed(column + uint32(zeros + kLength), end);
    part.tau = end[0];
    return part;
  }

  TRIMAT_INLINE void publish(const Rows& map, int index, const T (&v)[kRows], T tau) const {
    T* const column = opaque(data + index * pitch);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      store(data && map.tops[slot] < zeros, column + uint32(map.tops[slot]), v + slot * kLength);
    const T end[kLength] = {threadIdx.x ? tau : 0};
    store(data && threadIdx.x < 2, column + zeros + threadIdx.x * kLength, end);
  }

 private:
  // The word with the sign. A double too small to show there is written as zero.
  static TRIMAT_INLINE uint32 mark(T x) {
    if constexpr (kSame<T, float>) return __float_as_uint(x);
    if constexpr (kSame<T, double>) return __double2hiint(x);
  }

  static TRIMAT_INLINE void store(bool wanted, T* at, const T* values) {
    T marked[kLength];
#pragma unroll
    for (int i = 0; i < kLength; ++i) marked[i] = mark(values[i]) ? values[i] : -T(0);
    store_vector_relaxed_if(wanted, at, marked);
  }
};

}  // namespace trimat::qr
