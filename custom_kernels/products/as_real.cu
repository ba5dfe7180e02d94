// Copies the factors of a complex product into the real matrices that stand for them. See as_real.py.
#include "arch/dependent_launch.cuh"
#include "tile/band.cuh"
#include "tile/batch.cuh"

namespace trimat {

// a, or b.mT. An entry x + iy becomes (x, y) in one row of the copy, and for b also (y, x) in the next.
struct Expansion {
  Strides from, to;
  uint32 batch[3];
  uint32 tiles;
  int rows, cols;
  Band band;    // only the tiles that touch it are copied
  int copies;   // rows of the copy for each row
  int negated;  // a bit for each of those four numbers
};

struct ExpandArguments {
  const void* from[2];
  void* to[2];
  Expansion factors[2];
  int64 plane;  // from the first number of a pair to the second, or 0 where they are neighbours
};

extern "C" __global__ void __launch_bounds__(256)
    trimat_as_real(const __grid_constant__ ExpandArguments args) {
  using In = Config::In;
  using Real = RealPart<In>;
  constexpr int kRows = Config::kRows, kCols = Config::kCols, kEach = kRows * kCols / 256;
  __shared__ In tile[kRows][kCols + 1];

  const int which = blockIdx.x >= args.factors[0].tiles;
  const Expansion& x = args.factors[which];
  const uint32 index = blockIdx.x - which * args.factors[0].tiles;
  const uint32 across = ceil_div<uint32>(x.cols, kCols),
               per_matrix = across * ceil_div<uint32>(x.rows, kRows);
  const BatchIndex batch = BatchIndex::of(index / per_matrix, x.batch);
  const int top = index % per_matrix / across * kRows, left = index % across * kCols;
  const int rows = x.rows - top, cols = x.cols - left;
  const In* from = static_cast<const In*>(args.from[which]) + x.from.start(batch) + x.from.at(top, left);
  Real* to = static_cast<Real*>(args.to[which]) + x.to.start(batch) + x.to.at(top * x.copies, 0);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!x.band.touches(top, left, kRows, kCols)) return;

  // Lanes run along the direction in which the source is contiguous.
  const bool down = x.from.row == 1;
  const auto row_of = [&](int i) { return down ? threadIdx.x % kRows : (threadIdx.x + 256 * i) / kCols; };
  const auto col_of = [&](int i) { return down ? (threadIdx.x + 256 * i) / kRows : threadIdx.x % kCols; };
  In held[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    held[i] = row_of(i) < rows && col_of(i) < cols ? from[x.from.at(row_of(i), col_of(i))] : In{};
#pragma unroll
  for (int i = 0; i < kEach; ++i) tile[row_of(i)][col_of(i)] = held[i];
  __syncthreads();

  const auto put = [&](int row, int col, Real first, Real second, int negated) {
    const In pair{negated & 1 ? -first : first, negated & 2 ? -second : second};
    Real* line = to + row * x.to.row;
    if (args.plane)
      line[col] = pair.re, line[args.plane + col] = pair.im;
    else
      reinterpret_cast<In*>(line)[col] = pair;
  };
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int row = (threadIdx.x + 256 * i) / kCols, col = threadIdx.x % kCols;
    if (row >= rows || col >= cols) continue;
    const In z = tile[row][col];
    put(row * x.copies, left + col, z.re, z.im, x.negated);
    if (x.copies == 2) put(2 * row + 1, left + col, z.im, z.re, x.negated >> 2);
  }
}

}  // namespace trimat
