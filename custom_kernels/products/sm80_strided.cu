// An engine that reads operands of any strides and alignment where they lie, for calls on which a copy would
// cost more than the product. In its smaller tiles, groups of warps share out k, so small results still keep
// many loads in flight.
#include "arch/dependent_launch.cuh"
#include "products/epilogue.cuh"
#include "products/fill.cuh"
#include "products/recompute.cuh"
#include "tile/operand_tile.cuh"
#include "tile/step.cuh"
#include "tile/strided_loader.cuh"

namespace trimat::sm80 {

using In = Config::In;
using Out = Config::Out;
using Sum = Accumulator<In>;
using Tile = OperandTile<In, true, AmpereSwizzle>;

constexpr int kSide = Config::kSide, kWarps = 8, kThreads = 32 * kWarps;
constexpr int kSlabs = kSide == 64 ? 2 : 1, kAcross = kSide / 16, kInGroup = kAcross * kAcross / kSlabs;
constexpr int kGroups = kWarps / kInGroup;
using Loader = StridedLoader<In, kSide, kThreads>;
using Operands = Step<In, Config::k3xTF32, 16 * kSlabs, 16>;
using Sums = Sum[kSlabs][8];
constexpr int kStageBytes = 2 * Loader::kBytes, kOwnSteps = Loader::kBlocks * Tile::kSteps / kGroups;

TRIMAT_INLINE uint32 group() { return threadIdx.x / 32 / kInGroup; }
TRIMAT_INLINE uint32 warp_row() { return threadIdx.x / 32 % kInGroup / kAcross * 16 * kSlabs; }
TRIMAT_INLINE uint32 warp_col() { return threadIdx.x / 32 % kAcross * 16; }

TRIMAT_INLINE void multiply(Sums& sums, uint32 stage, uint32 b_offset) {
  // Tensor cores truncate a float32 sum, so they get one chunk at a time.
  constexpr bool kTwoLevels = kSame<Sum, float>;
  Sums of_chunk = {};
#pragma unroll(Config::k3xTF32&& kSide == 64 ? 2 : kOwnSteps)  // any more would spill
  for (int i = 0; i < kOwnSteps; ++i) {
    const uint32 step = group() * kOwnSteps + i, a = stage + step / Tile::kSteps * Loader::kBlockBytes;
    Operands operands;
    auto& pair = reinterpret_cast<Operands::Register(&)[Operands::kRegisters]>(operands.b);
    Tile{a + b_offset}.load_fragment<true>(pair, warp_col(), step % Tile::kSteps);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      Tile{a}.load_fragment<false>(operands.a[slab], warp_row() + 16 * slab, step % Tile::kSteps);
    operands.add_to(kTwoLevels ? of_chunk : sums);
  }
#pragma unroll
  for (int i = 0; kTwoLevels && i < kSlabs * 8; ++i) sums[i / 8][i % 8] += of_chunk[i / 8][i % 8];
}

TRIMAT_INLINE void add_groups(Sums& sums, char* memory) {
  auto& shared = *reinterpret_cast<Sum(*)[8][kThreads]>(memory);
  __syncthreads();
  for (int i = 0; i < 8; ++i) shared[i][threadIdx.x] = sums[0][i];
  __syncthreads();
  if (group() > 0) return;
#pragma unroll
  for (int other = 1; other < kGroups; ++other) {
    for (int i = 0; i < 8; ++i) sums[0][i] += shared[i][threadIdx.x + other * 32 * kInGroup];
  }
}

TRIMAT_INLINE void run_job(const EngineArguments& args, char* memory) {
  const Product& p = args.product;
  const auto job_of = [&](uint32 index) {
    return args.schedule.job<kSide, kSide, Config::kTriangularB>(p, index);
  };
  const Job job = job_of(blockIdx.x);
  const auto chunks_of = [&](const Job& job) {
    return args.schedule.blocks<kSide, kSide, Loader::kChunkK, Config::kTriangularB, Config::kSums>(p, job);
  };
  const Range chunks = chunks_of(job);
  Loader a{static_cast<const In*>(p.a) + p.a_strides.start(job.batch), p.a_strides.row, p.a_strides.col,
           job.row, p.m};
  Loader b{static_cast<const In*>(p.b) + p.b_strides.start(job.batch), p.b_strides.col, p.b_strides.row,
           job.col, p.n};
  const int row = job.row + warp_row(), col = job.col + warp_col();
  const bool has_results = p.computed().touches(row, col, 16 * kSlabs, 16);
  const bool b_is_a = !Config::kTriangularB && p.structure == kSymmetric && job.row == job.col;
  Sums sums = {};
  wait_for_previous_kernel();

  // A chunk is multiplied while the next one travels.
  uint32 stage = 0;
#pragma unroll 1
  for (int chunk = chunks.begin; chunk <= chunks.end; ++chunk, stage ^= kStageBytes) {
    if (chunk < chunks.end) {
      const auto [matrix, block] = Place::of<kSide, Loader::kChunkK, Config::kSums>(p, job.row, chunk);
      a.read(matrix * p.a_strides.batch[2], block * Loader::kChunkK, p.k, p.triangular_a(), p.a_band(),
             p.unit);
      if (!b_is_a)
        b.read(matrix * p.b_strides.batch[2], block * Loader::kChunkK, p.k, Config::kTriangularB, p.b_band,
               false);
    }
    if (chunk > chunks.begin && has_results)
      multiply(sums, shared_address(memory) + (stage ^ kStageBytes), b_is_a ? 0 : Loader::kBytes);
    if (chunk == chunks.end) break;
    a.write(shared_address(memory) + stage);
    if (!b_is_a) b.write(shared_address(memory) + stage + Loader::kBytes);
    __syncthreads();
  }
  let_next_kernel_start();
  if constexpr (kGroups > 1) add_groups(sums, memory);
  if (group() > 0) return;
  if (has_suspects<kSame<In, float>, Config::kTriangularB>(sums, p)) {
    Parked<Sum, kSlabs * 8> parked;
    recompute_suspects<In, Config::kTriangularB, Loader::kChunkK, Config::kSums, kSide>(
        sums, p, job.batch, row, col, chunks_of(job_of(opaque(blockIdx.x))), parked);
  }
  store_warp_tile<In, Out, kSide, kSide>(sums, args, job.batch, job.partial, row, col);
}

}  // namespace trimat::sm80

extern "C" __global__ void __launch_bounds__(256, Config::kBlocksPerSM)
    trimat_sm80_strided(const __grid_constant__ trimat::EngineArguments args) {
  using namespace trimat;
  using namespace trimat::sm80;
  __shared__ __align__(128) char memory[2 * kStageBytes];
  if (blockIdx.x < args.schedule.jobs) run_job(args, memory);
  wait_for_previous_kernel();
  if (args.product.fills)
    fill_outside<Out, kSide, kSide>(args, blockIdx.x * kWarps + warp_index(), gridDim.x * kWarps);
}
