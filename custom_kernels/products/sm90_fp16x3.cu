// The product of 3xFP16, on the frame of the Hopper engine. A line of a stage holds the high and the low
// pieces of 32 terms, so to the frame the pieces are K-major float32 operands.
#include "arch/wgmma.cuh"
#include "products/fp16x3/factor.cuh"
#include "products/recompute.cuh"
#include "products/sm90_pipeline.cuh"
#include "products/sm90_store.cuh"

namespace trimat::sm90 {

struct Fp16x3Arguments {
  const float* units[2];
  EngineArguments engine;  // of the float32 operands; the tensor maps are those of their pieces
  Strides unit_strides[2];
};

using Pipeline = ProductPipeline<Config>;
using Writer = ChunkWriter<float, Config::Out, Config::kStagingBytes / kChunkBytes, false>;
constexpr int kTileN = Config::kTileN, kCount = kTileN / 2;
constexpr int kMixedBlocks = 64;

// Tensor cores truncate as they accumulate, so the product of a block's high pieces is added in ordinary
// float32. Meanwhile they work on its two mixed products, which are small enough for long runs.
TRIMAT_INLINE void add_run(float (&sums)[kCount], Pipeline pipeline, Pipeline::Position& at, int consumer,
                           int blocks) {
  float high[kCount], mixed[kCount];
  uint32 previous = 0;
#pragma unroll 1
  for (int block = 0; block < blocks; ++block, at.advance()) {
    const auto a = SharedOperand<true>::at(pipeline.a_of(at.stage) + 64 * consumer * kLineBytes),
               b = SharedOperand<true>::at(pipeline.b_of(at.stage));
    pipeline.ring().wait_until_loaded(at);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < 2; ++step) wgmma<Half>(high, a.step(step), b.step(step), step > 0);
    commit_wgmma();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      wgmma<Half>(mixed, a.step(step), b.step(step ^ 2), step > 0 || block > 0);
    commit_wgmma();
    wait_for_wgmma<1>();
    pin(high);
    if (block > 0) pipeline.ring().release(previous);
    previous = at.stage;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += high[i];
    pin(sums);
  }
  wait_for_wgmma<0>();
  pin(mixed);
  pipeline.ring().release(previous);
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = fmaf(mixed[i], 1 / fp16x3::kLowScale, sums[i]);
}

TRIMAT_INLINE void unscale(float (&sums)[kCount], const Fp16x3Arguments& args, BatchIndex batch, int top,
                           int left) {
  const int lane = late_lane_index();
  const float* of_rows = args.units[0] + args.unit_strides[0].start(batch) + top + lane / 4;
  const float* of_cols = args.units[1] + args.unit_strides[1].start(batch) + left + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] *= of_rows[fragment_row(i)] * of_cols[fragment_column(i)];
}

TRIMAT_INLINE void consume(const Fp16x3Arguments& all, Pipeline pipeline, const TensorMap& d, int consumer,
                           int warp) {
  const EngineArguments& args = all.engine;
  const Product& p = args.product;
  struct Strip {
    BatchIndex batch;
    int row, col;
    int ways;  // from Writer::classify, or the complement of the number of a partial sum
    Pipeline::Share share;
  };
  const auto plan = [&](const Job& job, Range blocks) {
    const int row = Pipeline::block_row(job) + 64 * consumer;
    const int ways =
        job.partial < 0 ? Writer::classify<kTileN, true>(args, row, job.col, false) : ~job.partial;
    return Strip{job.batch, row, job.col, ways, Pipeline::Share::of(p, blocks, row, job.col, 64, kTileN)};
  };
  Pipeline::Position at;
  Writer writer{args, {d, pipeline.staging(consumer), 1 + consumer, warp}};
  Pipeline::for_each_job(args, plan, [&](const Strip& strip) {
    float slab[1][kCount] = {}, (&sums)[kCount] = slab[0];
    const Range blocks = strip.share.blocks;
    pipeline.skip(at, strip.share.skipped_before);
#pragma unroll 1
    for (int left = blocks.end - blocks.begin; left > 0; left -= kMixedBlocks)
      add_run(sums, pipeline, at, consumer, min(left, kMixedBlocks));
    pipeline.skip(at, strip.share.skipped_after);
    if (!strip.ways) return;
    unscale(sums, all, strip.batch, strip.row + 16 * warp, strip.col);
    if (has_suspects<true, false>(slab, p)) {
      Parked<float, kCount> parked;
      recompute_suspects<float, false, Pipeline::kBlockK>(slab, p, strip.batch, strip.row + 16 * warp,
                                                          strip.col, blocks, parked);
    }
    if (strip.ways >= 0) {
      writer.write(sums, strip.ways, strip.batch, strip.row, strip.col);
    } else {
      PartialTiles<float, Config::kTileM, kTileN>::store(sums, args, ~strip.ways, strip.row + 16 * warp,
                                                         strip.col);
    }
  });
  writer.boxes.drain();
}

}  // namespace trimat::sm90

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSM)
    trimat_sm90_fp16x3(const __grid_constant__ trimat::sm90::Fp16x3Arguments args,
                       const __grid_constant__ trimat::sm90::TensorMap a,
                       const __grid_constant__ trimat::sm90::TensorMap b,
                       const __grid_constant__ trimat::sm90::TensorMap d) {
  using namespace trimat;
  using namespace trimat::sm90;
  const Pipeline pipeline = Pipeline::start_block(a, b);
  wait_for_previous_kernel();
  if (args.engine.is_refused()) return;
  const int warpgroup = warp_index() / 4, warp = warp_index() % 4;
  if (warpgroup == 0) {
    pipeline.produce_or_fill<64, Writer::kSide>(args.engine, a, b, warp);
  } else {
    take_registers<Config::kConsumerRegisters>();
    consume(args, pipeline, d, warpgroup - 1, warp);
  }
}
