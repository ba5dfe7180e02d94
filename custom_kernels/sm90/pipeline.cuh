// The frame of the Hopper engine. Blocks are persistent. In each, one warp feeds a ring of stages by TMA,
// and one or two warpgroups consume them.
#pragma once
#include "common/fill.cuh"
#include "common/operand_tile.cuh"
#include "common/overlap.cuh"
#include "sm90/instructions.cuh"

namespace trimat::sm90 {

using In = Config::In;
using Out = Config::Out;
using TileA = OperandTile<In, Config::kAKMajor, HopperSwizzle>;
using Position = RingPosition<Config::kStages>;

// A tile belongs to a cluster of one or two blocks. Two blocks share their b, and load half of it each.
constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kBlockK = TileA::kBlockK, kSteps = TileA::kSteps;
constexpr int kCluster = Config::kCluster, kBlockM = kTileM / kCluster;
constexpr int kConsumers = Config::kConsumers, kStages = Config::kStages;  // a consumer is a warpgroup
constexpr bool kSplit = Config::kSplit, kHasNarrowTiles = kTileN == 2 * kTileM && Config::kAKMajor == Config::kBKMajor;
constexpr int kSplittingWarps = kTileN / 32;
constexpr int kABytes = kBlockM * kLineBytes, kBBytes = kTileN * kLineBytes;
constexpr int kStageBytes = kABytes + kBBytes * (kSplit ? 2 : 1);
constexpr int kStagingBytes = Config::kStagingBytes;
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

  // Each consumer warp says when it has read a stage.
  TRIMAT_INLINE void release(uint32 stage) const {
    const uint32 lane = threadIdx.x % 32;
    if constexpr (kCluster == 1) {
      if (lane == 0) consumed(stage).arrive();
    } else {
      if (lane < kCluster) consumed(stage).arrive_in_block(lane);
    }
  }

  // Lets blocks pass that only other rows of the tile need.
  TRIMAT_INLINE void skip(Position& at, int blocks) const {
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, at.advance()) {
      (kSplit ? split(at.stage) : loaded(at.stage)).wait(at.parity);
      __syncwarp();
      release(at.stage);
    }
  }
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

// Copies the vectors of 64 rows by a block of a that reach into the triangle. TMA would fetch all.
TRIMAT_INLINE void copy_triangle(const Product& p, const In* matrix, TileA tile, int row, int k) {
  constexpr bool kKMajor = Config::kAKMajor;
  constexpr int kPerVector = TileA::kPerVector;
  TileA::for_each_vector<64, 32>(opaque(threadIdx.x) % 32, [&](int i, int j) {
    const int r = row + i, c = k + j, least = c - r - (kKMajor ? 0 : kPerVector - 1);  // column - row
    const int elements = kKMajor ? (r < p.m ? p.k - c : 0) : (c < p.k ? p.m - r : 0);
    const In* from = matrix + (kKMajor ? r * p.a_strides.row + c : c * p.a_strides.col + r);
    copy_vector_if(p.low < least + kPerVector && least <= p.high, tile.element(i, j), from, clamp(elements, 0, kPerVector) * int(sizeof(In)));
  });
}

// Loads no more of a block of a than the triangle needs, and returns the bytes that TMA will bring.
TRIMAT_INLINE int load_trimmed_a(const EngineArguments& args, TileA tile, const TensorMap& map, BatchIndex batch, int top, int block, Barrier loaded) {
  const Product& p = args.product;
  int bytes = 0;
#pragma unroll 1
  for (int row = top; row < top + kBlockM; row += 64, tile = tile.from_row(64)) {
    if (!blocks_of_rows<kBlockK>(p, row, 64).has(block)) continue;
    if (unmasked_blocks<kBlockK>(p, row, 64).has(block)) {
      if (elect_one()) load_operand<Config::kAKMajor, 64, 1>(tile.address, map, row, block * kBlockK, batch, loaded, args.streams_a);
      bytes += 64 * kLineBytes;
    } else {
      copy_triangle(p, static_cast<const In*>(p.a) + p.a_strides.start(batch), tile, row, block * kBlockK);
      loaded.await_copies();
    }
  }
  __syncwarp();
  return bytes;
}

TRIMAT_INLINE void produce(const EngineArguments& args, Shared shared, const TensorMap& a, const TensorMap& b) {
  struct Task { BatchIndex a_batch, b_batch; int row, col, narrow; BlockRange blocks; };
  const auto plan = [&](const Job& job, BlockRange blocks) {
    const Product& p = args.product;
    const Task task{map_index(job.batch, p.a_strides), map_index(job.batch, p.b_strides), block_row(job), job.col, job.narrow, blocks};
    /*EARLY*/
    return task;
  };
  Position at;
  for_each_job(args, plan, [&](const Task& task) {
#pragma unroll 1
    for (int block = task.blocks.begin; block < task.blocks.end; ++block, at.advance()) {
      shared.consumed(at.stage).wait(at.parity ^ 1);
      const Barrier loaded = shared.loaded(at.stage);
      int a_bytes = kABytes;
      if constexpr (Config::kTrimsA) a_bytes = load_trimmed_a(args, TileA{shared.a(at.stage)}, a, task.a_batch, task.row, block, loaded);
      if (elect_one()) {
        const int k = block * kBlockK;
        const bool needs_b = !(kHasNarrowTiles && task.narrow);
        loaded.arrive_expecting(a_bytes + needs_b * kBBytes);
        if constexpr (!Config::kTrimsA) load_operand<Config::kAKMajor, kBlockM, 1>(shared.a(at.stage), a, task.row, k, task.a_batch, loaded, args.streams_a);
        if (needs_b) load_operand<Config::kBKMajor, kTileN, kCluster>(shared.b(at.stage), b, task.col, k, task.b_batch, loaded);
      }
    }
  });
  if constexpr (kCluster > 1) {
    // The other block's last arrivals need this one's barriers to exist still.
    for (int i = 0; i < kStages; ++i, at.advance()) shared.consumed(at.stage).wait(at.parity ^ 1);
  }
}

// ---- The start of a block

TRIMAT_INLINE Shared start_block(const TensorMap& a, const TensorMap& b) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{shared_address(memory)};
  let_next_kernel_start();
  if (threadIdx.x < kStages) {
    shared.loaded(threadIdx.x).init(1);
    shared.split(threadIdx.x).init(kSplittingWarps);
    shared.consumed(threadIdx.x).init(4 * kConsumers * kCluster);
    publish_barrier_inits();
  } else if (threadIdx.x == 32) {
    prefetch(a), prefetch(b);
  }
  __syncthreads();
  if constexpr (kCluster > 1) sync_cluster();
  return shared;
}

// The first warpgroup. One warp produces, and three fill the kRows x kCols pieces that no consumer stores.
template <int kRows, int kCols>
TRIMAT_INLINE void produce_or_fill(const EngineArguments& args, Shared shared, const TensorMap& a, const TensorMap& b, int warp) {
  constexpr int kFillingWarps = 3;
  give_up_registers<Config::kProducerRegisters>();
  if (warp == 0) return produce(args, shared, a, b);
  wait_for_previous_kernel();  // even with no job: later kernels wait only for this one
  if (args.product.fills) fill_outside<Out, kRows, kCols>(args, blockIdx.x * kFillingWarps + warp - 1, gridDim.x * kFillingWarps);
}

}  // namespace trimat::sm90
