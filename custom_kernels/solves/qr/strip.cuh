// A few columns of a matrix, over their whole height, in the registers of one block.
#pragma once
#include "arch/shared_memory.cuh"
#include "solves/system.cuh"
#include "tile/vector.cuh"

namespace trimat::qr {

enum Vectors { kNoVectors, kAlongColumns, kAlongRows };

// Which rows a thread has. A warp has consecutive ones, in slots of a vector for each lane. The slots are
// rotated so that row `pivot` lies in the first, since registers can be indexed only by constants.
template <class T, int kRows>
struct RowMap {
  static constexpr int kLength = Vector<T>::kLength, kSlots = kRows / kLength, kSlotRows = 32 * kLength;
  int tops[kSlots];

  TRIMAT_INLINE explicit RowMap(uint32 pivot) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int place = threadIdx.x / 32 * kSlots + (slot + pivot / kSlotRows) % kSlots;
      tops[slot] = place * kSlotRows + lane_index() * kLength;
    }
  }
  TRIMAT_INLINE int operator[](int i) const { return tops[i / kLength] + i % kLength; }
};

template <class T, int kRows, int kCols>
struct Strip {
  using Rows = RowMap<T, kRows>;
  static constexpr int kLength = Rows::kLength;
  T at[kCols][kRows];

  // Zeros stand for what lies outside `rows` x `cols`.
  TRIMAT_INLINE void load(const Rows& map, View<const T> from, int rows, int cols, int vectors) {
#pragma unroll
    for (int top = 0; top < kRows; top += kLength) {
      const T* corner = &from(map[top], 0);
      const int count = rows - map[top];
      if (vectors == kAlongColumns && count >= kLength) {
#pragma unroll
        for (int col = 0; col < kCols; ++col) {
          const auto x = col < cols ? *as_vector(corner + col * from.col_stride) : Vector<T>{};
#pragma unroll
          for (int i = 0; i < kLength; ++i) at[col][top + i] = x.at[i];
        }
      } else if (vectors == kAlongRows && cols == kCols) {
#pragma unroll
        for (int part = 0; part < kCols; ++part) {
          const int i = part / (kCols / kLength), left = part % (kCols / kLength) * kLength;
          const auto x = i < count ? *as_vector(corner + i * from.row_stride + left) : Vector<T>{};
#pragma unroll
          for (int j = 0; j < kLength; ++j) at[left + j][top + i] = x.at[j];
        }
      } else {
#pragma unroll
        for (int i = 0; i < kLength; ++i, corner += from.row_stride) {
          const T* entry = corner;
#pragma unroll
          for (int col = 0; col < kCols; ++col, entry += from.col_stride) {
            at[col][top + i] = 0;
            load_if((i < count) & (col < cols), entry, at[col][top + i]);
          }
        }
      }
    }
  }

  TRIMAT_INLINE void store(const Rows& map, View<T> to, int rows, int cols, int vectors) const {
#pragma unroll
    for (int top = 0; top < kRows; top += kLength) {
      T* corner = &to(map[top], 0);
      const int count = rows - map[top];
      if (vectors == kAlongColumns && count >= kLength) {
#pragma unroll
        for (int col = 0; col < kCols; ++col) {
          Vector<T> x;
#pragma unroll
          for (int i = 0; i < kLength; ++i) x.at[i] = at[col][top + i];
          if (col < cols) *reinterpret_cast<Vector<T>*>(corner + col * to.col_stride) = x;
        }
      } else if (count > 0) {
#pragma unroll
        for (int i = 0; i < kLength; ++i, corner += to.row_stride) {
          T* entry = corner;
#pragma unroll
          for (int col = 0; col < kCols; ++col, entry += to.col_stride)
            store_if((i < count) & (col < cols), entry, at[col][top + i]);
        }
      }
    }
  }

  // The thread's share of the products of x with the columns from `first` on. `sums` has the last kCount.
  template <int kCount>
  TRIMAT_INLINE void multiply(const T (&x)[kRows], int first, T (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const int col = kCols - kCount + j;
        sums[j] = col < first ? 0 : i ? fma(x[i], at[col][i], sums[j]) : x[i] * at[col][i];
      }
    }
  }

  // Takes a multiple of v from each column from `first` on. The lanes have the weights of the last kCount.
  template <int kCount>
  TRIMAT_INLINE void subtract(const T (&v)[kRows], int first, T weight) {
    T weights[kCols];
#pragma unroll
    for (int col = 0; col < kCols; ++col)
      if (col >= first) weights[col] = __shfl_sync(kAllLanes, weight, col - (kCols - kCount));
#pragma unroll
    for (int i = 0; i < kRows * kCols; ++i) {
      const int col = i / kRows, row = i % kRows;
      if (col >= first) at[col][row] = fma(-v[row], weights[col], at[col][row]);
    }
  }

 private:
  static TRIMAT_INLINE const Vector<T>* as_vector(const T* x) {
    return reinterpret_cast<const Vector<T>*>(x);
  }
};

}  // namespace trimat::qr
