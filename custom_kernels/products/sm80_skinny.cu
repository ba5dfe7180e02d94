// A tall and skinny a times a small b, at any alignment. A block keeps b in shared memory, and streams chunks
// of rows through it: they come and go as they lie, and fragments are picked out of those copies.
#include "arch/dependent_launch.cuh"
#include "arch/sm90.cuh"
#include "products/recompute.cuh"
#include "tile/lines.cuh"
#include "tile/step.cuh"

namespace trimat::sm80 {

// A chunk of a, c or d in shared memory. Its lines lie as far apart as in global memory, modulo a vector.
struct Staging {
  int offset, pitch;
  int joined;      // its rows have no gaps, and move as one line
  int lanes_log2;  // of the threads that share a line. A thread's lines lie a multiple of eight apart.
  int aligned;     // its lines start on vectors, or on pairs if they are rows of d
};

struct SkinnyArguments {
  Product product;
  int64 a_extent, c_extent;  // the bytes of all their matrices
  Staging a, c, d;
  int rows;       // of a chunk
  uint32 chunks;  // of a matrix
  // So many blocks share the chunks that have the same b.
  uint32 group_blocks, group_chunks;
};

using In = Config::In;
using Out = Config::Out;
// A warp takes kRows rows and kStrips strips of columns at a time.
constexpr int kRows = 32, kStrip = 16, kStrips = Config::kStrips, kCols = kStrips * kStrip;
constexpr int kStepK = 32 / sizeof(In), kPerRegister = 4 / sizeof(In);
using Operands = Step<In, Config::k3xTF32, kRows, kStrip>;
using Sums = float[kStrips][kRows / 16][kStrip / 2];

template <class T, bool kByColumns>
struct Chunk {
  const Staging& staging;
  const Strides& strides;
  Lines<T> start;

  TRIMAT_INLINE Chunk(const Staging& staging, uint32 memory, const void* tensor, const Strides& strides,
                      BatchIndex batch, int top)
      : staging(staging),
        strides(strides),
        start(Lines<T>::of(static_cast<const T*>(tensor) + strides.start(batch) + top * strides.row,
                           memory + staging.offset, 0)) {}

  TRIMAT_INLINE int offset(int row, int col) const {
    return (kByColumns ? col : row) * staging.pitch + (kByColumns ? row : col) * int(sizeof(T));
  }
  TRIMAT_INLINE uint32 at(int row, int col) const { return start.shared + offset(row, col); }

  TRIMAT_INLINE Team team() const {
    const int lanes = 1 << staging.lanes_log2;
    return {int(threadIdx.x) & lanes - 1, lanes};
  }

  // The thread's, of a chunk of this size.
  TRIMAT_INLINE Lines<T> lines(int rows, int cols) const {
    const int all = kByColumns ? cols : staging.joined ? 1 : rows;
    const int length = kByColumns ? rows : staging.joined ? rows * cols : cols;
    const int first = threadIdx.x >> staging.lanes_log2, step = blockDim.x >> staging.lanes_log2;
    const int64 pitch = (kByColumns ? strides.col : strides.row) * sizeof(T);
    return {start.global + first * pitch,
            start.shared + first * staging.pitch,
            first < all ? length * int(sizeof(T)) : 0,
            (all - first + step - 1) >> __ffs(step) - 1,
            step * pitch,
            step * staging.pitch};
  }

  TRIMAT_INLINE void fetch(int rows, int cols, const void* tensor, int64 extent) const {
    const Lines<T> own = lines(rows, cols);
    if (own.bytes) own.fetch(team(), static_cast<const char*>(tensor) + extent);
  }
};
using ChunkA = Chunk<In, Config::kAByColumns>;
using ChunkD = Chunk<Out, Config::kDByColumns>;  // also of c

TRIMAT_INLINE uint32 as_register(const In (&x)[kPerRegister]) {
  uint32 word;
  return memcpy(&word, x, sizeof(word)), word;
}

// A lane's first k in a step. Its second register lies half a step further.
TRIMAT_INLINE int lane_k() { return lane_index() % 4 * kPerRegister; }

// b as fragments, with zeros outside its triangle and beyond its edges: a vector for each strip, step and
// lane.
struct Factor {
  uint32 shared;
  int steps;

  TRIMAT_INLINE uint32 at(int strip, int step) const {
    return shared + ((strip * steps + step) * 32 + lane_index()) * kVectorBytes;
  }

  // A warp takes a step of kStrips strips, whose loads overlap.
  TRIMAT_INLINE void fill(const Product& p, BatchIndex batch) const {
    const In* const b = static_cast<const In*>(p.b) + p.b_strides.start(batch);
    const bool unit = Config::kTriangularB && p.unit;
#pragma unroll 1
    for (int index = warp_index(); index < steps * ceil_div(p.n, kCols); index += blockDim.x / 32) {
      const int step = index % steps, first = index / steps * kStrips;
      const int top = step * kStepK + lane_k(), left = first * kStrip + lane_index() / 4;
      const In* column = b + p.b_strides.at(top, left);
      In x[2 * kStrips][2][kPerRegister];
#pragma unroll
      for (int j = 0; j < 2 * kStrips; ++j, column += 8 * p.b_strides.col) {
#pragma unroll
        for (int i = 0; i < 2 * kPerRegister; ++i) {
          const int down = i / kPerRegister * kStepK / 2 + i % kPerRegister, k = top + down,
                    col = left + 8 * j;
          const bool is_read = !Config::kTriangularB || p.b_band.narrowed(unit).contains(col, k);
          In& entry = x[j][i / kPerRegister][i % kPerRegister] = unit && k == col ? convert<In>(1.0f) : In{};
          load_if((k < p.k) & (col < p.n) & is_read, column + down * p.b_strides.row, entry);
        }
      }
#pragma unroll
      for (int j = 0; j < 2 * kStrips; j += 2)
        store_shared(at(first + j / 2, step), uint4{as_register(x[j][0]), as_register(x[j][1]),
                                                    as_register(x[j + 1][0]), as_register(x[j + 1][1])});
    }
  }
};

template <bool kAligned>
TRIMAT_INLINE void load_rows(Operands& operands, const ChunkA& a, int top, int first) {
  constexpr bool kByColumns = Config::kAByColumns;
  const int lane = lane_index();
  const uint32 own = !kAligned    ? a.at(top + lane / 4, first + lane_k())
                     : kByColumns ? a.at(top + (lane & 8), first + lane / 16 * 8 + lane % 8)
                                  : a.at(top + lane % 16, first + lane / 16 * kStepK / 2);
#pragma unroll
  for (int slab = 0; slab < kRows / 16; ++slab) {
    auto& words = operands.a[slab];
    if constexpr (kAligned) {
      load_matrices<kByColumns>(own + a.offset(16 * slab, 0), words[0], words[1], words[2], words[3]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        In x[kPerRegister];
#pragma unroll
        for (int j = 0; j < kPerRegister; ++j)
          x[j] = load_shared<In>(own + a.offset(16 * slab + i % 2 * 8, i / 2 * kStepK / 2 + j));
        words[i] = as_register(x);
      }
    }
  }
}

template <bool kAligned>
TRIMAT_INLINE void accumulate(Sums& sums, const Product& p, const ChunkA& a, Factor b, int top, int left) {
  const Range steps = Config::kTriangularB ? blocks_of_cols<kStepK>(p, left, kCols) : Range{0, b.steps};
#pragma unroll 1
  for (int step = steps.begin; step < steps.end; ++step) {
    const int first = step * kStepK;
    Operands operands;
    load_rows<kAligned>(operands, a, top, first);
    if (first + kStepK > p.k) {  // what lies beyond a row may be NaN
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        const int rest = p.k - first - lane_k() - i / 2 % 2 * kStepK / 2;
        operands.a[i / 4][i % 4] &= rest >= kPerRegister ? ~0u : rest > 0 ? 0xffff : 0;
      }
    }
    Operands::Slab slabs[kRows / 16];
#pragma unroll
    for (int slab = 0; slab < kRows / 16; ++slab) slabs[slab].set(operands.a[slab]);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int col = left + strip * kStrip;
      const bool is_zero = Config::kTriangularB ? !p.b_band.touches(col, first, kStrip, kStepK) : col >= p.n;
      if (Config::k3xTF32 && is_zero) continue;  // other products are quicker than this branch
      const uint4 columns = load_shared<uint4>(b.at(left / kStrip + strip, step));
      memcpy(operands.b, &columns, sizeof(columns));
      operands.add_to(sums[strip], slabs);
    }
  }
}

// Calls visit(address, col, values) for each 16 x 16 of the sums, given the lane's place in the first.
template <class Visit>
TRIMAT_INLINE void for_each_square(Sums& sums, const ChunkD& chunk, int row, int col, Visit visit) {
  const uint32 own = chunk.at(row, col);
#pragma unroll
  for (int i = 0; i < kStrips * kRows / 16; ++i)
    visit(own + chunk.offset(i % 2 * 16, i / 2 * kStrip), col + i / 2 * kStrip, sums[i / 2][i % 2]);
}

// Scales the sums, and adds c.
TRIMAT_INLINE void finish(Sums& sums, const Product& p, const ChunkD& c, int top, int left) {
  const int lane = late_lane_index();
  for_each_square(sums, c, top + lane / 4, left + lane % 4 * 2, [&](uint32 at, int first, float* x) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x[i] *= float(p.alpha);
      if (Config::kHasC && first + fragment_column(i) < p.n)
        x[i] += float(p.beta) *
                convert<float>(load_shared<Out>(at + c.offset(fragment_row(i), fragment_column(i))));
    }
  });
}

template <class T = Out>
TRIMAT_INLINE void stage(Sums& sums, const Product& p, const ChunkD& d, int top, int left) {
  const int lane = lane_index(), row = top + lane / 4, col = left + lane % 4 * 2;
  if constexpr (sizeof(T) == 2 && Config::kDByColumns && Config::kHasMatrixStores) {
    if (d.staging.aligned)
      return for_each_square(sums, d, top + (lane & 8), left + lane / 16 * 8 + lane % 8,
                             [](uint32 at, int, const float* x) { sm90::store_eight<T, true>(at, x); });
  } else if constexpr (sizeof(T) == 2 && !Config::kDByColumns) {
    if (d.staging.aligned)
      return for_each_square(sums, d, row, col, [&](uint32 at, int first, const float* x) {
#pragma unroll
        for (int i = 0; i < 8; i += 2)
          store_shared_if(first + fragment_column(i) < p.n,
                          at + d.offset(fragment_row(i), fragment_column(i)),
                          __uint_as_float(pack_pair<T>(x[i], x[i + 1])));
      });
  }
  for_each_square(sums, d, row, col, [&](uint32 at, int first, const float* x) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      store_shared_if(Config::kDByColumns || first + fragment_column(i) < p.n,
                      at + d.offset(fragment_row(i), fragment_column(i)), convert<T>(x[i]));
  });
}

// As in recompute.cuh, for results that are staged. The chunk starts at row `first`.
TRIMAT_INLINE void mend(const Product& p, BatchIndex batch, const ChunkD& d, int first, int top, int left) {
  __syncwarp();
  const Elements<In, Out, double, Config::kTriangularB> matrix{p, batch};
  const int row = top + late_lane_index();
#pragma unroll 1
  for (int col = left; col < min(left + kCols, p.n); ++col) {
    if (is_suspect<In>(convert<float>(load_shared<Out>(d.at(row, col))), p, first + row, col)) {
      const float sum = float(matrix.plain_sum(first + row, col, {0, p.k}));
      store_shared_if(true, d.at(row, col),
                      Config::kHasC ? matrix.finished(opaque(first + row), col, sum)
                                    : convert<Out>(float(p.alpha) * sum));
    }
  }
  __syncwarp();
}

}  // namespace trimat::sm80

extern "C" __global__ void __launch_bounds__(256, 2)
    trimat_sm80_skinny(const __grid_constant__ trimat::sm80::SkinnyArguments args) {
  using namespace trimat;
  using namespace trimat::sm80;
  extern __shared__ __align__(128) char memory[];
  const Product& p = args.product;
  const Factor b{shared_address(memory), ceil_div(p.k, kStepK)};
  const uint32 group = blockIdx.x / args.group_blocks, end = (group + 1) * args.group_chunks;
  uint32 job = group * args.group_chunks + blockIdx.x % args.group_blocks;

  BatchIndex batch;
  int first, rows;
  const auto of_a = [&] { return ChunkA(args.a, b.shared, p.a, p.a_strides, batch, first); };
  const auto of_c = [&] { return ChunkD(args.c, b.shared, p.c, p.c_strides, batch, first); };
  const auto fetch = [&] {
    batch = BatchIndex::of(job / args.chunks, p.batch), first = job % args.chunks * args.rows;
    rows = min(args.rows, p.m - first);
    of_a().fetch(rows, p.k, p.a, args.a_extent);
    if constexpr (Config::kHasC) of_c().fetch(rows, p.n, p.c, args.c_extent);
    commit_copies();
  };
  wait_for_previous_kernel();
  fetch();
  b.fill(p, batch);
  while (job < end) {
    const ChunkA a = of_a();
    const ChunkD d(args.d, b.shared, p.d, p.d_strides, batch, first);
    const int height = rows, slabs = ceil_div(rows, kRows);
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (int slab = warp_index(), left = 0;; slab += blockDim.x / 32) {
      while (slab >= slabs) slab -= slabs, left += kCols;
      if (left >= p.n) break;
      Sums sums = {};
      constexpr bool kHasMatrixLoads = sizeof(In) == 2 || !Config::kAByColumns;
      if (kHasMatrixLoads && args.a.aligned)
        accumulate<true>(sums, p, a, b, slab * kRows, left);
      else
        accumulate<false>(sums, p, a, b, slab * kRows, left);
      const auto& all = reinterpret_cast<const float (&)[1][kRows * kCols / 32]>(sums);
      const bool is_spoiled = (Config::kTriangularB || kSame<In, float>) && has_suspects<true, true>(all, p);
      finish(sums, p, of_c(), slab * kRows, opaque(left));
      stage(sums, p, d, slab * kRows, left);
      if (is_spoiled) mend(p, batch, d, first, slab * kRows, left);
    }
    __syncthreads();
    if ((job += args.group_blocks) < end)
      fetch();
    else
      let_next_kernel_start();
    d.lines(height, p.n).store(d.team());
  }
}
