// Merges the splits of decoding. A block takes one query, and each slice of its threads some of the splits.
#include "arch/overlap.cuh"
#include "attention/decode.cuh"

namespace trimat {

using Sum = Accumulator<Config::In>;
using SplitPart = Part<Config::kValue, Sum>;
constexpr int kSlices = Config::kSlices, kQueryTile = Config::kQueryTile, kAtOnce = 32 / sizeof(Sum);

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(trimat::kSlices* trimat::SplitPart::kRuns)
    trimat_attention_decode_merge(const __grid_constant__ trimat::Decode d) {
  using namespace trimat;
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
  if (slice > 0) return;
  all.absorb<kAtOnce>(of_slices, 1, kSlices);
  all.store_result<Config::Out>(p, batch, row);
}
