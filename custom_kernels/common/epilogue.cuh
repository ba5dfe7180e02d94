// From accumulators to results. A slab is 16 rows of a tile, as a warp holds them after mma.sync or wgmma:
// with g = lane / 4 and t = lane % 4, x[i] is row g + 8 * (i / 2 % 2), column 8 * (i / 4) + 2t + i % 2.
#pragma once
#include "common/schedule.cuh"

namespace trimat {

// The elements of a rectangle with low <= column - row <= high.
struct Region {
  int rows, cols, low, high;

  TRIMAT_INLINE bool has(int row, int col) const {
    return row < rows && col < cols && low <= col - row && col - row <= high;
  }
  TRIMAT_INLINE bool band_covers(int row, int col, int height, int width) const {
    return low <= col - (row + height - 1) && col + width - 1 - row <= high;
  }
  TRIMAT_INLINE bool covers(int row, int col, int height, int width) const {
    return row + height <= rows && col + width <= cols && band_covers(row, col, height, width);
  }
  TRIMAT_INLINE bool touches(int row, int col, int height, int width) const {
    return row < rows && col < cols && low <= col + width - 1 - row && col - (row + height - 1) <= high;
  }
  TRIMAT_INLINE Region transposed() const { return {cols, rows, -high, -low}; }

  static constexpr int kEndless = 0x7fffffff;
  static TRIMAT_INLINE Region computed(const Product& p) {
    return p.triangular_result() ? Region{p.m, p.n, p.low, p.high} : Region{p.m, p.n, -kEndless, kEndless};
  }
  static TRIMAT_INLINE Region stored(const Product& p) {
    return p.fills ? Region{p.m, p.n, -kEndless, kEndless} : computed(p);
  }
};

// Calls visit(i, row, col) for each of this lane's elements of the slab at (row, col).
template <int kCount, class Visit>
TRIMAT_INLINE void for_each_in_slab(int row, int col, Visit visit) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; ++i) visit(i, row + lane / 4 + i / 2 % 2 * 8, col + lane % 4 * 2 + i / 4 * 8 + i % 2);
}

// x = alpha * (slab number `which` of `all`). Registers cannot be indexed at run time, so this is a switch:
// it lets one copy of the long epilogue serve every slab, which saves compile time and instruction cache.
template <class Sum, int kCount, int kAll>
TRIMAT_INLINE void take_scaled(Sum (&x)[kCount], const Sum (&all)[kAll], int which, Sum alpha) {
#pragma unroll
  for (int slab = 0; slab < kAll / kCount; ++slab) {
    if (slab != which) continue;
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = alpha * all[slab * kCount + i];
    asm volatile("" ::: "memory");  // keeps the branches from being merged into an indexed read
  }
}

template <class C, class Sum, int kCount>
TRIMAT_INLINE void add_c(Sum (&x)[kCount], const Product& p, BatchIndex batch, int row, int col) {
  const C* c = static_cast<const C*>(p.c) + p.c_strides.start(batch);
  const Region computed = Region::computed(p);
  const Sum beta = Sum(p.beta);
  for_each_in_slab<kCount>(row, col, [&](int i, int r, int j) {
    x[i] += beta * convert<Sum>(computed.has(r, j) ? c[p.c_strides.at(r, j)] : C{});
  });
}

// Adds beta * c to a slab that is scaled already, and puts `fill` outside a triangular result.
template <class In, class Out, class Sum, int kCount>
TRIMAT_INLINE void finish_slab(Sum (&x)[kCount], const Product& p, BatchIndex batch, int row, int col) {
  if (p.c) {
    if (kSame<In, Out> || p.c_has_result_type) add_c<Out>(x, p, batch, row, col); else add_c<In>(x, p, batch, row, col);
  }
  if (p.fills && !Region::computed(p).band_covers(row, col, 16, 2 * kCount)) {
    const Sum fill = convert<Sum>(convert<Out>(p.fill));
    for_each_in_slab<kCount>(row, col, [&](int i, int r, int j) { x[i] = p.in_triangle(r, j) ? x[i] : fill; });
  }
}

// Stores a finished slab straight from registers, and its mirror image if the result is symmetric.
template <class Out, class Sum, int kCount>
TRIMAT_INLINE void store_slab(const Sum (&x)[kCount], const EngineArguments& args, BatchIndex batch, int row, int col) {
  struct alignas(2 * sizeof(Out)) Pair { Out first, second; };
  const Product& p = args.product;
  Out* d = static_cast<Out*>(p.d) + p.d_strides.start(batch);
  const Region stored = Region::stored(p);
  const bool in_pairs = args.output.vectors && !args.output.transposed && stored.covers(row, col, 16, 2 * kCount);
  if (in_pairs) {
    for_each_in_slab<kCount>(row, col, [&](int i, int r, int j) {
      if (i % 2) return;
      Out* at = d + r * p.d_strides.row + j;
      if constexpr (sizeof(Out) == 2) {
        *reinterpret_cast<uint32*>(at) = pack_pair<Out>(x[i], x[i + 1]);
      } else {
        *reinterpret_cast<Pair*>(at) = {x[i], x[i + 1]};
      }
    });
  }
#pragma unroll 1
  for (int mirrored = in_pairs; mirrored <= (p.structure == kSymmetric); ++mirrored) {
    const int64 down = mirrored ? p.d_strides.col : p.d_strides.row, across = mirrored ? p.d_strides.row : p.d_strides.col;
    for_each_in_slab<kCount>(row, col, [&](int i, int r, int j) {
      if (stored.has(r, j)) d[r * down + j * across] = convert<Out>(x[i]);
    });
  }
}

// The partial sums of split tiles keep the order of the registers, so both sides move whole vectors.
template <class Sum, int kTileM, int kTileN>
struct Partials {
  struct alignas(16) Piece { Sum x[4]; };  // a lane's share of 16 rows by 8 columns
  static constexpr int kPerTile = kTileM * kTileN / 4;

  static TRIMAT_INLINE Piece* at(const EngineArguments& args, int partial, int row_in_tile, int col_in_tile) {
    const int piece = row_in_tile / 16 * (kTileN / 8) + col_in_tile / 8;
    return static_cast<Piece*>(args.partials) + int64(partial) * kPerTile + piece * 32 + threadIdx.x % 32;
  }

  template <int kCount>
  static TRIMAT_INLINE void store(const Sum (&x)[kCount], const EngineArguments& args, const Job& job, int row, int col) {
    if (row >= args.product.m) return;
    Piece* pieces = at(args, job.partial, row - job.row, col - job.col);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      if (col + 2 * i < args.product.n) pieces[i / 4 * 32] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    }
  }
};

}  // namespace trimat
