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

  char* data;  // null if nothing reads them
  int pitch_bytes;
  uint32 offsets[kSlots], zeros;  // in bytes

  TRIMAT_INLINE Reflectors(const Rows& map, T* start, int pitch, int rows)
      : data(reinterpret_cast<char*>(start)),
        pitch_bytes(pitch * sizeof(T)),
        zeros(zeros_row<T>(rows) * sizeof(T)) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      offsets[slot] = opaque(min(uint32(map.tops[slot] * sizeof(T)), zeros));
  }

  TRIMAT_INLINE char* column(int index) const { return data + int64(index) * pitch_bytes; }

  TRIMAT_INLINE Part fetch(const char* column) const {
    column = opaque(column);
    Part part;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      load_vector_relaxed(reinterpret_cast<const T*>(column + offsets[slot]), part.v + slot * kLength);
    T end[kLength];
    load_vector_relaxed(reinterpret_cast<const T*>(column + zeros) + kLength, end);
    part.tau = end[0];
    return part;
  }

  TRIMAT_INLINE void publish(int index, const T (&v)[kRows], T tau) const {
    if (!data) return;
    char* const own = opaque(column(index));
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      store(offsets[slot] < zeros, own + offsets[slot], v + slot * kLength);
    const T end[kLength] = {threadIdx.x ? tau : 0};
    store(threadIdx.x < 2, own + (zeros + threadIdx.x * kVectorBytes), end);
  }

 private:
  // Is 0 only for +0.
  static TRIMAT_INLINE uint32 mark(T x) {
    if constexpr (kSame<T, float>) return __float_as_uint(x);
    if constexpr (kSame<T, double>) return __double2hiint(x) | uint32(__double_as_longlong(x));
  }
  // Rounding down changes nothing but the sign of +0.
  static TRIMAT_INLINE T marked(T x) {
    if constexpr (kSame<T, float>) return __fadd_rd(x, -0.0f);
    if constexpr (kSame<T, double>) return __dadd_rd(x, -0.0);
  }

  static TRIMAT_INLINE void store(bool wanted, char* at, const T* values) {
    T vector[kLength];
#pragma unroll
    for (int i = 0; i < kLength; ++i) vector[i] = marked(values[i]);
    store_vector_relaxed_if(wanted, reinterpret_cast<T*>(at), vector);
  }
};

}  // namespace trimat::qr
