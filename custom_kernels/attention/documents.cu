// From segment ids, the range of positions of each one's document. A warp takes 32 positions, and looks
// beyond them only as far as their documents reach.
#include "arch/dependent_launch.cuh"
#include "tile/band.cuh"
#include "tile/batch.cuh"

namespace trimat {

struct Documents {
  const void* ids;
  Range* ranges;
  Strides strides;
  uint32 batch[3];
  int length;
};

constexpr int kThreads = 128, kLoadsAtOnce = 8;
using Id = Either<Config::kBytes == 8, uint64,
                  Either<Config::kBytes == 4, uint32, Either<Config::kBytes == 2, uint16, unsigned char>>>;

struct Sequence {
  const Id* ids;
  int64 stride, length;

  // Both ends count as starts.
  TRIMAT_INLINE bool starts_at(int64 i) const {
    const int64 inside = clamp<int64>(i, 0, length - 1);
    return (ids[inside * stride] != ids[max(inside - 1, 0LL) * stride]) | (i <= 0) | (i >= length);
  }

  // The nearest start from `from` on, in this direction. The whole warp must call.
  TRIMAT_INLINE int64 find_start(int64 from, int direction) const {
    for (;; from += direction * 32 * kLoadsAtOnce) {
      bool starts[kLoadsAtOnce];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i)
        starts[i] = starts_at(from + direction * (32 * i + int(threadIdx.x % 32)));
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        if (const uint32 found = __ballot_sync(kAllLanes, starts[i]))
          return from + direction * (32 * i + __ffs(found) - 1);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    trimat_attention_documents(const __grid_constant__ Documents p) {
  const uint32 per_sequence = ceil_div<int64>(p.length, kThreads), index = blockIdx.x / per_sequence;
  const int lane = threadIdx.x % 32;
  const int64 first = int64(blockIdx.x % per_sequence) * kThreads + threadIdx.x - lane;
  const Sequence sequence{static_cast<const Id*>(p.ids) + p.strides.start(BatchIndex::of(index, p.batch)),
                          p.strides.col, p.length};
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (first >= p.length) return;

  const uint32 starts = __ballot_sync(kAllLanes, sequence.starts_at(first + lane));
  const int64 before = sequence.find_start(first, -1), after = sequence.find_start(first + 32, 1);
  const uint32 up_to_here = starts & (~0u >> (31 - lane)), later = starts & ~up_to_here;
  const int64 begin = up_to_here ? first + 31 - __clz(up_to_here) : before,
              end = later ? first + __ffs(later) - 1 : after;
  if (first + lane < p.length) p.ranges[int64(index) * p.length + first + lane] = {int(begin), int(end)};
}

}  // namespace trimat
