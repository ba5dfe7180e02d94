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
using Writer = ChunkWriter<In, Out, Config::kStoreSlots, Config::kStoresRows>;
using Position = RingPosition<Config::kStages>;

// A tile belongs to a cluster of one or two blocks. Two blocks share their b, and load half of it each.
constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kBlockK = TileA::kBlockK, kSteps = TileA::kSteps;
constexpr int kCluster = Config::kCluster, kBlockM = kTileM / kCluster;
constexpr int kConsumers = kBlockM / 64, kStages = Config::kStages;
constexpr bool kSplit = Config::kSplit, kHasNarrowTiles = kTileN == 2 * kTileM && Config::kAKMajor == Config::kBKMajor;
constexpr int kABytes = kBlockM * kLineBytes, kBBytes = kTileN * kLineBytes;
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
TRIMAT_INLINE int block_row(const Job& job) { return job.row + cluster_rank() * kBlockM; }

// Calls run(plan(job, blocks)) for each job of this cluster. A warp plans 32 jobs at once, one in each lane:
// where k is short, planning would otherwise take as long as the products.
template <class Plan, class Run>
TRIMAT_INLINE void for_each_job(const EngineArguments& args, Plan plan, Run run) {
  const Schedule& schedule = args.schedule;
  const uint32 worker = blockIdx.x / kCluster, workers = gridDim.x / kCluster;
  using Task = decltype(plan(Job{}, BlockRange{}));
#pragma unroll 1
  for (uint32 wave = 0; wave * workers < schedule.jobs; wave += 32) {
    const uint32 index = Schedule::job_index(wave + threadIdx.x % 32, worker, workers);
    const int count = __popc(__ballot_sync(kAllLanes, index < schedule.jobs));
    const Job job = opaque(schedule).job<kTileM, kTileN>(args.product, min(index, schedule.jobs - 1));
    const Task ahead = plan(job, schedule.blocks<kTileM, kBlockK>(args.product, job));
    wait_for_previous_kernel();
#pragma unroll 1
    for (int lane = 0; lane < count; ++lane) {
      Task task;
#pragma unroll
      for (int word = 0; word < sizeof(Task) / 4; ++word) {
        reinterpret_cast<uint32*>(&task)[word] = __shfl_sync(kAllLanes, reinterpret_cast<const uint32*>(&ahead)[word], lane);
      }
      run(task);
    }
  }
}

// ---- Producer

template <bool kKMajor, int kRows, int kSharers>
TRIMAT_INLINE void load_operand(uint32 tile, const TensorMap& map, int row, int k, BatchIndex batch, Barrier loaded, bool streams = false) {
  constexpr int kMine = kRows / kSharers, kBoxRows = kKMajor ? kMine : kBlockK;
  static_assert(kMine % kBoxRows == 0);
#pragma unroll
  for (int box = 0; box < kMine / kBoxRows; ++box) {
    const int first = cluster_rank() % kSharers * kMine + box * kBoxRows;
    const int along = kKMajor ? k : row + first, line = kKMajor ? row + first : k;
    if constexpr (kSharers > 1) {
      load_box_to_pair(tile + first * kLineBytes, map, along, line, batch, loaded);
    } else if (streams) {
      stream_box(tile + first * kLineBytes, map, along, line, batch, loaded);
    } else {
      load_box(tile + first * kLineBytes, map, along, line, batch, loaded);
    }
  }
}

TRIMAT_INLINE void produce(const EngineArguments& args, Shared shared, const TensorMap& a, const TensorMap& b) {
  struct Task { BatchIndex a_batch, b_batch; int row, col, narrow; BlockRange blocks; };
  const auto plan = [&](const Job& job, BlockRange blocks) {
    const Product& p = args.product;
    return Task{map_index(job.batch, p.a_strides), map_index(job.batch, p.b_strides), block_row(job), job.col, job.narrow, blocks};
  };
  Position at;
  for_each_job(args, plan, [&](const Task& task) {
#pragma unroll 1
    for (int block = task.blocks.begin; block < task.blocks.end; ++block, at.advance()) {
      shared.consumed(at.stage).wait(at.parity ^ 1);
      if (elect_one()) {
        const Barrier loaded = shared.loaded(at.stage);
        const int k = block * kBlockK;
        const bool needs_b = !(kHasNarrowTiles && task.narrow);
        loaded.arrive_expecting(kABytes + needs_b * kBBytes);
        load_operand<Config::kAKMajor, kBlockM, 1>(shared.a(at.stage), a, task.row, k, task.a_batch, loaded, args.streams_a);
        if (needs_b) load_operand<Config::kBKMajor, kTileN, kCluster>(shared.b(at.stage), b, task.col, k, task.b_batch, loaded);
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
  const uint32 lane = opaque(threadIdx.x) % 32;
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
  static_assert(!kSplit || kTileN <= 4 * 32, "a warp splits one panel");
  const uint32 panel = 32 * warp * kLineBytes;
  Position at;
  for_each_job(args, [](const Job&, BlockRange blocks) { return blocks.end - blocks.begin; }, [&](int blocks) {
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, at.advance()) {
      shared.loaded(at.stage).wait(at.parity);
      split_panel(shared.b(at.stage) + panel, shared.b_low(at.stage) + panel);
      publish_to_async();
      __syncwarp();
      if (elect_one()) shared.split(at.stage).arrive();
    }
  });
}

// ---- Consumer

// A consumer's 64 rows of a job.
struct Strip {
  BatchIndex batch;
  int row, col;
  int ways;  // from Writer::classify, or the complement of the number of a partial sum
  BlockRange blocks;
  int skipped_before, skipped_after;  // blocks that only the other rows of the tile need
  int narrow;
};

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

  TRIMAT_INLINE void skip(int blocks) {
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, at.advance()) {
      (kSplit ? shared.split(at.stage) : shared.loaded(at.stage)).wait(at.parity);
      __syncwarp();
      release(at.stage);
    }
  }

  // Waits for this warpgroup's 64 rows of the next block of a, and masks them if they meet the diagonal.
  TRIMAT_INLINE TileA next_a(int row, int block, BlockRange unmasked) const {
    const TileA a = TileA{shared.a(at.stage)}.from_row(64 * index);
    shared.loaded(at.stage).wait(at.parity);
    if (!unmasked.has(block)) {
      a.mask<64, kWarpgroup>(p, row, block * kBlockK, opaque(threadIdx.x) % kWarpgroup);
      publish_to_async();
      sync_threads(barrier(), kWarpgroup);
    }
    return a;
  }

  template <int kCount>
  TRIMAT_INLINE void multiply(float (&sums)[kCount], const Strip& strip) {
    const BlockRange blocks = strip.blocks, unmasked = unmasked_blocks<kBlockK>(p, strip.row, 64);
    uint32 previous = 0;
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block, at.advance()) {
      const auto a = SharedOperand<Config::kAKMajor>::at(next_a(strip.row, block, unmasked).address);
      const auto b = SharedOperand<Config::kBKMajor>::at(kCount < kTileN / 2 ? shared.a(at.stage) : shared.b(at.stage));  // a narrow tile
      begin_wgmma();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) wgmma<In>(sums, a.step(step), b.step(step), step > 0 || block > blocks.begin);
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
  TRIMAT_INLINE void multiply_split(float (&sums)[kCount], const Strip& strip) {
    const BlockRange unmasked = unmasked_blocks<kBlockK>(p, strip.row, 64);
#pragma unroll 1
    for (int block = strip.blocks.begin; block < strip.blocks.end; ++block, at.advance()) {
      const TileA a = next_a(strip.row, block, unmasked);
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
  TRIMAT_INLINE void accumulate(float (&sums)[kCount], const Strip& strip) {
    skip(strip.skipped_before);
    if (kSplit || strip.blocks.begin == strip.blocks.end) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = 0;
      if constexpr (kSplit) multiply_split(sums, strip);
    } else {
      if constexpr (kHasNarrowTiles) {
        if (strip.narrow) multiply(reinterpret_cast<float(&)[kCount / 2]>(sums), strip); else multiply(sums, strip);
      } else if constexpr (!kSplit) {
        multiply(sums, strip);
      }
    }
    skip(strip.skipped_after);
  }
};

TRIMAT_INLINE void consume(const EngineArguments& args, Shared shared, const TensorMap& d, int index, int warp) {
  const Product& p = args.product;
  const auto plan = [&](const Job& job, BlockRange all) {
    const int row = block_row(job) + 64 * index, col = job.col;
    const bool has_results = Region::computed(p).touches(row, col, 64, kTileN);
    const BlockRange mine = (has_results ? blocks_of_rows<kBlockK>(p, row, 64) : BlockRange{0, 0}).within(all);
    const int ways = job.partial < 0 ? Writer::classify<kTileN>(args, row, col, job.narrow) : ~job.partial;
    return Strip{job.batch, row, col, ways, mine, mine.begin - all.begin, all.end - mine.end, kHasNarrowTiles && job.narrow};
  };
  Consumer consumer{p, shared, index, warp};
  Writer writer{args, d, shared.staging(index), consumer.barrier(), warp};
  for_each_job(args, plan, [&](const Strip& strip) {
    float sums[kTileN / 2];
    consumer.accumulate(sums, strip);
    if (strip.ways >= 0) {
      writer.write(sums, strip.ways, strip.batch, strip.row, strip.col);
    } else {
      Partials<float, kTileM, kTileN>::store(sums, args, ~strip.ways, strip.row + 16 * warp, strip.col);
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
  constexpr int kSplittingWarps = kTileN / 32, kFillingWarps = 3;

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
    } else {
      wait_for_previous_kernel();  // even with no job: later kernels wait only for this one
      const uint32 filler = blockIdx.x * kFillingWarps + warp - 1;
      if (args.product.fills) fill_outside<Out, 64, Writer::kSide>(args, filler, gridDim.x * kFillingWarps);
    }
  } else if (kSplit && warpgroup == 1) {
    give_up_registers<Config::kSplitterRegisters>();
    if (warp < kSplittingWarps) split_b(args, shared, warp);
  } else {
    take_registers<Config::kConsumerRegisters>();
    consume(args, shared, d, warpgroup - 1 - kSplit, warp);
  }
}
