// Adds the partial sums of split tiles, in a fixed order, and stores the results.
// A piece is 16 rows by 8 columns. One warp adds it up, or all warps of a block where the parts are many.
#include "arch/compensated.cuh"
#include "arch/dependent_launch.cuh"
#include "products/epilogue.cuh"

extern "C" __global__ void __launch_bounds__(256)
    trimat_add_partials(const __grid_constant__ trimat::EngineArguments args) {
  using namespace trimat;
  using Sum = Accumulator<Config::In>;
  using Total = Either<sizeof(Config::In) == 2, float, LongTotal<Sum, Config::kCompensated>>;
  using Buffer = Partials<Sum, Config::kTileM, Config::kTileN>;
  constexpr int kAcross = Config::kTileN / 8, kWarpsPerTile = Config::kTileM / 16 * kAcross;
  const Product& p = args.product;
  const Schedule& schedule = args.schedule;

  constexpr int kWarps = 8, kSharers = Config::kSharesPieces ? kWarps : 1;
  const uint32 warp = (blockIdx.x * kWarps + threadIdx.x / 32) / kSharers, piece = warp % kWarpsPerTile;
  const uint32 sharer = threadIdx.x / 32 % kSharers;
  const uint32 first_job = schedule.whole_tiles + warp / kWarpsPerTile * schedule.splits;
  if (first_job >= schedule.jobs) return;
  const Job job = schedule.job<Config::kTileM, Config::kTileN, Config::kTriangularB>(p, first_job);
  const int row = job.row + piece / kAcross * 16, col = job.col + piece % kAcross * 8;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!p.stored().touches(row, col, 16, 8)) return;

  const auto* pieces = Buffer::at(args, job.partial, row, col);
  Total total[4] = {};
#pragma unroll(4 * (1 + Config::kSharesPieces))
  for (uint32 part = sharer; part < schedule.splits; part += kSharers) {
    const auto partial = pieces[part * Buffer::kPerTile];
    for (int i = 0; i < 4; ++i) total[i] = total[i] + Total(partial.x[i]);
  }
  if constexpr (Config::kSharesPieces) {
    __shared__ Total totals[kWarps][4][32];
    for (int i = 0; i < 4; ++i) totals[sharer][i][threadIdx.x % 32] = total[i];
    __syncthreads();
    if (sharer > 0) return;
    for (int other = 1; other < kWarps; ++other) {
      for (int i = 0; i < 4; ++i) total[i] = total[i] + totals[other][i][threadIdx.x];
    }
  }
  Sum x[4];
  for (int i = 0; i < 4; ++i) x[i] = Sum(decltype(settled(total[i]))(p.alpha) * settled(total[i]));
  finish_slab<Config::In, Config::Out>(x, p, job.batch, row, col);
  store_slab<Config::Out>(x, args, job.batch, row, col);
}
