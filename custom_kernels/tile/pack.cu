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

extern "C" __global__ void __launch_bounds__(256) trimat_pack(const __grid_constant__ PackArguments args) {
  using Bits = Either<Config::kBytes == 2, uint16, Either<Config::kBytes == 4, uint32, uint64>>;
  constexpr int kTile = 64, kPerVector = 16 / sizeof(Bits), kVectorsPerRow = kTile / kPerVector;
  __shared__ Bits tile[kTile][kTile + (sizeof(Bits) == 2 ? 2 : 1)];

  const int which = blockIdx.x >= args.copies[0].tiles;
  const Copy& copy = args.copies[which];
  const uint32 index = blockIdx.x - which * args.copies[0].tiles;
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
  for (int i = threadIdx.x; i < kTile * kVectorsPerRow; i += 256) {
    const int row = i / kVectorsPerRow, col = i % kVectorsPerRow * kPerVector;
    struct alignas(16) {
      Bits x[kPerVector];
    } vector;
#pragma unroll
    for (int e = 0; e < kPerVector; ++e) vector.x[e] = tile[row][col + e];
    if (row < rows && col < cols) *reinterpret_cast<decltype(vector)*>(to + row * copy.to.row + col) = vector;
  }
}

}  // namespace trimat
