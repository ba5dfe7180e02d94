// From a product's slabs of accumulators to results: scaled, with c and `fill`, or as partial sums.
#pragma once
#include "products/schedule.cuh"
#include "tile/fragment.cuh"
#include "tile/lane_writer.cuh"

namespace trimat {

// kPairs adds a faster way for aligned rows, at the cost of registers.
template <class C, bool kPairs, class Sum, int kCount>
TRIMAT_INLINE void add_c(Sum (&x)[kCount], const Product& p, BatchIndex batch, int row, int col) {
  const C* c = static_cast<const C*>(p.c) + p.c_strides.start(batch);
  const Sum beta = Sum(p.beta);
  struct alignas(2 * sizeof(C)) Pair {
    C x[2];
  };
  const bool has_pairs = p.c_strides.col == 1 && p.c_strides.row % 2 == 0 && uint64(c) % sizeof(Pair) == 0;
  if (kPairs && has_pairs && (p.n % 2 == 0 || col + 2 * kCount <= p.n)) {
    const int lane = opaque(threadIdx.x) % 32, left = col + lane % 4 * 2;
#pragma unroll
    for (int down = 0; down < 4; down += 2) {
      const auto* own = opaque(reinterpret_cast<const Pair*>(
          c + min(row + lane / 4 + 4 * down, p.m - 1) * p.c_strides.row + left));
#pragma unroll
      for (int i = down; i < kCount; i += 4) {
        Pair pair{};
        if (fragment_column(i) < p.n - left) pair = own[fragment_column(i) / 2];
        x[i] += beta * convert<Sum>(pair.x[0]), x[i + 1] += beta * convert<Sum>(pair.x[1]);
      }
    }
    return;
  }
  // Elements beyond the matrix read its edge instead, so that no load waits behind a branch. A wide slab
  // has registers for half its loads and their addresses.
  constexpr int kAtOnce = kCount < 32 ? kCount : kCount / 2;
#pragma unroll 1
  for (int first = 0; first < kCount && col + 2 * first < p.n; first += kAtOnce) {
    Sum terms[kAtOnce];
    for_each_in_slab<kAtOnce>(row, col + 2 * first, [&](int i, int r, int j) {
      terms[i] = convert<Sum>(c[p.c_strides.at(min(r, p.m - 1), min(j, p.n - 1))]);
    });
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / kAtOnce * kAtOnce == first) x[i] += beta * terms[i % kAtOnce];
    }
  }
}

// Puts `fill` outside a triangular result.
template <class Out, class Sum, int kCount>
TRIMAT_INLINE void fill_slab(Sum (&x)[kCount], const Product& p, int row, int col) {
  if (p.fills && !p.computed().band().covers(row, col, 16, 2 * kCount)) {
    const Sum fill = convert<Sum>(convert<Out>(p.fill));
    for_each_in_slab<kCount>(
        row, col, [&](int i, int r, int j) { x[i] = p.result_band().contains(r, j) ? x[i] : fill; });
  }
}

// Adds beta * c to a slab that is scaled already, and fills it.
template <class In, class Out, bool kPairs = false, class Sum, int kCount>
TRIMAT_INLINE void finish_slab(Sum (&x)[kCount], const Product& p, BatchIndex batch, int row, int col) {
  if (p.c) {
    if (kSame<In, Out> || p.c_has_result_type)
      add_c<Out, kPairs>(x, p, batch, row, col);
    else
      add_c<In, kPairs>(x, p, batch, row, col);
  }
  fill_slab<Out>(x, p, row, col);
}

// Stores a finished slab straight from registers, and its mirror image if the result is symmetric.
template <class Out, class Sum, int kCount>
TRIMAT_INLINE void store_slab(const Sum (&x)[kCount], const EngineArguments& args, BatchIndex batch, int top,
                              int left) {
  const Product& p = args.product;
  const int lane = opaque(threadIdx.x) % 32, row = top + lane / 4, col = left + lane % 4 * 2;
  const LaneWriter<Out, kCount / 4> upper(p.stored(), row, col), lower(p.stored(), row + 8, col);
  Out* d = static_cast<Out*>(p.d) + p.d_strides.start(batch);
  const bool aligned = args.output.vectors && !args.output.transposed;
  if (aligned) {
    upper.store_aligned(d + row * p.d_strides.row + col, x);
    lower.store_aligned(d + (row + 8) * p.d_strides.row + col, x + 2);
  }
#pragma unroll 1
  for (int mirrored = aligned; mirrored <= p.mirrors(); ++mirrored) {
    const int64 down = mirrored ? p.d_strides.col : p.d_strides.row,
                across = mirrored ? p.d_strides.row : p.d_strides.col;
    upper.store_strided(d + row * down + col * across, across, x);
    lower.store_strided(d + (row + 8) * down + col * across, across, x + 2);
  }
}

// The partial sums of split tiles keep the order of the registers, so both sides move whole vectors.
template <class Sum, int kTileM, int kTileN>
struct PartialTiles {
  struct alignas(16) Piece {
    Sum x[4];
  };  // a lane's share of 16 rows by 8 columns
  static constexpr int kPerTile = kTileM * kTileN / 4;

  static TRIMAT_INLINE Piece* at(const EngineArguments& args, int partial, uint32 row, uint32 col) {
    const int piece = row % kTileM / 16 * (kTileN / 8) + col % kTileN / 8;
    return static_cast<Piece*>(args.partial_sums) + int64(partial) * kPerTile + piece * 32 +
           opaque(threadIdx.x) % 32;
  }

  template <int kCount>
  static TRIMAT_INLINE void store(const Sum (&x)[kCount], const EngineArguments& args, int partial, int row,
                                  int col) {
    if (row >= args.product.m) return;
    Piece* pieces = at(args, partial, row, col);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      if (col + 2 * i < args.product.n) pieces[i / 4 * 32] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    }
  }
};

// Stores the slabs of an mma.sync warp, which lie one below the other, as results or as a partial sum.
template <class In, class Out, int kTileM, int kTileN, class Sum, int kSlabs, int kPerSlab>
TRIMAT_INLINE void store_warp_tile(Sum (&sums)[kSlabs][kPerSlab], const EngineArguments& args,
                                   const BatchIndex& batch, int partial, int top, int left) {
  const Product& p = args.product;
  const Sum alpha = partial < 0 ? Sum(p.alpha) : 1;
  // The largest float64 tiles leave no registers for a whole slab and its part of c.
  constexpr int kAll = kSlabs * kPerSlab, kCount = sizeof(Sum) == 8 && kAll > 32 ? 8 : kPerSlab;
#pragma unroll 1
  for (int piece = 0; piece < kAll / kCount; ++piece) {
    const int row = top + piece / (kPerSlab / kCount) * 16,
              col = left + piece % (kPerSlab / kCount) * 2 * kCount;
    Sum x[kCount];
    take_scaled(x, reinterpret_cast<const Sum(&)[kAll]>(sums), piece, alpha);
    if (partial >= 0) {
      PartialTiles<Sum, kTileM, kTileN>::store(x, args, partial, row, col);
    } else if (p.stored().touches(row, col, 16, 2 * kCount)) {
      finish_slab<In, Out>(x, p, batch, row, col);
      store_slab<Out>(x, args, batch, row, col);
    }
  }
}

}  // namespace trimat
