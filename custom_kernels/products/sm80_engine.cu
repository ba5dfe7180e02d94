// The Ampere engine: cp.async and mma.sync, one block for each job. It serves all four dtypes, and
// is also the float64 path on Hopper, which has no wgmma for that type.
#include "arch/dependent_launch.cuh"
#include "products/epilogue.cuh"
#include "products/fill.cuh"
#include "products/recompute.cuh"
#include "products/turned_slab.cuh"
#include "tile/loader.cuh"
#include "tile/operand_tile.cuh"
#include "tile/step.cuh"
#include "tile/word_loader.cuh"

namespace trimat::sm80 {

using In = Config::In;
using Out = Config::Out;
using Sum = Accumulator<In>;
using TileA = OperandTile<In, Config::kAKMajor, AmpereSwizzle>;
using TileB = OperandTile<In, Config::kBKMajor, AmpereSwizzle>;

constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kBlockK = TileA::kBlockK,
              kStages = Config::kStages;
constexpr int kWarpM = Config::kWarpM, kWarpN = Config::kWarpN;
constexpr int kWarps = kTileM / kWarpM * (kTileN / kWarpN), kThreads = 32 * kWarps;
constexpr int kSlabs = kWarpM / 16, kPerSlab = kWarpN / 2;

using Sums = Sum[kSlabs][kPerSlab];
using Flat = Sum[kSlabs * kPerSlab];
using ParkedSums = Parked<Sum, kSlabs * kPerSlab>;

constexpr bool kByWords = Config::kByWords;
template <bool kKMajor, int kRows>
using LoaderOf =
    Either<kByWords, WordLoader<In, kKMajor, kRows, kThreads>, Loader<In, kKMajor, kRows, kThreads>>;
using LoaderA = LoaderOf<Config::kAKMajor, kTileM>;
using LoaderB = LoaderOf<Config::kBKMajor, kTileN>;
constexpr int kStageBytes = LoaderA::kBytes + LoaderB::kBytes;
static_assert(kStageBytes == Config::kStageBytes && kThreads == Config::kThreads);

TRIMAT_INLINE uint32 warp_row() { return threadIdx.x / 32 / (kTileN / kWarpN) * kWarpM; }
TRIMAT_INLINE uint32 warp_col() { return threadIdx.x / 32 % (kTileN / kWarpN) * kWarpN; }

using Operands = Step<In, Config::k3xTF32, kWarpM, kWarpN>;

TRIMAT_INLINE void load_step(Operands& operands, uint32 stage, int step) {
#pragma unroll
  for (int j = 0; j < kWarpN / 16; ++j) {
    auto& pair = reinterpret_cast<Operands::Register(&)[Operands::kRegisters]>(operands.b[2 * j]);
    TileB{stage + LoaderA::kBytes}.load_fragment<true>(pair, warp_col() + 16 * j, step);
  }
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab)
    TileA{stage}.load_fragment<false>(operands.a[slab], warp_row() + 16 * slab, step);
}

TRIMAT_INLINE Range blocks_of(const EngineArguments& args, const Job& job) {
  return args.schedule.blocks<kTileM, kTileN, kBlockK, Config::kTriangularB, Config::kSums>(args.product,
                                                                                            job);
}

TRIMAT_INLINE void accumulate(Sums& sums, const EngineArguments& args, const Job& job, ParkedSums& parked,
                              uint32 stages) {
  constexpr int kSteps = TileA::kSteps;
  const Product& p = args.product;
  const Range blocks = blocks_of(args, job), unmasked = unmasked_blocks<kBlockK>(p, job.row, kTileM);
  const LoaderA a(static_cast<const In*>(p.a) + p.a_strides.start(job.batch), p.a_strides.row,
                  p.a_strides.col, job.row, p.m);
  const LoaderB b(static_cast<const In*>(p.b) + p.b_strides.start(job.batch), p.b_strides.col,
                  p.b_strides.row, job.col, p.n);
  const auto place = [&](int number) {
    return Place::of<kTileM, kBlockK, Config::kSums>(p, job.row, number);
  };
  const auto of_matrix = [&](auto loader, const Strides& strides, int matrix) {
    loader.first += matrix * strides.batch[2];
    return loader;
  };
  // The stage that was read last is refilled while the next one is multiplied.
  const auto request_ragged = [&](int number, uint32 stage) {
    if (number >= blocks.end) return;
    const int matrix = place(number).matrix, k = place(number).block * kBlockK;
    if (!a.is_whole(k, p.k)) of_matrix(a, p.a_strides, matrix).load_ragged(stage, k, p.k);
    if (!b.is_whole(k, p.k)) of_matrix(b, p.b_strides, matrix).load_ragged(stage + LoaderA::kBytes, k, p.k);
  };
  const auto request_whole = [&](const auto& loader, const Strides& strides, int number, uint32 tile) {
    const int k = place(number).block * kBlockK;
    if constexpr (!kByWords)
      of_matrix(loader, strides, place(number).matrix)
          .load_whole(number < blocks.end && loader.is_whole(k, p.k), tile, k);
  };
  // A thread masks the very vectors that it copied, so one barrier serves both. Words have other owners.
  const auto receive = [&](int number, uint32 stage) {
    const int block = place(number).block;
    if (kByWords && (Config::kTriangularB || !unmasked.has(block))) __syncthreads();
    if (number < blocks.end && !unmasked.has(block))
      TileA{stage}.mask<kTileM, kThreads>(p.a_band_in_place(), p.unit, job.row, block * kBlockK,
                                          opaque(threadIdx.x));
    if (Config::kTriangularB && block < blocks.end &&
        !unmasked_blocks_of_cols<kBlockK>(p, job.col, kTileN).has(block))
      TileB{stage + LoaderA::kBytes}.mask<kTileN, kThreads>(p.b_band, 0, job.col, block * kBlockK,
                                                            opaque(threadIdx.x));
    __syncthreads();
  };

  // NaN in the rows that are never loaded would cost a recomputation.
  if (kByWords && (a.rows < kTileM || b.rows < kTileN)) {
    for (int i = 0; i < min(blocks.end - blocks.begin, kStages); ++i) {
      if (a.rows < kTileM) TileA{stages + i * kStageBytes}.clear<kTileM, kThreads>(threadIdx.x);
      if (b.rows < kTileN)
        TileB{stages + i * kStageBytes + LoaderA::kBytes}.clear<kTileN, kThreads>(threadIdx.x);
    }
    __syncthreads();
  }
  wait_for_previous_kernel();
  if (blocks.begin == blocks.end) return;
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) {
    request_ragged(blocks.begin + i, stages + i * kStageBytes);
    request_whole(a, p.a_strides, blocks.begin + i, stages + i * kStageBytes);
    request_whole(b, p.b_strides, blocks.begin + i, stages + i * kStageBytes + LoaderA::kBytes);
    commit_copies();
  }
  wait_for_copies<kStages - 2>();
  receive(blocks.begin, stages);

  // Each step's fragments are loaded under the products of the step before, also across the barrier.
  Operands fragments[2];
  uint32 stage = stages, free = stages + (kStages - 1) * kStageBytes;
  load_step(fragments[0], stage, 0);
  const auto multiply = [&](int block) {
    Sum of_block[kSlabs][kPerSlab] = {};  // summing float32 in two levels keeps a long k accurate
    request_ragged(block + kStages - 1, free);
#pragma unroll
    for (int step = 0; step < kSteps - 1; ++step) {
      load_step(fragments[(step + 1) % 2], stage, step + 1);
      if (step == 0) request_whole(a, p.a_strides, block + kStages - 1, free);
      if (step == 1) request_whole(b, p.b_strides, block + kStages - 1, free + LoaderA::kBytes);
      fragments[step % 2].add_to(Config::k3xTF32 ? of_block : sums);
    }
    commit_copies();
    free = stage;
    if (block + 1 < blocks.end)
      stage = stage == stages + (kStages - 1) * kStageBytes ? stages : stage + kStageBytes;
    wait_for_copies<kStages - 2>();
    receive(block + 1, stage);
    load_step(fragments[0], stage, 0);
    fragments[1].add_to(Config::k3xTF32 ? of_block : sums);
    if constexpr (Config::k3xTF32) {
#pragma unroll
      for (int i = 0; i < kSlabs * kPerSlab; ++i)
        sums[i / kPerSlab][i % kPerSlab] += of_block[i / kPerSlab][i % kPerSlab];
    }
  };
  if constexpr (Config::kLongSum) {
    auto& all = reinterpret_cast<Flat&>(sums);
    __shared__ Range of_job;  // as for the job
    if (threadIdx.x == 0) of_job = blocks;
    __syncthreads();
    sum_in_runs<kBlockK, 8, sizeof(Sum) == 8 ? kFloat64Run : kEngineRun>(all, parked, of_job, [&](Range run) {
#pragma unroll
      for (Sum& sum : all) sum = 0;
#pragma unroll 1
      for (int block = run.begin; block < run.end; ++block) multiply(block);
    });
  } else {
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) multiply(block);
  }
}

TRIMAT_INLINE void recompute(Sums& sums, const EngineArguments& args, const Job& job, ParkedSums& parked) {
  recompute_suspects<In, Config::kTriangularB, kBlockK, Config::kSums, kTileM>(
      sums, args.product, job.batch, job.row + warp_row(), job.col + warp_col(), blocks_of(args, opaque(job)),
      parked);
}

TRIMAT_INLINE void store(Sums& sums, const EngineArguments& args, const Job& job) {
  const int top = job.row + warp_row(), left = job.col + warp_col();
  if constexpr (kByWords) {
    extern __shared__ __align__(128) char stages[];
    auto& turned = reinterpret_cast<TurnedSlab<Out, kWarpN>*>(stages)[threadIdx.x / 32];
    static_assert(!kByWords || kWarps * sizeof(turned) <= kStageBytes + 1024);
    if (job.partial < 0 && !args.output.vectors) {
#pragma unroll 1
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int row = top + kSlabRows * slab;
        if (!args.product.stored().touches(row, left, kSlabRows, kWarpN)) continue;
        Sum x[kPerSlab];
        take_scaled(x, reinterpret_cast<const Flat&>(sums), slab, Sum(args.product.alpha));
        finish_slab<In, Out>(x, args.product, job.batch, row, left);
        turned.store(x, args.product, job.batch, row, left);
      }
      return;
    }
  }
  store_warp_tile<In, Out, kTileM, kTileN>(sums, args, job.batch, job.partial, top, left);
}

// Inlined, this would make ptxas schedule the main loop of the largest tile worse.
[[maybe_unused]] static __device__ __noinline__ void finish_apart(const EngineArguments& args, const Job& job,
                                                                  ParkedSums& parked) {
  Sums sums;
  parked.take(reinterpret_cast<Flat&>(sums));
  recompute(sums, args, job, parked);
  store(sums, args, job);
}

TRIMAT_INLINE void run_job(const EngineArguments& args, uint32 stages) {
  const Product& p = args.product;
  __shared__ Job job;  // the main loop has no registers to spare
  if (threadIdx.x == 0) job = args.schedule.job<kTileM, kTileN, Config::kTriangularB>(p, blockIdx.x);
  __syncthreads();
  Sum sums[kSlabs][kPerSlab] = {};
  ParkedSums parked;
  accumulate(sums, args, job, parked, stages);
  if (kByWords) __syncthreads();  // the results may pass through the stages
  if (has_suspects<kSame<In, float>, Config::kTriangularB>(sums, p)) {
    if constexpr (kSlabs * kPerSlab > 64) {
      parked.put(reinterpret_cast<Flat&>(sums));
      return finish_apart(args, job, parked);
    } else {
      recompute(sums, args, job, parked);
    }
  }
  store(sums, args, job);
}

}  // namespace trimat::sm80

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSM)
    trimat_sm80(const __grid_constant__ trimat::EngineArguments args) {
  using namespace trimat;
  using namespace trimat::sm80;
  extern __shared__ __align__(128) char stages[];
  if (blockIdx.x < args.schedule.jobs) run_job(args, shared_address(stages));
  // It never lets the next kernel start early: those blocks would crowd onto the first free SMs.
  wait_for_previous_kernel();
  if (args.product.fills)
    fill_outside<Out, kTileM, kTileN>(args, blockIdx.x * kWarps + warp_index(), gridDim.x * kWarps);
}
