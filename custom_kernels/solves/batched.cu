// Substitution for very many triangles with a few right-hand sides each, which is bound by reading them.
// kSide lanes take a triangle square by square, with kColumns of its systems in shared memory. They wait for
// no other warp, and convert as they read.
#include "arch/dependent_launch.cuh"
#include "solves/divisor.cuh"
#include "solves/system.cuh"
#include "tile/shuffle.cuh"

namespace trimat::solves {

using In = Config::T;
using Out = Config::Out;
using T = Accumulator<In>;
constexpr int kSide = Config::kSide, kPitch = kSide + 1, kColumns = Config::kColumns;
constexpr bool kLong = Config::kLong;  // whether there is more than one square
constexpr int kBlocksPerSM = sizeof(T) == 4 ? (kLong ? 4 : 6) : (kLong ? 3 : 4);

// One entry of each system.
struct alignas(kColumns * sizeof(T) < 16 ? kColumns * sizeof(T) : 16) Entry {
  T of[kColumns];
};

TRIMAT_INLINE int lane_of_side() { return threadIdx.x % kSide; }

// A square of a lower triangle on its way to shared memory. The lanes read along its shorter stride.
struct Square {
  In values[kSide];

  TRIMAT_INLINE void fetch(View<const In> a, bool by_columns, int n, int top, int left) {
    const int lane = lane_of_side(), rows = min(n - top, kSide), reach = top - left;
    const int first = by_columns ? 0 : lane - reach, last = !by_columns   ? rows
                                                            : lane < rows ? lane + reach + 1
                                                                          : 0;
    const View<const In> lines = by_columns ? a.from(top, left).transposed() : a.from(top, left);
    const In* from = &lines(0, lane);
#pragma unroll
    for (int line = 0; line < kSide; ++line, from = opaque(from + lines.row_stride))
      load_if((first <= line) & (line < last), from, values[line]);
  }

  TRIMAT_INLINE void stage(T* square, bool by_columns) const {
    T* const start = square + lane_of_side() * (by_columns ? kPitch : 1);
    const int step = by_columns ? 1 : kPitch;
    __syncwarp();
#pragma unroll
    for (int line = 0; line < kSide; ++line) start[line * step] = convert<T>(values[line]);
    __syncwarp();
  }
};

// `row` is the lane's, of a square on the diagonal.
TRIMAT_INLINE Entry solve_across_lanes(const T* row, int rows, bool unit, Entry rest) {
  const int lane = lane_of_side();
  const Divisor<T> diagonal(unit ? T(1) : row[lane]);
#pragma unroll 4
  for (int k = 0; k + 1 < rows; ++k) {
#pragma unroll
    for (T& own : rest.of) {
      const T x = from_lane(diagonal.divide(own), k, kSide);
      own = lane > k ? fma(-x, row[k], own) : own;
    }
  }
#pragma unroll
  for (T& own : rest.of) own = diagonal.divide(own);
  return rest;
}

// In place, for the entries at `entries[0]`, `entries[step]` and so on.
TRIMAT_INLINE void substitute(View<const In> a, int n, bool unit, T* square, Entry* entries, int step) {
  const int lane = lane_of_side();
  const bool by_columns = llabs(a.row_stride) < llabs(a.col_stride);
  const T* const row = square + lane * kPitch;
  Square next = {};
  next.fetch(a, by_columns, n, 0, 0);
  for (int top = 0; top < (kLong ? n : 1); top += kSide) {
    Entry& own = entries[min(top + lane, n - 1) * step];
    Entry rest = own;
    for (int left = 0; kLong && left < top; left += kSide) {
      next.stage(square, by_columns);
      next.fetch(a, by_columns, n, top, left + kSide);
      Entry sum = {};
#pragma unroll 8
      for (int k = 0; k < kSide; ++k) {
        const Entry x = entries[(left + k) * step];
#pragma unroll
        for (int j = 0; j < kColumns; ++j) sum.of[j] = fma(row[k], x.of[j], sum.of[j]);
      }
#pragma unroll
      for (int j = 0; j < kColumns; ++j) rest.of[j] -= sum.of[j];
    }
    next.stage(square, by_columns);
    if (kLong && top + kSide < n) next.fetch(a, by_columns, n, top + kSide, 0);
    rest = solve_across_lanes(row, min(n - top, kSide), unit, rest);
    if (top + lane < n) own = rest;
  }
}

extern "C" __global__ void __launch_bounds__(128, kBlocksPerSM)
    trimat_solve_batched(const __grid_constant__ Substitution p) {
  extern __shared__ __align__(16) char memory[];
  T* const squares = reinterpret_cast<T*>(memory);
  const int side = threadIdx.x / kSide, lane = lane_of_side();
  Entry* const entries = reinterpret_cast<Entry*>(squares + blockDim.x * kPitch) + side * p.n;
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Lanes beyond the last job repeat it, and store nothing.
  const uint32 groups = ceil_div<uint32>(p.columns, kColumns),
               jobs = p.batch[0] * p.batch[1] * p.batch[2] * groups;
  const uint32 place = blockIdx.x * (blockDim.x / kSide) + side, job = min(place, jobs - 1);
  const int column = job % groups * kColumns, columns = place < jobs ? p.columns - column : 0;
  const BatchIndex matrix = BatchIndex::of(job / groups, p.batch);
  const auto b = View<const In>::of(p.b, p.b_strides, matrix).from(0, column);
  auto a = View<const In>::of(p.a, p.a_strides, matrix);

#pragma unroll 2
  for (int i = lane; i < p.n; i += kSide) {
    In given[kColumns] = {};
#pragma unroll
    for (int j = 0; j < kColumns; ++j) load_if(j < columns, &b(i, j), given[j]);
    Entry entry;
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      entry.of[j] = p.scale<T>() * conjugate(convert<T>(given[j]), p.conjugates_b);
    entries[i] = entry;
  }
  // An upper triangle is a lower one when its indices run backwards.
  bool upper = p.upper;
#pragma unroll 1
  for (int pass = 0; pass <= p.twice; ++pass, a = a.transposed(), upper = !upper) {
    __syncwarp();
    if (kComplex<T> && pass) {  // the adjoint's equation is the conjugate of the transpose's
      for (int i = lane; i < p.n; i += kSide)
        for (T& value : entries[i].of) value = conjugate(value);
      __syncwarp();
    }
    substitute(upper ? a.reversed(p.n, p.n) : a, p.n, p.unit, squares + side * kSide * kPitch,
               upper ? entries + p.n - 1 : entries, upper ? -1 : 1);
  }
  __syncwarp();
  const auto x = View<Out>::of(p.x, p.x_strides, matrix).from(0, column);
  for (int i = lane; i < p.n; i += kSide) {
    const Entry entry = entries[i];
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      store_if(j < columns, &x(i, j), convert<Out>(conjugate(entry.of[j], p.conjugates_x != p.twice)));
  }
}

}  // namespace trimat::solves
