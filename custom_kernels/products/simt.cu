// float32 products on ordinary cores, one block for each square tile. Operands are copied an element at a
// time, which costs little beside the multiplications, so one program serves every stride and triangle.
#include "arch/dependent_launch.cuh"
#include "arch/sm80.cuh"
#include "products/split_k.cuh"

namespace trimat::simt {

// `a`, or `b` transposed.
struct Operand {
  int64 row_stride, k_stride;
  int rows;
  Band band;      // of the entries that are read
  int unit;       // its diagonal counts as ones
  int k_fastest;  // neighbouring threads copy neighbouring k; otherwise neighbouring rows
};

struct Arguments {
  SplitProduct split_k;
  Operand a, b;
  int group_rows;  // tiles run down this many rows before they move right, so that b stays in L2
  int run_length;  // of k, a power of two: a sum in registers joins its total after this many terms
};

constexpr int kTile = Config::kTile, kThreads = 2 * kTile, kBlockK = 8, kStages = 3;
// With four more, a warp's copies of 8 k by 4 rows fall into 32 banks.
constexpr int kPitch = kTile + 4;
// A warp is 4 by 8 lanes, and two warps lie side by side. A lane has squares of 4 by 4 results.
constexpr int kSquaresDown = 2, kSquaresAcross = kTile / 64, kSquareRowStep = 16, kSquareColStep = 32;

struct alignas(16) Four {
  float x[4];
};
using Block = float[kBlockK][kPitch];
struct Stage {
  Block a, b;
};
struct Shared {
  Stage stages[kStages];
  float totals[kTile][kPitch];  // the second level of the sums, for which there are no registers
};
static_assert(sizeof(Shared) == Config::kSharedBytes);

// Shared memory serves 16-byte loads at twice the rate if lanes 1 apart, or lanes 2 apart, share addresses.
TRIMAT_INLINE int own_row(uint32 thread) { return thread / 64 * 32 + thread / 16 % 2 * 8 + thread % 2 * 4; }
TRIMAT_INLINE int own_col(uint32 thread) { return thread / 32 % 2 * (kTile / 2) + thread / 2 % 8 * 4; }

// The part of k that some row of a tile reads, and the part that all of them do.
TRIMAT_INLINE Range reached_k(const Operand& x, int top) {
  return {x.band.begin(top) - x.unit, x.band.end(min(top + kTile, x.rows) - 1) + x.unit};
}
TRIMAT_INLINE Range unmasked_k(const Operand& x, int top) {
  return top + kTile <= x.rows ? Range{x.band.begin(top + kTile - 1), x.band.end(top)} : Range{};
}

// Copies a tile's blocks of an operand, one after the other. A thread takes one k of every kPass-th row.
struct Copier {
  static constexpr int kPass = kThreads / kBlockK;
  const Operand& x;
  const float* from;
  int top, place;

  TRIMAT_INLINE Copier(const Operand& x, const float* matrix, int top, int first_k) : x(x), top(top) {
    const int row = own_row(threadIdx.x), k = own_k(threadIdx.x);
    from = matrix + (top + row) * x.row_stride + (first_k + k) * x.k_stride;
    place = k * kPitch + row;
  }

  TRIMAT_INLINE int own_row(uint32 thread) const { return x.k_fastest ? thread / kBlockK : thread % kPass; }
  // Where a warp has two k, they are 4 apart, and so 16 banks.
  TRIMAT_INLINE int own_k(uint32 thread) const {
    return x.k_fastest ? thread % kBlockK : thread / kPass % 2 * 4 + thread / kPass / 2;
  }

  // It has no branch, so that its instructions can hide among the products.
  TRIMAT_INLINE void copy_whole_and_advance(bool wanted, Block& block) {
#pragma unroll
    for (int row = 0; row < kTile; row += kPass)
      sm80::copy_float_async_if(wanted, block[0] + place + row, from + row * x.row_stride);
    from += kBlockK * x.k_stride;
  }

  // What does not count is never read: it may be NaN.
  TRIMAT_INLINE void copy_masked(Block& block, int first_k, int end_k) const {
    const uint32 thread = opaque(threadIdx.x);
    const int k = first_k + own_k(thread), first_row = top + own_row(thread);
#pragma unroll
    for (int step = 0; step < kTile; step += kPass) {
      const int row = first_row + step;
      const bool reads = k < end_k && row < x.rows && x.band.contains(row, k);
      sm80::copy_float_async_if(reads, block[0] + place + step, from + step * x.row_stride);
      if (!reads) block[0][place + step] = x.unit && row == k ? 1.0f : 0.0f;
    }
  }
};

struct Factors {
  Four a[kSquaresDown], b[kSquaresAcross];

  TRIMAT_INLINE void load(const Stage& stage, int k) {
#pragma unroll
    for (int i = 0; i < kSquaresDown; ++i)
      a[i] = reinterpret_cast<const Four&>(stage.a[k][own_row(threadIdx.x) + i * kSquareRowStep]);
#pragma unroll
    for (int j = 0; j < kSquaresAcross; ++j)
      b[j] = reinterpret_cast<const Four&>(stage.b[k][own_col(threadIdx.x) + j * kSquareColStep]);
  }
};

struct Sums {
  static constexpr int kRows = 4 * kSquaresDown, kCols = 4 * kSquaresAcross;
  float x[kRows][kCols];

  // To and fro, so that each product shares a register with the one before.
  TRIMAT_INLINE void add(const Factors& factors) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int step = 0; step < kCols; ++step) {
        const int j = i % 2 ? kCols - 1 - step : step;
        x[i][j] += factors.a[i / 4].x[i % 4] * factors.b[j / 4].x[j % 4];
      }
    }
  }

  template <bool kAdds>
  TRIMAT_INLINE void move_to(Shared& shared) {
    const uint32 thread = opaque(threadIdx.x);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float* row = shared.totals[own_row(thread) + i / 4 * kSquareRowStep + i % 4] + own_col(thread);
#pragma unroll
      for (int j = 0; j < kSquaresAcross; ++j) {
        Four& place = reinterpret_cast<Four&>(row[j * kSquareColStep]);
        Four total = kAdds ? place : Four{};
#pragma unroll
        for (int e = 0; e < 4; ++e) total.x[e] += x[i][4 * j + e], x[i][4 * j + e] = 0;
        place = total;
      }
    }
  }
};

struct Tile {
  BatchIndex batch;
  int top, left;
};

// The longest rows of a triangle come first.
TRIMAT_INLINE Tile tile_of_block(const Arguments& args) {
  const Product& p = args.split_k.product;
  const uint32 down = ceil_div(p.m, kTile), across = ceil_div(p.n, kTile), block = args.split_k.block();
  const uint32 index = block % (down * across), first = index / across / args.group_rows * args.group_rows;
  const uint32 height = min(uint32(args.group_rows), down - first), within = index - first * across;
  const uint32 row = first + within % height;
  return {BatchIndex::of(block / (down * across), p.batch), int(p.upper() ? row : down - 1 - row) * kTile,
          int(within / height) * kTile};
}

// Leaves the tile's sums in `shared.totals`.
TRIMAT_INLINE void accumulate(const Arguments& args, const Tile& tile, Shared& shared) {
  const Product& p = args.split_k.product;
  const Range reached =
      reached_k(args.a, tile.top).within(reached_k(args.b, tile.left).within(args.split_k.own_k()));
  const Range unmasked = unmasked_k(args.a, tile.top).within(unmasked_k(args.b, tile.left).within(reached));
  const int begin = reached.begin / kBlockK * kBlockK, end = reached.end;
  Sums sums{};
  sums.move_to<false>(shared);
  if (reached.begin == end) return;

  Copier a(args.a, static_cast<const float*>(p.a) + p.a_strides.start(tile.batch), tile.top, begin);
  Copier b(args.b, static_cast<const float*>(p.b) + p.b_strides.start(tile.batch), tile.left, begin);
  const auto request_if_masked = [&](int k, Stage& stage) {
    const bool whole = unmasked.begin <= k && k + kBlockK <= unmasked.end;
    if (!whole && k < end) {
      a.copy_masked(stage.a, k, end);
      b.copy_masked(stage.b, k, end);
    }
    return whole;
  };
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) {
    const bool whole = request_if_masked(begin + i * kBlockK, shared.stages[i]);
    a.copy_whole_and_advance(whole, shared.stages[i].a);
    b.copy_whole_and_advance(whole, shared.stages[i].b);
    sm80::commit_copies();
  }
  sm80::wait_for_copies<kStages - 2>();
  __syncthreads();

  // Each step's factors are loaded under the products of the step before, also across the barrier.
  Factors factors[2];
  int current = 0, free = kStages - 1;
  factors[0].load(shared.stages[current], 0);
  for (int k = begin; k < end;) {
    const int run_end = min((k | (args.run_length - 1)) + 1, end);
#pragma unroll 1
    do {
      const bool whole = request_if_masked(k + (kStages - 1) * kBlockK, shared.stages[free]);
#pragma unroll
      for (int step = 0; step < kBlockK - 1; ++step) {
        factors[(step + 1) % 2].load(shared.stages[current], step + 1);
        if (step == 0) a.copy_whole_and_advance(whole, shared.stages[free].a);
        if (step == 1) b.copy_whole_and_advance(whole, shared.stages[free].b);
        sums.add(factors[step % 2]);
      }
      sm80::commit_copies();
      free = current;
      current = current == kStages - 1 ? 0 : current + 1;
      sm80::wait_for_copies<kStages - 2>();
      __syncthreads();
      factors[0].load(shared.stages[current], 0);
      sums.add(factors[1]);
      k += kBlockK;
    } while (k < run_end);
    sums.move_to<true>(shared);
  }
}

// A thread's elements of a tile, when neighbouring threads take neighbours along its rows or its columns.
// Its i-th element lies in line `first_line + i * kLineStep`.
struct Walk {
  static constexpr int kLineStep = kThreads / kTile, kCount = kTile / kLineStep;
  bool by_columns;
  int row, col;  // of the first, in the matrix
  int first_line;
  Range existing, computed;  // lines
  float* totals;

  TRIMAT_INLINE Walk(const Product& p, const Tile& tile, Shared& shared, bool by_columns)
      : by_columns(by_columns) {
    const int line = threadIdx.x / kTile, along = threadIdx.x % kTile;
    row = tile.top + (by_columns ? along : line), col = tile.left + (by_columns ? line : along);
    totals = &shared.totals[row - tile.top][col - tile.left];
    const Region lines = by_columns ? p.computed() : p.computed().transposed();
    const int fixed = by_columns ? row : col;
    first_line = by_columns ? col : row;
    existing = {0, fixed < lines.rows ? lines.cols : 0};
    computed = Range{lines.band().begin(fixed), lines.band().end(fixed)}.within(existing);
  }

  TRIMAT_INLINE int line(int i) const { return first_line + i * kLineStep; }
  TRIMAT_INLINE float& total(int i) const { return totals[i * kLineStep * (by_columns ? 1 : kPitch)]; }
  TRIMAT_INLINE int64 offset(int64 down, int64 across, int i) const {
    return row * down + col * across + i * (kLineStep * (by_columns ? across : down));
  }
};

// A masked zero may have met a value that an element does not see. Inlined, this makes the main loop spill.
__device__ __noinline__ void recompute_nan(const Arguments& args, Tile tile, Shared& shared) {
  const Product& p = args.split_k.product;
  const Elements<float, float, float> matrix{p, tile.batch};
  // It then spoils a whole column or row of the tile.
  const int own = threadIdx.x % kTile;
  if (!__syncthreads_or(!is_finite(threadIdx.x < kTile ? shared.totals[0][own] : shared.totals[own][0])))
    return;
#pragma unroll 1
  for (int i = threadIdx.x; i < kTile * kTile; i += kThreads) {
    const int row = tile.top + i / kTile, col = tile.left + i % kTile;
    float& total = shared.totals[i / kTile][i % kTile];
    if (row < p.m && col < p.n && is_nan(total))
      total =
          matrix.plain_sum<Compensated<float>>(row, col, args.b.band.row(col).within(args.split_k.own_k()));
  }
  __syncthreads();
}

TRIMAT_INLINE void store(const Arguments& args, const Tile& tile, Shared& shared) {
  constexpr int kInFlight = 8;  // c may be d, so no load would pass a store by itself
  const Product& p = args.split_k.product;
  const float* c = static_cast<const float*>(p.c) + p.c_strides.start(tile.batch);
  float* d = static_cast<float*>(p.d) + p.d_strides.start(tile.batch) + args.split_k.own_offset();
  const float alpha = p.alpha, beta = p.beta, fill = p.fill;
  const Walk walk(p, tile, shared, p.d_strides.row < p.d_strides.col && p.m > 1);
#pragma unroll 1
  for (int first = 0; first < Walk::kCount; first += kInFlight) {
    float values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) values[i] = alpha * walk.total(first + i);
    if (p.c) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (walk.computed.has(walk.line(first + i)))
          values[i] += beta * c[walk.offset(p.c_strides.row, p.c_strides.col, first + i)];
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool computed = walk.computed.has(walk.line(first + i));
      if (computed || (p.fills && walk.existing.has(walk.line(first + i))))
        d[walk.offset(p.d_strides.row, p.d_strides.col, first + i)] = computed ? values[i] : fill;
      if (p.mirrors()) walk.total(first + i) = values[i];
    }
  }
  if (!p.mirrors()) return;
  __syncthreads();
  const Walk mirror(p, tile, shared, !walk.by_columns);
#pragma unroll 8
  for (int i = 0; i < Walk::kCount; ++i) {
    if (mirror.computed.has(mirror.line(i)))
      d[mirror.offset(p.d_strides.col, p.d_strides.row, i)] = mirror.total(i);
  }
}

}  // namespace trimat::simt

extern "C" __global__ void __launch_bounds__(trimat::simt::kThreads, Config::kBlocksPerSM)
    trimat_simt(const __grid_constant__ trimat::simt::Arguments args) {
  using namespace trimat;
  using namespace trimat::simt;
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Product& p = args.split_k.product;
  const Tile tile = tile_of_block(args);
  const bool computes = p.computed().touches(tile.top, tile.left, kTile, kTile);
  wait_for_previous_kernel();
  if (!computes && !p.fills) return;
  if (computes) accumulate(args, tile, shared);
  __syncthreads();
  if (p.triangular_a()) recompute_nan(args, tile, shared);
  store(args, tile, shared);
}
