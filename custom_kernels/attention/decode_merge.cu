// The reduction of split-KV. A block takes one query, and each slice of its threads some of the splits.
#include "arch/dependent_launch.cuh"
#include "attention/decode.cuh"

namespace trimat {

using Sum = Accumulator<Config::In>;
using SplitPart = Part<Config::kValue, Sum>;
constexpr int kSlices = Config::kSlices, kQueryTile = Config::kQueryTile, kAtOnce = 32 / sizeof(Sum);
// Left to itself, ptxas would give the rare recomputation the registers of several blocks.
constexpr int kMinBlocksPerSM = (sizeof(Sum) == 4 ? 768 : 512) / (kSlices * SplitPart::kRuns);

extern "C" __global__ void __launch_bounds__(kSlices* SplitPart::kRuns, kMinBlocksPerSM)
    trimat_attention_decode_merge(const __grid_constant__ Decode d) {
  __shared__ SplitPart of_slices[kSlices];
  const Attention& p = d.attention;
  const int row = blockIdx.x % p.queries, slice = threadIdx.x / SplitPart::kRuns,
            run = threadIdx.x % SplitPart::kRuns;
  const BatchIndex batch = BatchIndex::of(blockIdx.x / p.queries, p.batch);
  const SplitPart* parts = static_cast<const SplitPart*>(d.parts) + int64(blockIdx.x) * d.splits;
  MergedRun<Config::kValue, Sum> own(p, run), all(p, run);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int splits = Visibility<kQueryTile, Config::kKeyTile, Config::kOptions>{p, batch}.used_splits(
      row / kQueryTile, d.splits);
  own.absorb<kAtOnce>(parts + slice, kSlices, ceil_div(splits - slice, kSlices));
  own.store_part(of_slices[slice]);
  __syncthreads();
  bool needs_repair = false;
  if (slice == 0) {
    all.absorb<kAtOnce>(of_slices, 1, kSlices);
    needs_repair = all.store_result<Config::Out>(p, batch, row);
  }
  if (__builtin_expect(__syncthreads_or(needs_repair), 0) && threadIdx.x < 32)
    Recompute<Config, 8>(p, batch, row, 1).results();
}

}  // namespace trimat
