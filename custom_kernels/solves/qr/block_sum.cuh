// Adds up a few numbers of each thread over a block, in a fixed order and with one barrier.
#pragma once
#include "solves/qr/strip.cuh"

namespace trimat::qr {

template <class T, int kCols, int kWarps>
struct BlockSum {
  // A stage has each warp's share of each sum, and a head for each column. Two take turns, so that a warp may
  // go on to the next sum while others read the last.
  static constexpr int kSumBytes = kWarps * sizeof(T), kHeads = kCols * kSumBytes;
  static constexpr int kStageBytes = kHeads + kCols * sizeof(T);
  uint32 last, next;

  // The zeros stay for the warps that the block does not have.
  TRIMAT_INLINE explicit BlockSum(char* shared)
      : last(opaque(shared_address(shared))), next(last + kStageBytes) {
    for (int i = threadIdx.x; i < 2 * kStageBytes / 4; i += blockDim.x) store_shared(last + 4 * i, 0.0f);
    __syncthreads();
  }

  // A head travels with the next sum, from the one thread that has it.
  TRIMAT_INLINE void send_head(bool has_it, int col, T head) const {
    store_shared_if(has_it, next + kHeads + col * sizeof(T), head);
  }
  TRIMAT_INLINE T head(int col) const { return load_shared<T>(last + kHeads + col * sizeof(T)); }

  // Gives each lane the total of `values[lane % kCount]`.
  template <int kCount>
  TRIMAT_INLINE T add(T (&values)[kCount]) {
    const int lane = lane_index();
    fold<kCount / 2>(values, lane);
    T own = values[0];
#pragma unroll
    for (int distance = kCount; distance < 32; distance *= 2)
      own += __shfl_xor_sync(kAllLanes, own, distance);
    const uint32 stage = next, shares = stage + lane % kCount * kSumBytes;
    next = last, last = stage;
    store_shared_if(lane < kCount, shares + threadIdx.x / 32 * sizeof(T), own);
    __syncthreads();
    return tree<kWarps>(shares);
  }

 private:
  // Two lanes swap halves of their values, so that each level takes half the shuffles of the one before.
  template <int kHalf>
  static TRIMAT_INLINE void fold(T* values, int lane) {
    if constexpr (kHalf > 0) {
      const bool is_upper = lane & kHalf;
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        const T low = values[i], high = values[i + kHalf];
        values[i] = (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, kHalf);
      }
      fold<kHalf / 2>(values, lane);
    }
  }

  template <int kCount>
  static TRIMAT_INLINE T tree(uint32 terms) {
    if constexpr (kCount > Vector<T>::kLength) {
      return tree<kCount / 2>(terms) + tree<kCount / 2>(terms + kCount / 2 * sizeof(T));
    } else {
      const uint4 bits = load_shared<uint4>(terms);
      Vector<T> x;
      memcpy(&x, &bits, kVectorBytes);
      if constexpr (kCount == 2) return x.at[0] + x.at[1];
      if constexpr (kCount == 4) return (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]);
    }
  }
};

}  // namespace trimat::qr
