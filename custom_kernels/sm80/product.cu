// The Ampere engine: cp.async and mma.sync, one block for each job. It serves all four dtypes, and
// is also the float64 path on Hopper, which has no wgmma for that type.
#include "common/epilogue.cuh"
#include "common/fill.cuh"
#include "common/operand_tile.cuh"
#include "common/overlap.cuh"
#include "sm80/instructions.cuh"

namespace trimat::sm80 {

using In = Config::In;
using Out = Config::Out;
using Sum = Accumulator<In>;
using TileA = OperandTile<In, Config::kAKMajor, AmpereSwizzle>;
using TileB = OperandTile<In, Config::kBKMajor, AmpereSwizzle>;
using Register = TileA::Register;

constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kBlockK = TileA::kBlockK, kStages = Config::kStages;
constexpr int kWarpM = Config::kWarpM, kWarpN = Config::kWarpN;
constexpr int kWarps = kTileM / kWarpM * (kTileN / kWarpN), kThreads = 32 * kWarps;
constexpr int kSlabs = kWarpM / 16, kPerSlab = kWarpN / 2;

// Brings blocks of one operand from global memory. Rows are those of a, or the columns of b.
template <bool kKMajor, int kRows>
struct Loader {
  static constexpr int kLines = kKMajor || kRows > kBlockK ? kRows : kBlockK, kBytes = kLines * kLineBytes;
  static constexpr int kLinesAtOnce = kThreads / 8, kPerVector = TileA::kPerVector;

  const In* first;  // this thread's first vector, at k = 0
  int64 line_stride;
  int rows;  // that exist, in this tile

  TRIMAT_INLINE Loader(const In* matrix, int64 row_stride, int64 k_stride, int row, int all_rows)
      : line_stride(kKMajor ? row_stride : k_stride), rows(min(all_rows - row, kRows)) {
    first = matrix + offset(row + row_of(threadIdx.x / 8) + (kKMajor ? 0 : along()), k_of(threadIdx.x / 8) + (kKMajor ? along() : 0));
  }

  TRIMAT_INLINE void load(uint32 tile, int k, int all_k) const {
    const In* block = first + offset(0, k);
    const uint32 mine = threadIdx.x / 8;
    const auto copy_all = [&](auto bytes_at) {
#pragma unroll
      for (int line = 0; line < kLines; line += kLinesAtOnce) {
        copy_async(tile + AmpereSwizzle::offset(line + mine, threadIdx.x % 8 * kVectorBytes),
                   block + offset(row_of(line), k_of(line)), bytes_at(row_of(line) + row_of(mine), k_of(line) + k_of(mine)));
      }
    };
    if (rows == kLines && k + kBlockK <= all_k) {
      copy_all([](int, int) { return kVectorBytes; });
    } else {
      copy_all([&](int row, int j) {
        const int elements = kKMajor ? (row < rows ? all_k - k - along() : 0) : (k + j < all_k ? rows - row - along() : 0);
        return clamp(elements, 0, kPerVector) * int(sizeof(In));
      });
    }
  }

  static TRIMAT_INLINE int along() { return threadIdx.x % 8 * kPerVector; }
  static TRIMAT_INLINE int row_of(uint32 line) { return kKMajor ? line : line / kBlockK * kBlockK; }
  static TRIMAT_INLINE int k_of(uint32 line) { return kKMajor ? 0 : line % kBlockK; }
  TRIMAT_INLINE int64 offset(int row, int k) const { return kKMajor ? row * line_stride + k : k * line_stride + row; }
};

using LoaderA = Loader<Config::kAKMajor, kTileM>;
using LoaderB = Loader<Config::kBKMajor, kTileN>;
constexpr int kStageBytes = LoaderA::kBytes + LoaderB::kBytes;
static_assert(kStageBytes == Config::kStageBytes && kThreads == Config::kThreads);

// 16 rows by one step of k. For float32 accuracy `x` is the high part of the values, and `low` the rest.
struct Fragment {
  Register x[4], low[4];

  template <class T = In>
  TRIMAT_INLINE void prepare() {
    if constexpr (kSame<T, float>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float value = __uint_as_float(x[i]);
        uint32 high, rest = 0;
        if (Config::kSplit) split_tf32(value, high, rest); else high = round_tf32(value);
        x[i] = high, low[i] = rest;
      }
    }
  }
};

TRIMAT_INLINE void multiply_step(Sum (&sums)[kSlabs][kPerSlab], TileA a, TileB b, int row, int col, int step) {
  Fragment columns[kWarpN / 16];
#pragma unroll
  for (int j = 0; j < kWarpN / 16; ++j) {
    b.load_fragment<true>(columns[j].x, col + 16 * j, step);
    columns[j].prepare();
  }
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    Fragment rows;
    a.load_fragment<false>(rows.x, row + 16 * slab, step);
    rows.prepare();
#pragma unroll
    for (int j = 0; j < kWarpN / 8; ++j) {
      auto& sum = reinterpret_cast<Sum(&)[4]>(sums[slab][4 * j]);
      const Fragment& pair = columns[j / 2];
      const Register high[2] = {pair.x[j % 2 * 2], pair.x[j % 2 * 2 + 1]};
      if constexpr (Config::kSplit) {
        // Tensor cores truncate as they accumulate, so they get one step, small terms first.
        const Register low[2] = {pair.low[j % 2 * 2], pair.low[j % 2 * 2 + 1]};
        Sum product[4] = {};
        mma<In>(product, rows.low, high);
        mma<In>(product, rows.x, low);
        mma<In>(product, rows.x, high);
        for (int i = 0; i < 4; ++i) sum[i] += product[i];
      } else {
        mma<In>(sum, rows.x, high);
      }
    }
  }
}

// `midway` runs after the first step, where its instructions hide behind the tensor cores.
template <class Midway>
TRIMAT_INLINE void multiply_block(Sum (&sums)[kSlabs][kPerSlab], TileA a, TileB b, int row, int col, Midway midway) {
  Sum block[kSlabs][kPerSlab] = {};  // summing float32 in two levels keeps a long k accurate
#pragma unroll
  for (int step = 0; step < TileA::kSteps; ++step) {
    multiply_step(Config::kSplit ? block : sums, a, b, row, col, step);
    if (step == 0) midway();
  }
  if constexpr (Config::kSplit) {
#pragma unroll
    for (int i = 0; i < kSlabs * kPerSlab; ++i) sums[i / kPerSlab][i % kPerSlab] += block[i / kPerSlab][i % kPerSlab];
  }
}

TRIMAT_INLINE void run_job(const EngineArguments& args, uint32 stages) {
  const Product& p = args.product;
  const Job job = args.schedule.job<kTileM, kTileN>(p, blockIdx.x);
  const BlockRange blocks = args.schedule.blocks<kTileM, kBlockK>(p, job);
  const LoaderA a(static_cast<const In*>(p.a) + p.a_strides.start(job.batch), p.a_strides.row, p.a_strides.col, job.row, p.m);
  const LoaderB b(static_cast<const In*>(p.b) + p.b_strides.start(job.batch), p.b_strides.col, p.b_strides.row, job.col, p.n);
  const auto load = [&](int block, int stage) {
    if (block < blocks.end) {
      a.load(stages + stage * kStageBytes, block * kBlockK, p.k);
      b.load(stages + stage * kStageBytes + LoaderA::kBytes, block * kBlockK, p.k);
    }
    commit_copies();
  };

  const int warp = warp_index(), warp_row = warp / (kTileN / kWarpN) * kWarpM, warp_col = warp % (kTileN / kWarpN) * kWarpN;
  const int row = job.row + warp_row, col = job.col + warp_col;
  const bool has_results = Region::computed(p).touches(row, col, kWarpM, kWarpN);
  const BlockRange mine = has_results ? blocks_of_rows<kBlockK>(p, row, kWarpM) : BlockRange{0, 0};

  wait_for_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) load(blocks.begin + stage, stage);

  Sum sums[kSlabs][kPerSlab] = {};
#pragma unroll 1
  for (int block = blocks.begin, stage = 0; block < blocks.end; ++block, stage = stage + 1 == kStages ? 0 : stage + 1) {
    const TileA a_tile{stages + stage * kStageBytes};
    const TileB b_tile{a_tile.address + LoaderA::kBytes};
    wait_for_copies<kStages - 2>();
    // A thread masks the very vectors that it copied, so one barrier serves both.
    if (TileA::needs_mask(p, job.row, kTileM, block * kBlockK)) a_tile.mask<kTileM, kThreads>(p, job.row, block * kBlockK, threadIdx.x);
    __syncthreads();
    const auto refill = [&] { load(block + kStages - 1, (stage == 0 ? kStages : stage) - 1); };
    if (mine.begin <= block && block < mine.end) multiply_block(sums, a_tile, b_tile, warp_row, warp_col, refill); else refill();
  }

  const Sum alpha = job.partial < 0 ? Sum(p.alpha) : 1;
#pragma unroll 1
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int top = row + 16 * slab;
    Sum x[kPerSlab];
    take_scaled(x, reinterpret_cast<const Sum(&)[kSlabs * kPerSlab]>(sums), slab, alpha);
    if (job.partial >= 0) {
      Partials<Sum, kTileM, kTileN>::store(x, args, job, top, col);
    } else if (Region::stored(p).touches(top, col, 16, kWarpN)) {
      finish_slab<In, Out>(x, p, job.batch, top, col);
      store_slab<Out>(x, args, job.batch, top, col);
    }
  }
}

}  // namespace trimat::sm80

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerMultiprocessor)
trimat_sm80(const __grid_constant__ trimat::EngineArguments args) {
  using namespace trimat;
  using namespace trimat::sm80;
  extern __shared__ __align__(128) char stages[];
  let_next_kernel_start();
  if (blockIdx.x < args.schedule.jobs) run_job(args, shared_address(stages));
  if (args.product.fills) {
    wait_for_previous_kernel();
    fill_outside<Out, kTileM, kTileN>(args, blockIdx.x * kWarps + warp_index(), gridDim.x * kWarps);
  }
}
