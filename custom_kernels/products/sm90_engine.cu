// The Hopper engine for 16-bit types, TF32 and float32: each consumer multiplies 64 rows by wgmma.
// For 3xTF32, one more warpgroup decomposes b on its way.
#include "products/recompute.cuh"
#include "products/sm90_cluster_sum.cuh"
#include "products/sm90_lone_consumer.cuh"
#include "products/sm90_pipeline.cuh"
#include "products/sm90_store.cuh"
#include "tile/tf32x3.cuh"

namespace trimat::sm90 {

using Pipeline = ProductPipeline<Config>;
using In = Config::In;
using Out = Config::Out;
using TileA = Pipeline::TileA;
using Writer = ChunkWriter<In, Out, Config::kStagingBytes / kChunkBytes, Config::kStoresRows>;
constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kBlockK = Pipeline::kBlockK;
constexpr bool k3xTF32 = Config::k3xTF32, kHasNarrowTiles = Pipeline::kHasNarrowTiles;
// TF32 wgmma reads only K-major operands from shared memory.
constexpr bool kThroughRegisters = sizeof(In) == 4 && !k3xTF32 && !Config::kAKMajor;
static_assert(Pipeline::kBlockM == 64 * Config::kConsumers);

// ---- Preparing b

// Masks kCols columns of a block of b if they meet its diagonal, and says whether they do. Of their squares,
// the diagonal cuts one or two, and the others are kept or cleared whole.
template <int kCols, int kThreads>
TRIMAT_INLINE bool mask_b(const Product& p, uint32 tile, int col, int block, uint32 thread) {
  const int k = block * kBlockK;
  if (p.b_band.narrowed(p.unit).covers(col, k, kCols, kBlockK)) return false;
#pragma unroll 1
  for (int first = 0; first < kCols; first += kBlockK) {
    const auto square = Pipeline::TileB{tile}.from_row(first);
    if (!p.b_band.touches(col + first, k, kBlockK, kBlockK))
      square.clear<kBlockK, kThreads>(thread);
    else if (!p.b_band.narrowed(p.unit).covers(col + first, k, kBlockK, kBlockK))
      square.mask<kBlockK, kThreads>(p.b_band, p.unit, col + first, k, thread);
  }
  return true;
}

// Calls prepare(stage, col, block) on each block that has been loaded. It says whether it wrote to the stage.
template <class Prepare>
TRIMAT_INLINE void prepare_blocks(const EngineArguments& args, Pipeline pipeline, Prepare prepare) {
  Pipeline::Position at;
  struct Task {
    Range blocks;
    int col;
  };
  Pipeline::for_each_job(
      args, [&](const Job& job, Range blocks) { return Task{blocks, job.col}; },
      [&](const Task& task) {
#pragma unroll 1
        for (int block = task.blocks.begin; block < task.blocks.end; ++block, at.advance()) {
          pipeline.ring().wait_until_loaded(at);
          if (prepare(at.stage, task.col, block)) publish_to_async();
          __syncwarp();
          if (elect_one()) pipeline.ring().prepared(at.stage).arrive();
        }
      });
}

// The producer's spare warps, which have no result to fill where b is triangular.
TRIMAT_INLINE void mask_triangular_b(const EngineArguments& args, Pipeline pipeline) {
  prepare_blocks(args, pipeline, [&](uint32 stage, int col, int block) {
    return mask_b<kTileN, 32 * Pipeline::kSpareWarps>(args.product, pipeline.b_of(stage), col, block,
                                                      opaque(threadIdx.x) - 32);
  });
}

TRIMAT_INLINE void decompose_b(const EngineArguments& args, Pipeline pipeline, int warp, bool unbiased) {
  static_assert(!k3xTF32 || kTileN <= 4 * 32, "a warp decomposes one panel");
  const uint32 panel = 32 * warp * kLineBytes;
  prepare_blocks(args, pipeline, [&](uint32 stage, int col, int block) {
    if (Config::kTriangularB && mask_b<kBlockK, 32>(args.product, pipeline.b_of(stage) + panel,
                                                    col + 32 * warp, block, opaque(threadIdx.x) % 32))
      __syncwarp();
    const uint32 high = pipeline.b_of(stage) + panel, low = pipeline.b_low_of(stage) + panel;
    unbiased ? decompose_panel<Config::kBKMajor, true>(high, low)
             : decompose_panel<Config::kBKMajor, false>(high, low);
    return true;
  });
}

// ---- Consumer

// A consumer's 64 rows of a job.
struct Strip {
  BatchIndex batch;
  int row, col;
  int ways;  // from Writer::classify, or the complement of the number of a partial sum
  Pipeline::Share share;
  int narrow;
};

struct Consumer {
  const Product& p;
  Pipeline pipeline;
  const int& unbiased;
  int index, warp;
  Pipeline::Position at;

  TRIMAT_INLINE int barrier() const { return 1 + index; }

  // Waits for this warpgroup's 64 rows of the next block of a, and masks them if they meet the diagonal.
  TRIMAT_INLINE TileA next_a(int row, int number, Range unmasked) const {
    const int block = Pipeline::place(p, row, number).block;
    const TileA a = TileA{pipeline.a_of(at.stage)}.from_row(64 * index);
    pipeline.ring().wait_until_loaded(at);
    if (!unmasked.has(block)) {
      a.mask<64, kWarpgroup>(p.a_band_in_place(), p.unit, row, block * kBlockK,
                             opaque(threadIdx.x) % kWarpgroup);
      publish_to_async();
      sync_threads(barrier(), kWarpgroup);
    }
    return a;
  }

  TRIMAT_INLINE void wait_for_b() const {
    if constexpr (Pipeline::kPreparesB) pipeline.ring().wait_until_prepared(at);
  }

  template <int kCount>
  TRIMAT_INLINE void multiply(float (&sums)[kCount], const Strip& strip, Range blocks) {
    const Range unmasked = unmasked_blocks<kBlockK>(p, strip.row, 64);
    uint32 previous = 0;
    int block = blocks.begin;
    if constexpr (Pipeline::kIsLone) {  // up to the first block that needs a mask
      const StagedOperand<Pipeline, Config::kAKMajor> a(pipeline.a_of(0));
      const StagedOperand<Pipeline, Config::kBKMajor> b(pipeline.b_of(0));
      block = unmasked.has(block) ? min(unmasked.end, blocks.end) : block;
      previous = multiply_alone(pipeline, at, block - blocks.begin, [&](uint32 stage, int step, bool adds) {
        wgmma<In>(sums, a.at(stage, step), b.at(stage, step), adds);
      });
    }
#pragma unroll 1
    for (; block < blocks.end; ++block, at.advance()) {
      const auto a = SharedOperand<Config::kAKMajor>::at(next_a(strip.row, block, unmasked).address);
      wait_for_b();
      const auto b = SharedOperand<Config::kBKMajor>::at(
          kCount < kTileN / 2 ? pipeline.a_of(at.stage) : pipeline.b_of(at.stage));  // a narrow tile
      begin_wgmma();
#pragma unroll
      for (int step = 0; step < TileA::kSteps; ++step)
        wgmma<In>(sums, a.step(step), b.step(step), step > 0 || block > blocks.begin);
      commit_wgmma();
      wait_for_wgmma<1>();
      if (block > blocks.begin) pipeline.ring().release(previous);
      previous = at.stage;
    }
    wait_for_wgmma<0>();
    pin(sums);
    pipeline.ring().release(previous);
  }

  // Half a block is loaded while the other half multiplies.
  template <int kCount>
  TRIMAT_INLINE void multiply_through_registers(float (&sums)[kCount], const Strip& strip, Range blocks) {
    constexpr int kHalf = TileA::kSteps / 2;
    const Range unmasked = unmasked_blocks<kBlockK>(p, strip.row, 64);
    uint32 previous = 0, fragments[TileA::kSteps][4];
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block, at.advance()) {
      const TileA a = next_a(strip.row, block, unmasked);
      wait_for_b();
      const auto b = SharedOperand<Config::kBKMajor>::at(pipeline.b_of(at.stage));
#pragma unroll
      for (int first = 0; first < TileA::kSteps; first += kHalf) {
#pragma unroll
        for (int step = first; step < first + kHalf; ++step) {
          a.load_words_across_banks(fragments[step], 16 * warp, step);
          pin(fragments[step]);
        }
        begin_wgmma();
#pragma unroll
        for (int step = first; step < first + kHalf; ++step)
          wgmma<In>(sums, fragments[step], b.step(step), step > 0 || block > blocks.begin);
        commit_wgmma();
        wait_for_wgmma<1>();
        if (first == 0 && block > blocks.begin) pipeline.ring().release(previous);
      }
      previous = at.stage;
    }
    wait_for_wgmma<0>();
    pin(sums);
    pipeline.ring().release(previous);
  }

  template <bool kUnbiased, int kCount>
  TRIMAT_INLINE void multiply_3xtf32(float (&sums)[kCount], const Strip& strip) {
    const Range unmasked = unmasked_blocks<kBlockK>(p, strip.row, 64);
#pragma unroll 1
    for (int block = strip.share.blocks.begin; block < strip.share.blocks.end; ++block, at.advance()) {
      const DecomposedRows<TileA, kUnbiased> a(next_a(strip.row, block, unmasked), 16 * warp);
      wait_for_b();
      a.add_to(sums, pipeline.b_of(at.stage), pipeline.b_low_of(at.stage),
               [&] { pipeline.ring().release(at.stage); });
    }
  }

  template <int kCount>
  TRIMAT_INLINE void accumulate(float (&sums)[kCount], const Strip& strip, Parked<float, kCount>& parked) {
    pipeline.skip(at, strip.share.skipped_before);
    if (k3xTF32 || strip.share.blocks.begin == strip.share.blocks.end) {
#pragma unroll
      for (float& sum : sums) sum = 0;
      if constexpr (k3xTF32)
        unbiased ? multiply_3xtf32<true>(sums, strip) : multiply_3xtf32<false>(sums, strip);
    } else if constexpr (!k3xTF32) {
      const Range blocks = strip.share.blocks;
      const auto run = [&](Range some) {
        if constexpr (kThroughRegisters)
          multiply_through_registers(sums, strip, some);
        else
          multiply(sums, strip, some);
      };
      if constexpr (Config::kLongSum && kCount <= 32) {
        Held<float, kCount> held;
        sum_in_runs<kBlockK, kCount>(sums, held, blocks, run);
      } else if constexpr (Config::kLongSum) {  // it has no narrow tiles
        sum_in_runs<kBlockK, 32>(sums, parked, blocks, run);
      } else if constexpr (kHasNarrowTiles) {
        strip.narrow ? multiply(reinterpret_cast<float (&)[kCount / 2]>(sums), strip, blocks) : run(blocks);
      } else {
        run(blocks);
      }
    }
    pipeline.skip(at, strip.share.skipped_after);
  }
};

TRIMAT_INLINE void consume(const EngineArguments& args, Pipeline pipeline, const TensorMap& d, int index,
                           int warp) {
  const Product& p = args.product;
  const auto plan = [&](const Job& job, Range all) {
    const int row = Pipeline::block_row(job) + 64 * index, col = job.col;
    const int ways =
        job.partial < 0 ? Writer::classify<kTileN, k3xTF32>(args, row, col, job.narrow) : ~job.partial;
    const auto share = Pipeline::Share::of(p, all, row, col, 64, kTileN);
    return Strip{job.batch, row, col, ways, share, kHasNarrowTiles && job.narrow};
  };
  Consumer consumer{p, pipeline, args.unbiased, index, warp};
  Writer writer{args, {d, pipeline.staging(index), consumer.barrier(), warp}};
  Pipeline::for_each_job(args, plan, [&](const Strip& strip) {
    float slab[1][kTileN / 2], (&sums)[kTileN / 2] = slab[0];
    Parked<float, kTileN / 2> parked;
    consumer.accumulate(sums, strip, parked);
    if (Config::kChecks && has_suspects<k3xTF32, Config::kTriangularB>(slab, p)) {
      recompute_suspects<In, Config::kTriangularB, kBlockK, Config::kSums, kTileM>(
          slab, p, strip.batch, strip.row + 16 * warp, strip.col, strip.share.blocks, parked);
    }
    if constexpr (Config::kSplitsInCluster) {
      ClusterSum<Pipeline>{args, pipeline}.run(slab, 4 * index + warp, strip.batch, strip.row + 16 * warp,
                                               strip.col);
    } else if (strip.ways >= 0) {
      writer.write(sums, strip.ways, strip.batch, strip.row, strip.col);
    } else {
      PartialTiles<float, kTileM, kTileN>::store(sums, args, ~strip.ways, strip.row + 16 * warp, strip.col);
    }
  });
  writer.boxes.drain();
}

}  // namespace trimat::sm90

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSM)
    trimat_sm90(const __grid_constant__ trimat::EngineArguments args,
                const __grid_constant__ trimat::sm90::TensorMap a,
                const __grid_constant__ trimat::sm90::TensorMap b,
                const __grid_constant__ trimat::sm90::TensorMap d) {
  using namespace trimat;
  using namespace trimat::sm90;
  if (threadIdx.x == 64 && args.output.vectors) prefetch(d);
  const Pipeline pipeline = Pipeline::start_block(a, b);
  if (k3xTF32 && args.is_fallback) {
    wait_for_previous_kernel();
    if (!args.is_refused()) return;
  }
  const int warpgroup = warp_index() / 4, warp = warp_index() % 4;
  if (warpgroup == 0) {
    pipeline.produce_or_fill<64, Writer::kSide>(args, a, b, warp);
    if (Config::kTriangularB && !k3xTF32 && warp > 0) mask_triangular_b(args, pipeline);
  } else if (k3xTF32 && warpgroup == 1) {
    give_up_registers<Config::kDecomposerRegisters>();
    if (warp >= Pipeline::kDecomposingWarps) return;
    // A loop for each case is faster, but two copies of the masks would make the slowest compile slower.
    if constexpr (Config::kTriangularB)
      decompose_b(args, pipeline, warp, args.unbiased);
    else
      args.unbiased ? decompose_b(args, pipeline, warp, true) : decompose_b(args, pipeline, warp, false);
  } else {
    take_registers<Config::kConsumerRegisters>();
    consume(args, pipeline, d, warpgroup - 1 - k3xTF32, warp);
  }
}
