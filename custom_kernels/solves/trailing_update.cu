// One step of a right-looking factorization, on CUDA cores: the lower triangle of l gets a - p @ p.mH beyond
// its first kDepth columns, where p is their part below the corner. Each term is subtracted by an FMA of its
// own, so only what remains is rounded. It is bound by memory.
#include "arch/dependent_launch.cuh"
#include "solves/system.cuh"

namespace trimat::solves {

using T = Config::T;
constexpr int kSide = 64, kDepth = Config::kDepth, kWarps = 8, kLines = kSide / kWarps;

// A tile's rows of p, by column.
struct alignas(16) Factors {
  T at[kDepth][kSide + 16 / sizeof(T)];

  // A warp reads eight columns of four rows, which is whole sectors in either orientation, or nearly.
  TRIMAT_INLINE void load(View<const T> source, int rows, bool conjugates) {
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) {
      const int row = threadIdx.x / 8 + i % 2 * 32, col = threadIdx.x % 8 + i / 2 * 8;
      T value = 0;
      load_if(row < rows, &source(row, col), value);
      at[col][row] = conjugate(value, conjugates);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * kWarps, sizeof(Config::T) == 4   ? 4
                                                          : sizeof(Config::T) == 8 ? 3
                                                                                   : 2)
    trimat_solve_trailing_update(const __grid_constant__ Factorization p) {
  extern __shared__ __align__(16) char memory[];
  Factors* const factors = reinterpret_cast<Factors*>(memory);
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Rows r and tiles - 1 - r of the triangle have tiles + 1 tiles between them.
  const uint32 tiles = ceil_div<uint32>(p.n - kDepth, kSide), each = tiles * (tiles + 1) / 2;
  const uint32 pair = blockIdx.x % each / (tiles + 1), place = blockIdx.x % each % (tiles + 1);
  const int row = place <= pair ? pair : tiles - 1 - pair, col = place <= pair ? place : place - pair - 1;
  const BatchIndex matrix = BatchIndex::of(blockIdx.x / each, p.batch);
  const auto l = View<T>::of(p.l, p.l_strides, matrix);

  // The lanes run along the lines of l, which are its rows or its columns.
  const bool by_columns = p.l_strides.row < p.l_strides.col;
  const int top = kDepth + kSide * (by_columns ? col : row), left = kDepth + kSide * (by_columns ? row : col);
  const int own_line = threadIdx.x / 32 * kLines, lane = threadIdx.x % 32, line = top + own_line;
  const auto own_part = [&](auto x) { return (by_columns ? x.transposed() : x).from(line, left + lane); };
  uint32 inside = 0;  // a bit for each of the thread's elements
#pragma unroll
  for (int i = 0; i < 2 * kLines; ++i) {
    const int down = line + i / 2, along = left + lane + i % 2 * 32;
    inside |= ((by_columns ? down <= along : along <= down) & (max(down, along) < p.n)) << i;
  }
  inside = opaque(inside);

  if (col == 0) {  // the zeros beside the corner
#pragma unroll 1
    for (int i = threadIdx.x; i < kDepth * kSide; i += blockDim.x) {
      const int down = by_columns ? i % kDepth : i / kSide,
                along = kDepth + kSide * row + (by_columns ? i / kDepth : i % kSide);
      store_if(along < p.n, &l(down, along), T(0));
    }
  }

  T rest[kLines][2] = {};
  const View<const T> source = own_part(View<const T>::of(p.a, p.a_strides, matrix));
#pragma unroll
  for (int i = 0; i < 2 * kLines; ++i)
    load_if(inside >> i & 1, &source(i / 2, i % 2 * 32), rest[i / 2][i % 2]);
  factors[0].load(l.from(top, 0).read_only(), p.n - top, by_columns);
  factors[1].load(l.from(left, 0).read_only(), p.n - left, !by_columns);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kLines; ++i) {
    T& own = rest[i / 2][i % 2];
    own = drop_imaginary(conjugate(own, p.conjugates_a), line + i / 2 == left + lane + i % 2 * 32);
  }
#pragma unroll 4
  for (int k = 0; k < kDepth; ++k) {
#pragma unroll
    for (int i = 0; i < 2 * kLines; ++i) {
      T& own = rest[i / 2][i % 2];
      own = fma(-factors[0].at[k][own_line + i / 2], factors[1].at[k][lane + i % 2 * 32], own);
    }
  }
  const View<T> target = own_part(l);
#pragma unroll
  for (int i = 0; i < 2 * kLines; ++i)
    store_if(inside >> i & 1, &target(i / 2, i % 2 * 32), rest[i / 2][i % 2]);
}

}  // namespace trimat::solves
