// Passes a tile on while it is being finished, eight columns at a time, to any number of jobs.
//
// Its slot starts as zeros and is written once, with bits that are never zero. So each element tells by
// itself that it has arrived, and needs no fence.
#pragma once
#include "arch/signals.cuh"
#include "solves/block.cuh"

namespace trimat::solves {

template <class T>
struct Stream {
  // A warp passes on only those blocks of a triangle that reach its rows.
  static constexpr int kTriangleBlocks = 20 * 32, kSquareBlocks = 32 * 32;

  Block<T>* own;  // the thread's first
  int count;

  static TRIMAT_INLINE Stream of_triangle(Block<T>* slot) {
    const int warp = first_row_of_warp() / 16;
    return {slot + warp * (warp + 1) * 32 + threadIdx.x % 32, 2 * warp + 2};
  }
  static TRIMAT_INLINE Stream of_square(Block<T>* slot) {
    return {slot + first_row_of_warp() / 16 * 8 * 32 + threadIdx.x % 32, 8};
  }
  TRIMAT_INLINE Stream only_if(bool wanted) const { return {own, wanted ? count : 0}; }

  TRIMAT_INLINE void clear() const {
    const T zeros[kVector] = {};
#pragma unroll 1
    for (int i = 0; i < 4 * count; i += kVector) store_vector_relaxed_if(true, at(i / 4) + i % 4, zeros);
  }

  TRIMAT_INLINE void send(int index, Block<T> block) const {
#pragma unroll
    for (T& value : block.values)
      value = from_bits(min(bits(value), ~Bits(1)) + 1);  // one NaN becomes another
#pragma unroll
    for (int i = 0; i < 4; i += kVector)
      store_vector_relaxed_if(index < count, at(index) + i, block.values + i);
  }

  // Starts a first look at a block, for `receive`. One beyond the thread's last stands for that.
  TRIMAT_INLINE Block<T> look(int index) const {
    Block<T> seen;
#pragma unroll
    for (int i = 0; i < 4; i += kVector) load_vector_relaxed(at(min(index, count - 1)) + i, seen.values + i);
    return seen;
  }

  TRIMAT_INLINE Block<T> receive(int index, Block<T> seen) const {
    const T(&v)[4] = seen.values;
    while (!min(min(bits(v[0]), bits(v[1])), min(bits(v[2]), bits(v[3])))) seen = look(index);
    __syncwarp();
#pragma unroll
    for (T& value : seen.values) value = from_bits(bits(value) - 1);
    return seen;
  }

 private:
  static constexpr int kVector = kVectorBytes / sizeof(T);
  using Bits = Either<sizeof(T) == 4, uint32, uint64>;

  TRIMAT_INLINE T* at(int index) const { return own[32 * index].values; }
  static TRIMAT_INLINE Bits bits(T value) {
    Bits result;
    return memcpy(&result, &value, sizeof(T)), result;
  }
  static TRIMAT_INLINE T from_bits(Bits given) {
    T result;
    return memcpy(&result, &given, sizeof(T)), result;
  }
};

}  // namespace trimat::solves
