// Attention of few queries on many keys, which is bound by reading them. A block takes 16 queries and one
// split of the keys, and each of its warps a quarter of every tile.
#include "arch/dependent_launch.cuh"
#include "attention/decode.cuh"
#include "attention/sm80_tiles.cuh"

namespace trimat::sm80 {

using In = Config::In;
constexpr int kKeyTile = Config::kKeyTile, kWarpKeys = 16, kWarps = kKeyTile / kWarpKeys,
              kThreads = 32 * kWarps;
constexpr int kHead = Config::kHead, kValue = Config::kValue, kStages = Config::kStages;
constexpr int kPanel = kLineBytes / sizeof(In), kHeadPanels = kHead / kPanel, kValuePanels = kValue / kPanel;
constexpr int kPanelBytes = kKeyTile * kLineBytes, kStageBytes = (kHeadPanels + kValuePanels) * kPanelBytes;
constexpr int kQueryBytes = kHeadPanels * kSlabRows * kLineBytes;
// The highest occupancy that needs no spills.
constexpr bool kIsLean = kHead + kValue == 128 && kStages == 2 && !Config::kOptions;
constexpr int kMinBlocksPerSM = kHead + kValue <= 256 && !(Config::kOptions & kDropout) ? 3 + kIsLean : 1;
using Visible = Visibility<kSlabRows, kKeyTile, Config::kOptions>;
using Softmax = SlabSoftmax<In, kWarpKeys, Config::kOptions>;
using WarpPart = Part<kValue>;
static_assert(kStages >= 2 && kWarps * kSlabRows * sizeof(WarpPart) <= kQueryBytes + kStages * kStageBytes);

struct Block {
  const Attention& p;
  BatchIndex batch;
  int top;

  template <int kRows, int kPanels, class Wanted>
  TRIMAT_INLINE void copy(uint32 tile, const void* matrix, const Strides& strides, int first, int size,
                          Wanted wanted) const {
    Loader<In, true, kRows, kThreads>::template load_rows<kPanels>(
        tile, static_cast<const In*>(matrix) + strides.start(batch), strides.row, first, size, wanted);
  }

  // Hidden keys become zeros without being read. They may be NaN, or most of a static KV cache.
  TRIMAT_INLINE void copy_stage(uint32 stage, int tile) const {
    const int first = tile * kKeyTile;
    const Visible visible{p, batch};
    const int end = visible.keys_of_any(top, kSlabRows).end;
    WantedRows<kKeyTile, kThreads> seen{first};
    seen.keep([&](int key) { return key < end && !visible.passes_over(key); });
    // With no branch between them, a thread's reads of the mask travel together.
    if (p.key_mask) seen.keep([&](int key) { return p.key_counts(batch, min(key, p.keys - 1)); });
    copy<kKeyTile, kHeadPanels>(stage, p.k, p.k_strides, first, p.head_size, seen);
    copy<kKeyTile, kValuePanels>(stage + kHeadPanels * kPanelBytes, p.v, p.v_strides, first, p.value_size,
                                 seen);
  }

  // Memory would otherwise idle while the previous kernel ends. More than a tile would slow that one.
  TRIMAT_INLINE void prefetch_first_tile(Range tiles) const {
    const int key = tiles.begin * kKeyTile + threadIdx.x / 2;
    if (tiles.begin == tiles.end || key >= Visible{p, batch}.keys_of_any(top, kSlabRows).end) return;
    const bool of_values = threadIdx.x % 2;
    const Strides& strides = of_values ? p.v_strides : p.k_strides;
    const In* matrix = static_cast<const In*>(of_values ? p.v : p.k) + strides.start(batch);
    for (int col = 0; col < (of_values ? p.value_size : p.head_size); col += kPanel)
      prefetch_sector(matrix + key * strides.row + col);
  }

  TRIMAT_INLINE void attend(uint32 shared, Range tiles, Softmax& softmax, Fragment<kValue>& total) const {
    const auto stage = [&](int tile) { return shared + kQueryBytes + uint32(tile) % kStages * kStageBytes; };
    const auto fetch = [&](int tile) {
      if (tile < tiles.end) copy_stage(stage(tile), tile);
      commit_copies();
    };
    copy<kSlabRows, kHeadPanels>(shared, p.q, p.q_strides, top, p.head_size,
                                 [&](int row) { return row < p.queries; });
#pragma unroll 1
    for (int ahead = 0; ahead < kStages - 1; ++ahead) fetch(tiles.begin + ahead);

    const int warp_key = warp_index() * kWarpKeys;
    SoftmaxCarry<Fragment<kValue>, kKeyTile> carry;
    for (int j = tiles.begin; j < tiles.end; ++j) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      fetch(j + kStages - 1);

      const uint32 keys = stage(j) + warp_key * kLineBytes;
      Fragment<kWarpKeys> scores{};
      LeftOperand<In, 1, kHead> queries;
      multiply_transposed<kKeyTile, kHeadPanels>(
          scores, queries, keys, [&](int step) { read_slab<kSlabRows>(queries, shared, step); });
      softmax.weigh(scores, j * kKeyTile + warp_key);
      LeftOperand<In, 1, kWarpKeys> weights;
      weights.set(scores);
      // Tensor cores truncate as they add, so the long sum stays off them.
#pragma unroll
      for (int panel = 0; panel < kValuePanels; ++panel) {
        Fragment<kPanel> part{};
        add_weighted_rows(part, weights, keys + (kHeadPanels + panel) * kPanelBytes, kPanel);
        float* sums = total.x + panel * kPanel / 2;
#pragma unroll
        for (int i = 0; i < kPanel / 2; ++i)
          sums[i] = fmaf(sums[i], softmax.shrink.x[part.row(i)], part.x[i]);
      }
      if (Config::kIsLong) carry.after_step(j + 1 - tiles.begin, softmax, total);
    }
    if (Config::kIsLong) carry.finish(tiles.end - tiles.begin, softmax, total);
    join_row_sums(softmax.sum, fragment_lanes());
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSM)
    trimat_attention_decode(const __grid_constant__ Decode d) {
  extern __shared__ __align__(128) char memory[];
  const Attention& p = d.attention;
  const DecodeJob job(p, Visible{p}.query_tile_count(), kSlabRows);
  const Block block{p, job.batch, job.top};
  const auto own_tiles = [&] {
    return Visible{p, block.batch}.split_of_key_tiles(job.top / kSlabRows, job.split, d.splits);
  };
  if (!p.key_mask && !p.documents) block.prefetch_first_tile(own_tiles());
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Range tiles = own_tiles();
  if (tiles.begin == tiles.end) return;

  Softmax softmax(p, block.batch, block.top, job.split == 0 && threadIdx.x < 32);
  Fragment<kValue> total{};
  block.attend(shared_address(memory), tiles, softmax, total);

  WarpPart* parts = reinterpret_cast<WarpPart*>(memory);  // by warp, and then by row
  const int rows = min(p.queries - block.top, kSlabRows), lane = lane_index();
  __syncthreads();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = lane / 4 + 8 * r;
    if (row >= rows) continue;
    WarpPart& part = parts[threadIdx.x / 32 * kSlabRows + row];
    if (lane % 4 == 0) part.weight = {softmax.base[r], softmax.sum[r] * Softmax::kWithoutGain};
#pragma unroll
    for (int i = 0; i < kValue / 2; ++i) {
      if (total.row(i) == r)
        part.runs[fragment_column(i) / 8 * 2 + lane % 4 / 2].x[lane % 2 * 2 + i % 2] =
            total.x[i] * Softmax::kWithoutGain;
    }
  }
  job.merge<kWarps, kSlabRows, Config>(d, parts);
}

}  // namespace trimat::sm80
