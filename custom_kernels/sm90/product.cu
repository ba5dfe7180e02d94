// The Hopper engine. Blocks are persistent. In each, one warp feeds a ring of stages by TMA, and one or two
// warpgroups multiply 64 rows each by wgmma. For float32 accuracy, one more warpgroup splits b in between.
#include "common/fill.cuh"
#include "common/operand_tile.cuh"
#include "common/overlap.cuh"
#include "sm90/store.cuh"
#include "sm90/wgmma.cuh"

namespace trimat::sm90 {

// ---- Layout

using In = Config::In;
using Out = Config::Out;
using TileA = OperandTile<In, Config::kAKMajor, HopperSwizzle>;
using Writer = ChunkWriter<In, Out, Config::kStoreSlots>;
using Position = RingPosition<Config::kStages>;

// A tile belongs to a cluster of one or two blocks. Two blocks share one operand, and load half of it each.
constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kBlockK = TileA::kBlockK, kSteps = TileA::kSteps;
constexpr int kClusterM = Config::kClusterM, kClusterN = Config::kClusterN, kCluster = kClusterM * kClusterN;
constexpr int kBlockM = kTileM / kClusterM, kBlockN = kTileN / kClusterN;
constexpr int kConsumers = kBlockM / 64, kStages = Config::kStages;
constexpr bool kSplit = Config::kSplit;
constexpr int kABytes = kBlockM * kLineBytes, kBBytes = kBlockN * kLineBytes;
constexpr int kStageBytes = kABytes + kBBytes * (kSplit ? 2 : 1);
constexpr int kStagingBytes = Config::kStoreSlots * kChunkBytes;
static_assert(kCluster <= 2 && Config::kThreads == (1 + kSplit + kConsumers) * kWarpgroup);

struct Shared {
  uint32 base;

  static constexpr int kBarriers = kStages * kStageBytes + kConsumers * kStagingBytes;
  static_assert(kBarriers + 3 * kStages * 8 <= Config::kSharedBytes);

  TRIMAT_INLINE uint32 a(uint32 stage) const { return base + stage * kStageBytes; }
  TRIMAT_INLINE uint32 b(uint32 stage) const { return a(stage) + kABytes; }
  TRIMAT_INLINE uint32 b_low(uint32 stage) const { return b(stage) + kBBytes; }
  TRIMAT_INLINE uint32 staging(int consumer) const { return a(kStages) + consumer * kStagingBytes; }
  TRIMAT_INLINE Barrier loaded(uint32 stage) const { return {base + kBarriers + 8 * stage}; }
  TRIMAT_INLINE Barrier split(uint32 stage) const { return loaded(kStages + stage); }
  TRIMAT_INLINE Barrier consumed(uint32 stage) const { return loaded(2 * kStages + stage); }
};

TRIMAT_INLINE uint32 cluster_rank() { return blockIdx.x % kCluster; }
TRIMAT_INLINE int block_row(const Job& job) { return job.row + cluster_rank() % kClusterM * kBlockM; }
TRIMAT_INLINE int block_col(const Job& job) { return job.col + cluster_rank() % kClusterN * kBlockN; }

// Calls run(job, blocks) for each job of this cluster. A warp works out 32 jobs at once, one in each lane:
// where k is short, the divisions would otherwise take as long as the products.
template <class Run>
TRIMAT_INLINE void for_each_job(const EngineArguments& args, Run run) {
  const Schedule& schedule = args.schedule;
  const uint32 worker = blockIdx.x / kCluster, workers = gridDim.x / kCluster;
  Job ahead;
#pragma unroll 1
  for (uint32 wave = 0; Schedule::job_index(wave, worker, workers) < schedule.jobs; ++wave) {
    if (wave % 32 == 0) {
      const uint32 index = Schedule::job_index(wave + threadIdx.x % 32, worker, workers);
      ahead = schedule.job<kTileM, kTileN>(args.product, min(index, schedule.jobs - 1));
      wait_for_previous_kernel();
    }
    const auto take = [&](auto field) { return __shfl_sync(kAllLanes, field, wave % 32); };
    const Job job{{take(ahead.batch.outer), take(ahead.batch.middle), take(ahead.batch.inner)},
                  take(ahead.row), take(ahead.col), take(ahead.partial)};
    run(job, schedule.blocks<kTileM, kBlockK>(args.product, job));
  }
}

// ---- Producer

template <bool kKMajor, int kRows, int kSharers>
TRIMAT_INLINE void load_operand(uint32 tile, const TensorMap& map, int row, int k, BatchIndex batch, Barrier loaded) {
  constexpr int kMine = kRows / kSharers, kBoxRows = kKMajor ? kMine : kBlockK;
  static_assert(kMine % kBoxRows == 0);
#pragma unroll
  for (int box = 0; box < kMine / kBoxRows; ++box) {
    const int first = cluster_rank() % kSharers * kMine + box * kBoxRows;
    const int along = kKMajor ? k : row + first, line = kKMajor ? row + first : k;
    if constexpr (kSharers == 1) {
      load_box(tile + first * kLineBytes, map, along, line, batch, loaded);
    } else {
      load_box_to_pair(tile + first * kLineBytes, map, along, line, batch, loaded);
    }
  }
}

TRIMAT_INLINE void produce(const EngineArguments& args, Shared shared, const TensorMap& a, const TensorMap& b) {
  Position at;
  for_each_job(args, [&](const Job& job, BlockRange blocks) {
    const BatchIndex a_batch = map_index(job.batch, args.product.a_strides), b_batch = map_index(job.batch, args.product.b_strides);
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block, at.advance()) {
      shared.consumed(at.stage).wait(at.parity ^ 1);
      if (elect_one()) {
        const Barrier loaded = shared.loaded(at.stage);
        loaded.arrive_expecting(kABytes + kBBytes);
        load_operand<Config::kAKMajor, kBlockM, kClusterN>(shared.a(at.stage), a, block_row(job), block * kBlockK, a_batch, loaded);
        load_operand<Config::kBKMajor, kBlockN, kClusterM>(shared.b(at.stage), b, block_col(job), block * kBlockK, b_batch, loaded);
      }
    }
  });
  if constexpr (kCluster > 1) {
    // The other block's last arrivals need this one's barriers to exist still.
    for (int i = 0; i < kStages; ++i, at.advance()) shared.consumed(at.stage).wait(at.parity ^ 1);
  }
}

// ---- Splitter

// Turns 32 columns of a block of b into their high parts, in place, and their low parts. Both come out
// K-major, as TF32 wgmma needs. A lane takes a column.
TRIMAT_INLINE void split_panel(uint32 panel, uint32 low_panel) {
  const uint32 lane = threadIdx.x % 32;
  uint4 values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if constexpr (Config::kBKMajor) {
      values[i] = load_shared<uint4>(panel + HopperSwizzle::offset(lane, i * kVectorBytes));
    } else {
      const auto at_k = [&](int k) { return __float_as_uint(load_shared<float>(panel + HopperSwizzle::offset(k, 4 * lane))); };
      values[i] = {at_k(4 * i), at_k(4 * i + 1), at_k(4 * i + 2), at_k(4 * i + 3)};
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    uint4 high, low;
    split_tf32(__uint_as_float(values[i].x), high.x, low.x);
    split_tf32(__uint_as_float(values[i].y), high.y, low.y);
    split_tf32(__uint_as_float(values[i].z), high.z, low.z);
    split_tf32(__uint_as_float(values[i].w), high.w, low.w);
    store_shared(panel + HopperSwizzle::offset(lane, i * kVectorBytes), high);
    store_shared(low_panel + HopperSwizzle::offset(lane, i * kVectorBytes), low);
  }
}

TRIMAT_INLINE void split_b(const EngineArguments& args, Shared shared, int warp) {
  static_assert(!kSplit || kBlockN <= 4 * 32, "a warp splits one panel");
  const uint32 panel = 32 * warp * kLineBytes;
  Position at;
  for_each_job(args, [&](const Job&, BlockRange blocks) {
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block, at.advance()) {
      shared.loaded(at.stage).wait(at.parity);
      split_panel(shared.b(at.stage) + panel, shared.b_low(at.stage) + panel);
      publish_to_async();
      __syncwarp();
      if (elect_one()) shared.split(at.stage).arrive();
    }
  });
}

// ---- Consumer

struct Consumer {
  const Product& p;
  Shared shared;
  int index, warp;
  Position at;

  TRIMAT_INLINE int barrier() const { return 1 + index; }

  TRIMAT_INLINE void release(uint32 stage) const {
    const uint32 lane = threadIdx.x % 32;
    if constexpr (kCluster == 1) {
      if (lane == 0) shared.consumed(stage).arrive();
    } else {
      if (lane < kCluster) shared.consumed(stage).arrive_in_block(lane);
    }
  }

  // Passes blocks that only other rows of the tile need.
  TRIMAT_INLINE void skip(int blocks) {
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, at.advance()) {
      (kSplit ? shared.split(at.stage) : shared.loaded(at.stage)).wait(at.parity);
      __syncwarp();
      release(at.stage);
    }
  }

  // Waits for this warpgroup's 64 rows of the next block of a, and masks them if they meet the diagonal.
  TRIMAT_INLINE TileA next_a(int row, int block) const {
    const TileA a = TileA{shared.a(at.stage)}.from_row(64 * index);
    shared.loaded(at.stage).wait(at.parity);
    if (TileA::needs_mask(p, row, 64, block * kBlockK)) {
      a.mask<64, kWarpgroup>(p, row, block * kBlockK, threadIdx.x % kWarpgroup);
      publish_to_async();
      sync_threads(barrier(), kWarpgroup);
    }
    return a;
  }

  template <int kCount>
  TRIMAT_INLINE void multiply(float (&sums)[kCount], int row, BlockRange blocks) {
    if (blocks.begin == blocks.end) return;
    uint32 previous = 0;
    pin(sums);
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block, at.advance()) {
      const auto a = SharedOperand<Config::kAKMajor>::at(next_a(row, block).address);
      const auto b = SharedOperand<Config::kBKMajor>::at(shared.b(at.stage));
      begin_wgmma();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) wgmma<In>(sums, a.step(step), b.step(step), true);
      commit_wgmma();
      wait_for_wgmma<1>();
      if (block > blocks.begin) release(previous);
      previous = at.stage;
    }
    wait_for_wgmma<0>();
    pin(sums);
    release(previous);
  }

  // Three TF32 products. Tensor cores truncate as they accumulate, so they get one block at a time,
  // small terms first, and the blocks are added in ordinary float32.
  template <int kCount>
  TRIMAT_INLINE void multiply_split(float (&sums)[kCount], int row, BlockRange blocks) {
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block, at.advance()) {
      const TileA a = next_a(row, block);
      uint32 high[kSteps][4], low[kSteps][4];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        a.load_fragment<false>(high[step], 16 * warp, step);
#pragma unroll
        for (int i = 0; i < 4; ++i) split_tf32(__uint_as_float(high[step][i]), high[step][i], low[step][i]);
        pin(high[step]), pin(low[step]);
      }
      const auto b_high = SharedOperand<true>::at(shared.b(at.stage)), b_low = SharedOperand<true>::at(shared.b_low(at.stage));
      float product[kCount];
      shared.split(at.stage).wait(at.parity);
      begin_wgmma();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma<In>(product, low[step], b_high.step(step), step > 0);
        wgmma<In>(product, high[step], b_low.step(step), true);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) wgmma<In>(product, high[step], b_high.step(step), true);
      commit_wgmma();
      wait_for_wgmma<0>();
      pin(product);
      release(at.stage);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] += product[i];
    }
  }

  template <int kCount>
  TRIMAT_INLINE void accumulate(float (&sums)[kCount], int row, BlockRange mine, BlockRange all) {
    skip(mine.begin - all.begin);
    if constexpr (kSplit) multiply_split(sums, row, mine); else multiply(sums, row, mine);
    skip(all.end - mine.end);
  }
};

TRIMAT_INLINE void consume(const EngineArguments& args, Shared shared, const TensorMap& d, int index, int warp) {
  const Product& p = args.product;
  Consumer consumer{p, shared, index, warp};
  Writer writer{args, d, shared.staging(index), consumer.barrier(), warp};
  for_each_job(args, [&](const Job& job, BlockRange blocks) {
    const int row = block_row(job) + 64 * index, col = block_col(job);
    const bool has_results = Region::computed(p).touches(row, col, 64, kBlockN);
    float sums[kBlockN / 2] = {};
    consumer.accumulate(sums, row, (has_results ? blocks_of_rows<kBlockK>(p, row, 64) : BlockRange{0, 0}).within(blocks), blocks);
    if (job.partial >= 0) {
      Partials<float, kTileM, kTileN>::store(sums, args, job, row + 16 * warp, col);
    } else {
      writer.write(sums, job.batch, row, col);
    }
  });
  writer.drain();
}

}  // namespace trimat::sm90

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerMultiprocessor)
trimat_sm90(const __grid_constant__ trimat::EngineArguments args, const __grid_constant__ trimat::sm90::TensorMap a,
            const __grid_constant__ trimat::sm90::TensorMap b, const __grid_constant__ trimat::sm90::TensorMap d) {
  using namespace trimat;
  using namespace trimat::sm90;
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{shared_address(memory)};
  const int warpgroup = warp_index() / 4, warp = warp_index() % 4;
  constexpr int kSplittingWarps = kBlockN / 32, kFillingWarps = 3;

  let_next_kernel_start();
  if (threadIdx.x < kStages) {
    shared.loaded(threadIdx.x).init(1);
    shared.split(threadIdx.x).init(kSplittingWarps);
    shared.consumed(threadIdx.x).init(4 * kConsumers * kCluster);
    publish_barrier_inits();
  } else if (threadIdx.x == 32) {
    prefetch(a), prefetch(b);
    if (args.output.vectors) prefetch(d);
  }
  __syncthreads();
  if constexpr (kCluster > 1) sync_cluster();

  if (warpgroup == 0) {
    give_up_registers<Config::kProducerRegisters>();
    if (warp == 0) {
      produce(args, shared, a, b);
    } else if (args.product.fills) {
      wait_for_previous_kernel();
      fill_outside<Out, 64, Writer::kSide>(args, blockIdx.x * kFillingWarps + warp - 1, gridDim.x * kFillingWarps);
    }
  } else if (kSplit && warpgroup == 1) {
    give_up_registers<Config::kSplitterRegisters>();
    if (warp < kSplittingWarps) split_b(args, shared, warp);
  } else {
    take_registers<Config::kConsumerRegisters>();
    consume(args, shared, d, warpgroup - 1 - kSplit, warp);
  }
}
