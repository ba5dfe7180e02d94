// Copies one or two operands into buffers whose lines are contiguous and 16-byte aligned.
#include "arch/dependent_launch.cuh"
#include "tile/band.cuh"
#include "tile/batch.cuh"

namespace trimat {

// The copy is row-major; a column-major one is described transposed.
struct Copy {
  Strides from, to;
  uint32 batch[3];
  uint32 tiles;
  int rows, cols;
  int low, high;  // only tiles with some low <= column - row <= high are copied
};

struct PackArguments {
  const void* from[2];
  void* to[2];
  Copy copies[2];
};

using Bits = Either<Config::kBytes == 2, uint16, Either<Config::kBytes == 4, uint32, uint64>>;
constexpr int kThreads = 256, kTile = 64, kPerVector = 16 / sizeof(Bits);

struct alignas(16) Vector {
  Bits x[kPerVector];
};

// For a source whose rows are contiguous too. A block takes a run of the copy's vectors, wherever rows end.
TRIMAT_INLINE void copy_vectors(const Copy& copy, const Bits* source, Bits* target, uint32 block) {
  constexpr int kAtOnce = 4;
  const uint32 across = ceil_div<uint32>(copy.cols, kPerVector);
  const uint64 first = uint64(block) * kAtOnce * kThreads + threadIdx.x, line = first / across;
  uint32 col = first - line * across, matrix = line / copy.rows, row = line - uint64(matrix) * copy.rows;
  wait_for_previous_kernel();
  let_next_kernel_start();

  Vector held[kAtOnce];
  Bits* places[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    const BatchIndex batch = BatchIndex::of(matrix, copy.batch);
    const int left = col * kPerVector;
    const bool is_wanted = matrix < copy.batch[0] * copy.batch[1] * copy.batch[2] &&
                           Band{copy.low, copy.high}.touches(int64(row), int64(left), 1, kPerVector);
    const Bits* from = source + copy.from.start(batch) + row * copy.from.row + left;
    const int count = is_wanted ? copy.cols - left : 0;
#pragma unroll
    for (int e = 0; e < kPerVector; ++e) held[i].x[e] = e < count ? from[e] : 0;
    places[i] = is_wanted ? target + copy.to.start(batch) + row * copy.to.row + left : nullptr;
    if ((col += kThreads) >= across) {
      row += col / across, col %= across;
      if (row >= copy.rows) matrix += row / copy.rows, row %= copy.rows;
    }
  }
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    if (places[i]) *reinterpret_cast<Vector*>(places[i]) = held[i];
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    trimat_pack(const __grid_constant__ PackArguments args) {
  constexpr int kVectorsPerRow = kTile / kPerVector;
  __shared__ Bits tile[kTile][kTile + (sizeof(Bits) == 2 ? 2 : 1)];

  const int which = blockIdx.x >= args.copies[0].tiles;
  const Copy& copy = args.copies[which];
  const uint32 index = blockIdx.x - which * args.copies[0].tiles;
  if (copy.from.col == 1)
    return copy_vectors(copy, static_cast<const Bits*>(args.from[which]), static_cast<Bits*>(args.to[which]),
                        index);
  const uint32 across = ceil_div<uint32>(copy.cols, kTile),
               per_matrix = across * ceil_div<uint32>(copy.rows, kTile);
  const BatchIndex batch = BatchIndex::of(index / per_matrix, copy.batch);
  const int64 top = index % per_matrix / across * kTile, left = index % across * kTile;
  const int rows = min(copy.rows - top, int64(kTile)), cols = min(copy.cols - left, int64(kTile));
  const Bits* from =
      static_cast<const Bits*>(args.from[which]) + copy.from.start(batch) + copy.from.at(top, left);
  Bits* to = static_cast<Bits*>(args.to[which]) + copy.to.start(batch) + copy.to.at(top, left);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!Band{copy.low, copy.high}.touches(top, left, kTile, kTile)) return;

  // Lanes run along the direction in which the source is contiguous.
  const bool down = copy.from.row == 1;
  const int fast = threadIdx.x % kTile, slow = threadIdx.x / kTile;
  const int fast_count = down ? rows : cols, slow_count = down ? cols : rows;
  const int64 slow_stride = down ? copy.from.col : copy.from.row;
  from += fast * (down ? copy.from.row : copy.from.col) + slow * slow_stride;
  Bits held[kTile / 4];
#pragma unroll
  for (int i = 0; i < kTile / 4; ++i)
    held[i] = fast < fast_count && slow + 4 * i < slow_count ? from[4 * i * slow_stride] : 0;
#pragma unroll
  for (int i = 0; i < kTile / 4; ++i) (down ? tile[fast][slow + 4 * i] : tile[slow + 4 * i][fast]) = held[i];
  __syncthreads();

#pragma unroll
  for (int i = threadIdx.x; i < kTile * kVectorsPerRow; i += kThreads) {
    const int row = i / kVectorsPerRow, col = i % kVectorsPerRow * kPerVector;
    Vector vector;
#pragma unroll
    for (int e = 0; e < kPerVector; ++e) vector.x[e] = tile[row][col + e];
    if (row < rows && col < cols) *reinterpret_cast<Vector*>(to + row * copy.to.row + col) = vector;
  }
}

}  // namespace trimat
