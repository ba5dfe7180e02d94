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
  using Real = RealPart<T>;
  using Parts = Block<Real>;  // of a block, in the order of memory
  static constexpr int kHalves = Block<T>::kHalves, kWarps = 8 / kHalves;
  // A warp passes on only those blocks of a triangle that reach its rows.
  static constexpr int kTriangleBlocks = 4 * (kWarps + 1) * 32, kSquareBlocks = 8 * kWarps * 32;

  Block<T>* own;  // the thread's first
  int count;

  static TRIMAT_INLINE Stream of_triangle(Block<T>* slot) {
    const int warp = Block<T>::first_row_of_warp() / Block<T>::kRows;
    return {slot + warp * (warp + 1) * (16 * kHalves) + threadIdx.x % 32, kHalves * warp + kHalves};
  }
  static TRIMAT_INLINE Stream of_square(Block<T>* slot) {
    return {slot + Block<T>::first_row_of_warp() / Block<T>::kRows * 8 * 32 + threadIdx.x % 32, 8};
  }
  TRIMAT_INLINE Stream only_if(bool wanted) const { return {own, wanted ? count : 0}; }

  TRIMAT_INLINE void clear() const {
    const Real zeros[kVector] = {};
#pragma unroll 1
    for (int i = 0; i < 4 * count; i += kVector) store_vector_relaxed_if(true, at(i / 4) + i % 4, zeros);
  }

  TRIMAT_INLINE void send(int index, Block<T> given) const {
    auto block = same_bits<Parts>(given);
#pragma unroll
    for (Real& value : block.values)
      value = from_bits(min(bits(value), ~Bits(1)) + 1);  // one NaN becomes another
#pragma unroll
    for (int i = 0; i < 4; i += kVector)
      store_vector_relaxed_if(index < count, at(index) + i, block.values + i);
  }

  // Starts a first look at a block, for `receive`. One beyond the thread's last stands for that.
  TRIMAT_INLINE Parts look(int index) const {
    Parts seen;
#pragma unroll
    for (int i = 0; i < 4; i += kVector) load_vector_relaxed(at(min(index, count - 1)) + i, seen.values + i);
    return seen;
  }

  TRIMAT_INLINE Block<T> receive(int index, Parts seen) const {
    const Real(&v)[4] = seen.values;
    while (!min(min(bits(v[0]), bits(v[1])), min(bits(v[2]), bits(v[3])))) seen = look(index);
    __syncwarp();
#pragma unroll
    for (Real& value : seen.values) value = from_bits(bits(value) - 1);
    return same_bits<Block<T>>(seen);
  }

 private:
  static constexpr int kVector = kVectorBytes / sizeof(Real);
  using Bits = Either<sizeof(Real) == 4, uint32, uint64>;

  TRIMAT_INLINE Real* at(int index) const { return reinterpret_cast<Real*>(own[32 * index].values); }
  template <class To, class From>
  static TRIMAT_INLINE To same_bits(From given) {
    To result;
    return memcpy(&result, &given, sizeof(To)), result;
  }
  static TRIMAT_INLINE Bits bits(Real value) { return same_bits<Bits>(value); }
  static TRIMAT_INLINE Real from_bits(Bits given) { return same_bits<Real>(given); }
};

}  // namespace trimat::solves
