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

// A thread's elements of a tile: in each of kLines rows or columns, two that lie a warp apart.
struct Share {
  bool by_columns;
  int line, first;
  uint32 inside = 0;  // the triangle: a bit for each

  TRIMAT_INLINE Share(bool by_columns, int line, int first, int n)
      : by_columns(by_columns), line(line), first(first) {
#pragma unroll
    for (int i = 0; i < 2 * kLines; ++i) {
      const int down = line + i / 2, along = first + i % 2 * 32;
      inside |= ((by_columns ? down <= along : along <= down) & (max(down, along) < n)) << i;
    }
    inside = opaque(inside);
  }

  TRIMAT_INLINE bool has(int i) const { return inside >> i & 1; }
  template <class Element>
  TRIMAT_INLINE View<Element> of(View<Element> x) const {
    return (by_columns ? x.transposed() : x).from(line, first);
  }
};

// With kTurns, the lines of a run across those of l, and shared memory turns its tile around.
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
  const Share own{by_columns, line, left + lane, p.n};

  if (col == 0) {  // the zeros beside the corner
#pragma unroll 1
    for (int i = threadIdx.x; i < kDepth * kSide; i += blockDim.x) {
      const int down = by_columns ? i % kDepth : i / kSide,
                along = kDepth + kSide * row + (by_columns ? i / kDepth : i % kSide);
      store_if(along < p.n, &l(down, along), T(0));
    }
  }

  T rest[kLines][2] = {};
  const Share read = Config::kTurns ? Share{!by_columns, left + own_line, top + lane, p.n} : own;
  const View<const T> source = read.of(View<const T>::of(p.a, p.a_strides, matrix));
#pragma unroll
  for (int i = 0; i < 2 * kLines; ++i) load_if(read.has(i), &source(i / 2, i % 2 * 32), rest[i / 2][i % 2]);
  factors[0].load(l.from(top, 0).read_only(), p.n - top, by_columns);
  factors[1].load(l.from(left, 0).read_only(), p.n - left, !by_columns);
  T(*const turned)[kSide + 1] = reinterpret_cast<T(*)[kSide + 1]>(factors + 2);
#pragma unroll
  for (int i = 0; i < 2 * kLines * Config::kTurns; ++i)
    turned[lane + i % 2 * 32][own_line + i / 2] = rest[i / 2][i % 2];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kLines; ++i) {
    T& x = rest[i / 2][i % 2];
    if constexpr (Config::kTurns) x = turned[own_line + i / 2][lane + i % 2 * 32];
    x = drop_imaginary(conjugate(x, p.conjugates_a), line + i / 2 == left + lane + i % 2 * 32);
  }
#pragma unroll 4
  for (int k = 0; k < kDepth; ++k) {
#pragma unroll
    for (int i = 0; i < 2 * kLines; ++i) {
      T& x = rest[i / 2][i % 2];
      x = fma(-factors[0].at[k][own_line + i / 2], factors[1].at[k][lane + i % 2 * 32], x);
    }
  }
  const View<T> target = own.of(l);
#pragma unroll
  for (int i = 0; i < 2 * kLines; ++i) store_if(own.has(i), &target(i / 2, i % 2 * 32), rest[i / 2][i % 2]);
}

}  // namespace trimat::solves
