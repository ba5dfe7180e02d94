// Attention's backward pass by cp.async and mma.sync: see backward_warp.cuh. A block takes one own tile.
#include "attention/backward_warp.cuh"
#include "attention/sm80_tiles.cuh"

namespace trimat::sm80 {

using Warp = BackwardWarp<Config>;
using Piece = Warp::Piece;
constexpr bool kOwnsQueries = Warp::kOwnsQueries;
constexpr int kPieces = Warp::kPieces, kOwn = Warp::kOwn, kStep = Warp::kStep, kWidth = Warp::kWidth;
constexpr int kPanels = Warp::kPanels, kStages = Config::kStages, kThreads = kOwn / kSlabRows * 32;
constexpr int kRowBytes = kPieces * kPanels * kLineBytes;
constexpr int kRowPairBytes = kOwnsQueries ? 0 : kStep / 2 * sizeof(RowPair);
constexpr int kStageBytes = 2 * kStep * kRowBytes + kRowPairBytes;
// Left to itself, ptxas would spill to fit more blocks.
constexpr int kMinBlocksPerSM = kOwnsQueries && kPieces * kWidth == 64 && !Warp::kOptions ? 3 : 1;

// Both operands of kRows queries or keys. The rows that do not count become zeros without being read.
template <bool kOfQueries, int kRows>
TRIMAT_INLINE void copy_tile(const Backward& g, uint32 tile, BatchIndex batch, int first) {
  const Attention& p = g.forward;
  WantedRows<kRows, kThreads> counts{first};
  counts.keep([&](int row) {
    return kOfQueries ? !Warp::sees_no_key(g.rows_of(batch), row)
                      : Warp::Visible{p, batch}.needs(0, p.queries, row);
  });
  const auto copy = [&](uint32 to, Packed operand, int size) {
    const Strides& strides = g.packed_strides[operand];
    Loader<Piece, true, kRows, kThreads>::template load_rows<kPieces * kPanels>(
        to, static_cast<const Piece*>(g.packed[operand]) + strides.start(batch), strides.row, first,
        kPieces > 1 ? kPieces * kWidth : size, counts);
  };
  copy(tile, kOfQueries ? kPackedQ : kPackedK, p.head_size);
  copy(tile + kRows * kRowBytes, kOfQueries ? kPackedGradOut : kPackedV, p.value_size);
}

TRIMAT_INLINE void copy_step(const Backward& g, uint32 stage, const Warp::Walk& walk) {
  copy_tile<!kOwnsQueries, kStep>(g, stage, walk.batch, walk.first_row());
  if (int(threadIdx.x) < kRowPairBytes / kVectorBytes) {
    const uint4* rows = reinterpret_cast<const uint4*>(g.rows_of(walk.batch) + walk.first_row() / 2);
    copy_async(stage + 2 * kStep * kRowBytes + threadIdx.x * kVectorBytes, rows + threadIdx.x, kVectorBytes);
  }
  commit_copies();
}

// own @ step.mT
TRIMAT_INLINE Warp::Scores products(uint32 own, uint32 step) {
  Warp::Scores sum{};
  LeftOperand<Piece, kPieces, kWidth> left;
  multiply_transposed<kStep, kPanels, !kOwnsQueries>(sum, left, step,
                                                     [&](int i) { read_slab<kOwn>(left, own, i); });
  return sum;
}

TRIMAT_INLINE void add_product(Warp::Gradient& total, const Warp::Scores& tile, uint32 operand, int size) {
  Warp::Weights weights;
  weights.set(tile);
  add_weighted_rows(total, weights, operand, size);
}

// Out of line, it leaves the registers to the main loop.
__device__ __noinline__ void repair(const Backward& g, BatchTile tile, int warp) {
  Warp::repair(g, tile, warp);
}

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSM)
    trimat_attention_backward_sm80(const __grid_constant__ Backward g) {
  extern __shared__ __align__(128) char memory[];
  const Attention& p = g.forward;
  const Warp::Visible visible{p};
  const BatchTile tile = kOwnsQueries ? visible.tile_of_block(blockIdx.x)
                                      : visible.key_tile_of_block(g.summed_heads, blockIdx.x);
  if (Warp::kIsFirstPass) wait_for_previous_kernel();
  if (!Warp::kIsLastPass) let_next_kernel_start();
  Warp warp(g, tile, warp_index(), g.rows_of(tile.batch) + tile.index * kOwn / 2);
  // No other warp reads these rows, so they also stage the results.
  const uint32 shared = shared_address(memory), own = shared + warp_index() * kSlabRows * kLineBytes;
  const auto offset_of = [](int stage) { return 2 * kOwn * kRowBytes + stage * kStageBytes; };

  Warp::Walk walk(g, tile);
  copy_tile<kOwnsQueries, kOwn>(g, shared, tile.batch, tile.index * kOwn);
  copy_step(g, shared + offset_of(0), walk);
  Warp::Gradient of_first{}, of_second{};
  Warp::Carry carry;
  bool is_first_run = true;
  for (int stage = 0;; stage = (stage + 1) % kStages) {
    const uint32 first = shared + offset_of(stage), second = first + kStep * kRowBytes;
    const auto* rows = reinterpret_cast<const RowPair*>(memory + offset_of(stage) + 2 * kStep * kRowBytes);
    const int first_row = walk.first_row();
    const bool is_last = walk.is_last(), ends_run = Warp::ends_run(walk);
    walk.advance();
    wait_for_copies<0>();
    __syncthreads();
    if (kStages > 1 && !is_last) copy_step(g, shared + offset_of(1 - stage), walk);

    Warp::Scores scores = products(own, first);
    warp.weigh_scores(scores, first_row, rows);
    Warp::Scores slopes = Warp::kHasSlopes ? products(own + kOwn * kRowBytes, second) : Warp::Scores{};
    warp.weigh_slopes(slopes, scores, first_row, rows);
    warp.fit_to_float16(slopes, of_first);
    if (Warp::kHasGradV) add_product(of_second, scores, second, p.value_size);
    if (Warp::kHasSlopes) add_product(of_first, slopes, first, p.head_size);
    if (ends_run && !is_first_run) warp.add_carry(carry, of_first, of_second);
    if (is_last) break;
    if (ends_run) warp.park(carry, of_first, of_second), is_first_run = false;
    if (kStages == 1) __syncthreads(), copy_step(g, first, walk);
  }
  FiniteCheck<float> check;
  warp.store(of_first, of_second, own, check);
  if (check.fails()) repair(g, tile, warp_index());
  // Whatever waits for this pass then waits for the earlier ones too.
  if (!Warp::kIsFirstPass) wait_for_previous_kernel();
}

}  // namespace trimat::sm80
