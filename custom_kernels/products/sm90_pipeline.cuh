// The frame of the Hopper engine. Blocks are persistent. In each, one warp feeds a ring of stages by TMA,
// and one or two warpgroups consume them.
#pragma once
#include "arch/dependent_launch.cuh"
#include "products/fill.cuh"
#include "tile/carry.cuh"
#include "tile/operand_tile.cuh"
#include "tile/ring.cuh"
#include "tile/tensor_map.cuh"

namespace trimat::sm90 {

template <class Config>
struct ProductPipeline {
  using In = typename Config::In;
  using Out = typename Config::Out;
  using TileA = OperandTile<In, Config::kAKMajor, HopperSwizzle>;
  using TileB = OperandTile<In, Config::kBKMajor, HopperSwizzle>;

  // A tile belongs to a cluster of one or two blocks. Two blocks share their b, and load half of it each.
  static constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kBlockK = TileA::kBlockK;
  static constexpr int kCluster = Config::kCluster, kBlockM = kTileM / kCluster;
  static constexpr int kConsumers = Config::kConsumers;  // a consumer is a warpgroup
  static constexpr int kStages = Config::kStages;
  static constexpr bool k3xTF32 = Config::k3xTF32, kTrimsA = Config::kTrimsA,
                        kTriangularB = Config::kTriangularB;
  static constexpr bool kSums = Config::kSums;
  static constexpr bool kHasNarrowTiles =
      kTileN == 2 * kTileM && Config::kAKMajor == Config::kBKMajor && !kTrimsA && !kTriangularB && !kSums;
  static constexpr int kDecomposingWarps = kTileN / 32, kSpareWarps = 3;
  static constexpr bool kPreparesB = k3xTF32 || (kTriangularB && sizeof(In) < 8);
  // One consumer of a small tile has the SM, and the time of a block is that of the loops' own instructions.
  // See sm90_lone_consumer.cuh.
  static constexpr bool kIsLone = Config::kIsLone && !kPreparesB && !kTrimsA && !kSums;
  static constexpr int kABytes = kBlockM * kLineBytes, kBBytes = kTileN * kLineBytes;
  static constexpr int kStageBytes = kABytes + kBBytes * (k3xTF32 ? 2 : 1);
  static constexpr int kStagingBytes = Config::kStagingBytes;
  static_assert(kCluster <= 2 && Config::kThreads == (1 + k3xTF32 + kConsumers) * kWarpgroup);

  // With kPreparesB, a stage is prepared once its b is decomposed or masked.
  using Stages = Ring<kStages, kStageBytes, kCluster>;
  using Position = typename Stages::Position;
  static constexpr int kBarriers = Stages::kBytes + kConsumers * kStagingBytes;
  static_assert(kBarriers + Stages::kBarrierBytes + 8 <= Config::kSharedBytes);

  uint32 shared;

  TRIMAT_INLINE Stages ring() const { return {shared, shared + kBarriers}; }
  TRIMAT_INLINE uint32 a_of(uint32 stage) const { return ring().buffer(stage); }
  TRIMAT_INLINE uint32 b_of(uint32 stage) const { return a_of(stage) + kABytes; }
  TRIMAT_INLINE uint32 b_low_of(uint32 stage) const { return b_of(stage) + kBBytes; }
  TRIMAT_INLINE uint32 staging(int consumer) const { return a_of(kStages) + consumer * kStagingBytes; }
  TRIMAT_INLINE Barrier sums_arrived() const { return {shared + kBarriers + Stages::kBarrierBytes}; }

  // Lets blocks pass that only other rows of the tile need.
  TRIMAT_INLINE void skip(Position& at, int blocks) const {
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, at.advance()) {
      kPreparesB ? ring().wait_until_prepared(at) : ring().wait_until_loaded(at);
      __syncwarp();
      ring().release(at.stage);
    }
  }

  static TRIMAT_INLINE uint32 cluster_rank() { return blockIdx.x % kCluster; }
  static TRIMAT_INLINE int block_row(const Job& job) { return job.row + cluster_rank() * kBlockM; }

  static TRIMAT_INLINE Job job_of(const Schedule& schedule, const Product& p, uint32 index) {
    if constexpr (Config::kPacksDiagonal && kIsLone) return schedule.cyclic<kTileM>(p, index);
    if constexpr (Config::kPacksDiagonal) return schedule.packed<kTileM>(p, index);
    return schedule.job<kTileM, kTileN, kTriangularB>(p, index);
  }

  static TRIMAT_INLINE Range blocks_of(const EngineArguments& args, const Job& job) {
    return args.schedule.blocks<kTileM, kTileN, kBlockK, kTriangularB, kSums>(args.product, job);
  }
  static TRIMAT_INLINE Place place(const Product& p, int row, int block) {
    return Place::of<kTileM, kBlockK, kSums>(p, row, block);
  }

  // The blocks of a job that some of its rows need. The others are skipped; their counts share a register.
  struct Share {
    Range blocks;
    uint32 skipped_before : 5, skipped_after : 27;
    static_assert(kTileM / kBlockK < 31 && kTileN / kBlockK < 31);

    static TRIMAT_INLINE Share of(const Product& p, Range all, int row, int col, int rows, int cols) {
      const bool has_results = p.computed().touches(row, col, rows, cols);
      Range mine = (has_results ? blocks_of_rows<kBlockK>(p, row, rows) : Range{0, 0}).within(all);
      if constexpr (kSums) mine = has_results ? all : Range{all.begin, all.begin};
      if constexpr (kTriangularB) mine = blocks_of_cols<kBlockK>(p, col, cols).within(mine);
      const int before = mine.begin < mine.end ? mine.begin - all.begin : 0;
      return {mine, uint32(before), uint32(all.end - all.begin - before - (mine.end - mine.begin))};
    }
  };

  // Calls run(plan(job, blocks)) for each job of this cluster. A warp plans 32 jobs at once, one in each
  // lane: where k is short, planning would otherwise take as long as the products. With kParks, the plans
  // wait in local memory, for a `run` that needs every register.
  template <bool kParks = false, class Plan, class Run>
  static TRIMAT_INLINE void for_each_job(const EngineArguments& args, Plan plan, Run run) {
    const Schedule& schedule = args.schedule;
    const uint32 worker = blockIdx.x / kCluster, workers = gridDim.x / kCluster;
    using Task = decltype(plan(Job{}, Range{}));
#pragma unroll 1
    for (uint32 wave = 0; wave * workers < schedule.jobs; wave += 32) {
      const uint32 index = Schedule::job_index(wave + threadIdx.x % 32, worker, workers);
      const int count = __popc(__ballot_sync(kAllLanes, index < schedule.jobs));
      const Job job = job_of(opaque(schedule), args.product, min(index, schedule.jobs - 1));
      const Task ahead = plan(job, blocks_of(args, job));
      const auto& words = reinterpret_cast<const uint32(&)[sizeof(Task) / 4]>(ahead);
      Parked<uint32, sizeof(Task) / 4> parked;
      if constexpr (kParks) parked.put(words);
      if (!args.runs_beside) wait_for_previous_kernel();
#pragma unroll 1
      for (int lane = 0; lane < count; ++lane) {
        Task task;
#pragma unroll
        for (int word = 0; word < sizeof(Task) / 4; ++word) {
          reinterpret_cast<uint32*>(&task)[word] =
              __shfl_sync(kAllLanes, kParks ? parked[word] : words[word], lane);
        }
        run(task);
      }
    }
  }

  // ---- Producer

  // With kTrimsA, each consumer's rows of a are loaded on their own, and only as far as the triangle reaches.
  static constexpr int kParts = kTrimsA ? kConsumers : 1, kPartRows = kBlockM / kParts;

  struct Loads {
    MapIndex a_batch, b_batch;
    int row, col, narrow;
    Range blocks;
    uint32 kinds;  // with kTrimsA, two bits for each part of each block

    static constexpr uint32 kWhole = 1, kCut = 2;
    static_assert(!kTrimsA || 2 * kParts * Config::kMostTrimmedBlocks <= 32);

    static TRIMAT_INLINE Loads of(const Product& p, const Job& job, Range blocks) {
      Loads loads{map_index(job.batch, p.a_strides),
                  map_index(job.batch, p.b_strides),
                  block_row(job),
                  job.col,
                  job.narrow,
                  blocks};
#pragma unroll 1
      for (int part = 0; kTrimsA && part < kParts; ++part) {
        const Range needed = blocks_of_rows<kBlockK>(p, loads.row + part * kPartRows, kPartRows);
        const Range whole = unmasked_blocks<kBlockK>(p, loads.row + part * kPartRows, kPartRows);
#pragma unroll 1
        for (int block = needed.begin; block < needed.end; ++block)
          loads.kinds |= (whole.has(block) ? kWhole : kCut) << 2 * (block * kParts + part);
      }
      return loads;
    }

    TRIMAT_INLINE bool is(uint32 kind, int part, int block) const {
      return kTrimsA ? kinds >> 2 * (block * kParts + part) & kind : kind == kWhole;
    }
    TRIMAT_INLINE bool needs_b() const { return !(kHasNarrowTiles && narrow); }

    template <class Visit>
    TRIMAT_INLINE void for_each_box_of_a(int block, Visit visit) const {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (is(kWhole, part, block))
          TileA::template for_each_box<kPartRows>(row, part * kPartRows, block, visit);
      }
    }
    template <class Visit>
    TRIMAT_INLINE void for_each_box_of_b(int block, Visit visit) const {
      if (needs_b())
        TileB::template for_each_box<kTileN / kCluster>(col, cluster_rank() * (kTileN / kCluster), block,
                                                        visit);
    }
  };

  // Copies the vectors of a square of a that reach into the triangle, where TMA would fetch all.
  // The consumer's mask overwrites the others.
  static TRIMAT_INLINE void copy_triangle(const Product& p, MapIndex batch, uint32 tile, int row, int k) {
    static_assert(!kTrimsA || kPartRows == kBlockK);
    constexpr bool kKMajor = Config::kAKMajor;
    const int lane = opaque(threadIdx.x) % 32;
    const int line = (kKMajor ? row : k) + lane / 8,
              along = (kKMajor ? k : row) + lane % 8 * TileA::kPerVector;
    const int lines_left = (kKMajor ? p.m : p.k) - line;
    const int bytes = clamp((kKMajor ? p.k : p.m) - along, 0, TileA::kPerVector) * int(sizeof(In));
    // The lines, counted from `line`, in which this lane's vector meets the band.
    const Band band = kKMajor ? p.a_band() : p.a_band().transposed();
    const int first = along - line - band.high;
    const uint32 count = band.high - band.low + TileA::kPerVector;
    const int64 stride = kKMajor ? p.a_strides.row : p.a_strides.col;
    const In* from = static_cast<const In*>(p.a) +
                     p.a_strides.start({batch.outer, batch.middle, batch.inner}) + line * stride + along;
#pragma unroll
    for (int i = 0; i < kBlockK; i += 4, from = opaque(from + 4 * stride)) {
      const uint32 to =
          tile + i / 8 * 8 * kLineBytes + HopperSwizzle::offset(i % 8 + lane / 8, lane % 8 * kVectorBytes);
      copy_vector_if(uint32(i - first) < count, to, from, i < lines_left ? bytes : 0);
    }
  }

  // Operands that must come from memory may travel to L2 while the previous kernel ends: if that kernel
  // writes them still, L2 holds what it wrote.
  static TRIMAT_INLINE void prefetch_first_blocks(const EngineArguments& args, const TensorMap& a,
                                                  const TensorMap& b) {
    const Schedule& schedule = args.schedule;
#pragma unroll 1
    for (int wave = 0, left = args.early_blocks; left > 0; ++wave) {
      const uint32 index = Schedule::job_index(wave, blockIdx.x / kCluster, gridDim.x / kCluster);
      if (index >= schedule.jobs) return;
      const Job job = job_of(schedule, args.product, index);
      const Loads loads = Loads::of(args.product, job, blocks_of(args, job));
      const int end = min(loads.blocks.end, loads.blocks.begin + left);
      left -= max(end - loads.blocks.begin, 1);
#pragma unroll 1
      for (int block = loads.blocks.begin; block < end; ++block) {
        if (!elect_one()) continue;
        loads.for_each_box_of_a(
            block, [&](int, int along, int line) { prefetch_box(a, along, line, loads.a_batch); });
        loads.for_each_box_of_b(
            block, [&](int, int along, int line) { prefetch_box(b, along, line, loads.b_batch); });
      }
    }
  }

  template <bool kMayStream>
  TRIMAT_INLINE void produce(const EngineArguments& args, const TensorMap& a, const TensorMap& b) const {
    const Product& p = args.product;
    Position at;
    for_each_job(
        args, [&](const Job& job, Range blocks) { return Loads::of(p, job, blocks); },
        [&](const Loads& loads) {
#pragma unroll 1
          for (int block = loads.blocks.begin; block < loads.blocks.end; ++block, at.advance()) {
            const Barrier loaded = ring().loaded(at.stage);
            const uint32 a_tile = a_of(at.stage), b_tile = b_of(at.stage);
            ring().wait_until_free(at);
            int bytes = loads.needs_b() * kBBytes;
#pragma unroll
            for (int part = 0; part < kParts; ++part) {
              if (loads.is(Loads::kWhole, part, block)) {
                bytes += kPartRows * kLineBytes;
              } else if (loads.is(Loads::kCut, part, block)) {
                copy_triangle(p, loads.a_batch, a_tile + part * kPartRows * kLineBytes,
                              loads.row + part * kPartRows, block * kBlockK);
                loaded.await_copies();
                __syncwarp();
              }
            }
            const Place place = ProductPipeline::place(p, loads.row, block);
            MapIndex a_batch = loads.a_batch, b_batch = loads.b_batch;
            if constexpr (kSums) {
              a_batch.inner = p.a_strides.batch[2] ? place.matrix : 0;
              b_batch.inner = p.b_strides.batch[2] ? place.matrix : 0;
            }
            if (!elect_one()) continue;
            loaded.arrive_expecting(bytes);
            loads.for_each_box_of_a(place.block, [&](int offset, int along, int line) {
              if (kMayStream && args.streams_a) {
                stream_box(a_tile + offset, a, along, line, a_batch, loaded);
              } else {
                load_box(a_tile + offset, a, along, line, a_batch, loaded);
              }
            });
            loads.for_each_box_of_b(place.block, [&](int offset, int along, int line) {
              if constexpr (kCluster > 1) {
                multicast_box(b_tile + offset, b, along, line, b_batch, loaded, 0b11);
              } else {
                load_box(b_tile + offset, b, along, line, b_batch, loaded);
              }
            });
          }
        });
    if constexpr (kCluster > 1) {
      // The other block's last arrivals need this one's barriers to exist still.
      for (int i = 0; i < kStages; ++i, at.advance()) ring().wait_until_free(at);
    }
  }

  // ---- The start of a block

  static TRIMAT_INLINE ProductPipeline start_block(const TensorMap& a, const TensorMap& b) {
    extern __shared__ __align__(1024) char memory[];
    // Without the shuffle, ptxas would work the address out again in each turn of a loop.
    const uint32 address = shared_address(memory);
    const ProductPipeline pipeline{kIsLone ? __shfl_sync(kAllLanes, address, 0) : address};
    let_next_kernel_start();
    if (threadIdx.x < kStages) {
      pipeline.ring().init(threadIdx.x, k3xTF32 ? kDecomposingWarps : kSpareWarps, 4 * kConsumers);
      if (Config::kSplitsInCluster && threadIdx.x == 0) pipeline.sums_arrived().init(1);
      publish_barrier_inits();
    } else if (threadIdx.x == 32) {
      prefetch(a), prefetch(b);
    }
    __syncthreads();
    if constexpr (kCluster > 1) sync_cluster();
    return pipeline;
  }

  // The first warpgroup. One warp produces, and three fill the kRows x kCols pieces that no consumer stores.
  template <int kRows, int kCols>
  TRIMAT_INLINE void produce_or_fill(const EngineArguments& args, const TensorMap& a, const TensorMap& b,
                                     int warp) const {
    give_up_registers<Config::kProducerRegisters>();
    if (warp == 0 && kIsLone && !args.streams_a)
      return produce<false>(args, a, b);  // a branch less in its loop
    if (warp == 0) return produce<true>(args, a, b);
    if (warp == 1) prefetch_first_blocks(args, a, b);
    wait_for_previous_kernel();  // even with no job: later kernels wait only for this one
    if (args.product.fills)
      fill_outside<Out, kRows, kCols>(args, blockIdx.x * kSpareWarps + warp - 1, gridDim.x * kSpareWarps);
  }
};

}  // namespace trimat::sm90
