// The matrices of several tensors, and the 16-bit stack in which they are orthogonalised.
#pragma once
#include "arch/dependent_launch.cuh"

namespace trimat::optim {

[[maybe_unused]] constexpr int kMostTensors = 32;  // of one launch
constexpr int kThreads = 256;
constexpr int kAccesses = 4;                      // that a thread has in flight, to each array
constexpr int kChunk = 4 * kAccesses * kThreads;  // the elements of a stacked matrix that one block takes

struct Steps {
  int64 matrix, row, col;
};

// A stacked matrix is row-major, and has zeros from `rows` and `cols` on.
struct StackShape {
  uint32 matrices;  // of each tensor
  uint32 rows, cols, padded_rows, padded_cols;
  uint32 chunks;  // of each matrix
};

template <class T, int kWidth>
struct alignas(kWidth * sizeof(T) < 16 ? kWidth * sizeof(T) : 16) Run {
  T x[kWidth];
};

// Where one run of a thread lies.
struct Place {
  uint32 row, col;
  bool in_stack, in_tensor;

  template <int kWidth, class T>
  TRIMAT_INLINE Run<T, kWidth>& of(T* matrix, const Steps& steps) const {
    return *reinterpret_cast<Run<T, kWidth>*>(matrix + row * steps.row + col * steps.col);
  }
};

// A block's part of one matrix, in runs of kWidth neighbours. Runs above 1 need aligned, contiguous rows.
template <int kWidth>
struct Chunk {
  static constexpr int kRuns = kChunk / kThreads / kWidth;  // of each thread

  const StackShape& shape;
  uint32 stacked = blockIdx.x / shape.chunks;
  uint32 tensor = stacked / shape.matrices;
  uint64 first = uint64(blockIdx.x % shape.chunks) * kChunk;
  uint32 top = first / shape.padded_cols;
  uint32 left = first - uint64(top) * shape.padded_cols;

  template <class T>
  TRIMAT_INLINE T* matrix(void* const (&tensors)[kMostTensors], const Steps& steps) const {
    return static_cast<T*>(tensors[tensor]) + stacked % shape.matrices * steps.matrix;
  }

  template <class T>
  TRIMAT_INLINE Run<T, kWidth>& in_stack(void* stack, int run) const {
    T* start = static_cast<T*>(stack) + uint64(stacked) * shape.padded_rows * shape.padded_cols + first;
    return reinterpret_cast<Run<T, kWidth>*>(start)[run * kThreads + threadIdx.x];
  }

  TRIMAT_INLINE Place place(int run) const {
    const uint32 index = left + (run * kThreads + threadIdx.x) * kWidth;
    const uint32 row = top + index / shape.padded_cols, col = index % shape.padded_cols;
    return {row, col, row < shape.padded_rows, row < shape.rows && col < shape.cols};
  }

  // Calls visit(run, values) for this thread's runs of the one tensor of a launch, with zeros beyond it.
  template <class T, class Visit>
  TRIMAT_INLINE void read(T* source, const Steps& steps, Visit visit) const {
#pragma unroll 1
    for (int run = 0; run < kRuns; run += kAccesses) {
      Run<T, kWidth> values[kAccesses] = {};
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) {
        if (const Place at = place(run + i); at.in_tensor)
          values[i] = at.of<kWidth>(source + stacked * steps.matrix, steps);
      }
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) visit(run + i, values[i]);
    }
  }
};

// Blue's three sums, one of which is in range. Some cards are too slow at float64 to use it for each term.
struct SumOfSquares {
  float plain = 0, shrunk = 0, grown = 0;

  TRIMAT_INLINE void add(float x) {
    const float small = x * 0x1p-80f, large = x * 0x1p90f;
    plain = fma(x, x, plain), shrunk = fma(small, small, shrunk), grown = fma(large, large, grown);
  }

  TRIMAT_INLINE double total() const {
    return plain > 0x1p100f ? shrunk * 0x1p160 : plain < 0x1p-100f ? grown * 0x1p-180 : plain;
  }
};

// In a fixed order. All threads must call it, and thread 0 gets the sum.
TRIMAT_INLINE double sum_over_block(double x) {
  __shared__ double of_warp[kThreads / 32];
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  if (threadIdx.x == 0) {
#pragma unroll
    for (int warp = 1; warp < kThreads / 32; ++warp) x += of_warp[warp];
  }
  return x;
}

}  // namespace trimat::optim
