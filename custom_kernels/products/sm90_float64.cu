// The Hopper engine for float64, which wgmma lacks. Each consumer warp multiplies its part of the tile by
// mma.sync and stores it from registers. Warps never wait for each other, so one's stores hide under
// another's products.
#include "products/epilogue.cuh"
#include "products/recompute.cuh"
#include "products/sm90_cluster_sum.cuh"
#include "products/sm90_pipeline.cuh"

namespace trimat::sm90 {

using Pipeline = ProductPipeline<Config>;
using In = Config::In;
using Out = Config::Out;
using TileA = Pipeline::TileA;
constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kBlockK = Pipeline::kBlockK;
constexpr int kWarpM = Config::kWarpM, kWarpN = Config::kWarpN, kSlabs = kWarpM / 16, kPerSlab = kWarpN / 2;
constexpr int kOfB = kWarpN / 8;
// A turn is kDepth steps, in one instruction. A warp with one slab needs two turns to hide a block's loads.
constexpr int kTurns = kSlabs == 1 ? 2 : 1, kDepth = TileA::kSteps / kTurns;
using Sums = double[kSlabs][kPerSlab];

// Which k of a block a lane takes in a step. Any order serves if a and b agree, and this one is free of
// bank conflicts under TMA's swizzle, in either layout.
TRIMAT_INLINE uint32 lane_k(int step) {
  const uint32 t = threadIdx.x % 4;
  return t % 2 + 2 * (t ^ step) + t / 2 * 8;
}

// A lane's view of an operand tile. The swizzle is linear in XOR, so one address leads to all the others.
template <bool kKMajor>
struct LaneTile {
  using Tile = OperandTile<double, kKMajor, HopperSwizzle>;
  uint32 first;

  static TRIMAT_INLINE LaneTile at(uint32 tile, int row) {
    return {opaque(Tile{tile}.element(row + threadIdx.x % 32 / 4, lane_k(0)))};
  }
  TRIMAT_INLINE LaneTile in_stage(uint32 stage) const {
    return {opaque(first + stage * Pipeline::kStageBytes)};
  }

  // x[i] is of row `row` + 8 * (i % kHalves) + lane / 4.
  template <int kCount>
  TRIMAT_INLINE void load(double (&x)[kCount], int row, int turn) const {
    constexpr int kHalves = kCount / kDepth;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int mine = row + i % kHalves * 8, in_panel = kKMajor ? 0 : mine % 16;
      const uint32 within = Tile{0}.element(in_panel, 2 * (turn * kDepth + i / kHalves));
      x[i] = load_shared<double>(Tile{first ^ within}.from_row(mine - in_panel).address);
    }
  }
};
using LaneA = LaneTile<Config::kAKMajor>;
using LaneB = LaneTile<Config::kBKMajor>;

// What a lane holds of one turn: of a slab of a, and of b.
struct Slab {
  double x[2 * kDepth];

  static TRIMAT_INLINE Slab of(LaneA a, int slab, int turn) {
    Slab own;
    return a.load(own.x, 16 * slab, turn), own;
  }
};
struct Columns {
  double y[kOfB][kDepth];

  static TRIMAT_INLINE Columns of(LaneB b, int turn) {
    Columns own;
#pragma unroll
    for (int j = 0; j < kOfB; ++j) b.load(own.y[j], 8 * j, turn);
    return own;
  }
  TRIMAT_INLINE void add_to(double* sums, const Slab& rows) const {
#pragma unroll
    for (int j = 0; j < kOfB; ++j) mma(sums + 4 * j, rows.x, y[j]);
  }
};

struct Consumer {
  const Product& p;
  Pipeline pipeline;
  int left;  // of this warp, within the block's tile
  Pipeline::Position at;
  LaneA first_a, a;
  LaneB first_b = LaneB::at(pipeline.b_of(0), left), b;

  TRIMAT_INLINE bool next_has_arrived() const {
    Pipeline::Position next = at;
    next.advance();
    return pipeline.ring().loaded(next.stage).is_complete(next.parity);
  }
  TRIMAT_INLINE void wait(bool has_arrived = false) {
    a = first_a.in_stage(at.stage), b = first_b.in_stage(at.stage);
    if (!has_arrived) pipeline.ring().wait_until_loaded(at);
  }
  // Without the fence, the arrival overtakes loads that wait behind stores, and TMA overwrites what they
  // read.
  TRIMAT_INLINE void release() {
    publish_to_async();
    __syncwarp();
    pipeline.ring().release(at.stage);
    at.advance();
  }

  // To save registers, a warp holds two slabs of a, and loads each part of b as its last use ends.
  TRIMAT_INLINE void multiply_by_slabs(Sums& sums, int blocks) {
    wait();
    Slab rows = Slab::of(a, 0, 0);
    Columns cols = Columns::of(b, 0);
#pragma unroll 1
    while (true) {
      const bool has_arrived = next_has_arrived();
#pragma unroll
      for (int slab = 0; slab < kSlabs - 1; ++slab) {
        const Slab next = Slab::of(a, slab + 1, 0);
        cols.add_to(sums[slab], rows);
        rows = next;
      }
      release();
      if (--blocks == 0) break;
      wait(has_arrived);
      const Slab next = Slab::of(a, 0, 0);
#pragma unroll
      for (int j = 0; j < kOfB; ++j)
        mma(sums[kSlabs - 1] + 4 * j, rows.x, cols.y[j]), b.load(cols.y[j], 8 * j, 0);
      rows = next;
    }
    cols.add_to(sums[kSlabs - 1], rows);
  }

  TRIMAT_INLINE void multiply_by_turns(Sums& sums, int blocks) {
    wait();
    Columns cols = Columns::of(b, 0);
    Slab rows = Slab::of(a, 0, 0);
    const auto add_and_load = [&](int turn) {
      const Columns next = Columns::of(b, turn);
      cols.add_to(sums[0], rows);
      rows = Slab::of(a, 0, turn), cols = next;
    };
#pragma unroll 1
    while (true) {
      const bool has_arrived = next_has_arrived();
      add_and_load(1);
      release();
      if (--blocks == 0) break;
      wait(has_arrived);
      add_and_load(0);
    }
    cols.add_to(sums[0], rows);
  }

  // A block that meets the diagonal. Slabs beyond it are skipped, and only those that it cuts are masked.
  // The mask selects, because the other triangle may hold NaN.
  TRIMAT_INLINE void multiply_masked(Sums& sums, int row, int col, int k) {
    Columns cols[kTurns];
    wait();
#pragma unroll
    for (int i = 0; i < kTurns * kOfB; ++i) {
      const int turn = i / kOfB, j = i % kOfB;
      b.load(cols[turn].y[j], 8 * j, turn);
#pragma unroll
      for (int step = 0; Config::kTriangularB && step < kDepth; ++step) {
        if (!p.b_band.contains<int>(col + 8 * j + threadIdx.x % 32 / 4, k + lane_k(turn * kDepth + step)))
          cols[turn].y[j][step] = 0;
      }
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Band& band = p.a_band_in_place();
      const int corner = k - row - 16 * slab;  // column - row
      if (!band.touches(0, corner, 16, 16)) continue;
      Slab rows[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) rows[turn] = Slab::of(a, slab, turn);
      if (!band.narrowed(p.unit).covers(0, corner, 16, 16)) {
#pragma unroll
        for (int i = 0; i < kTurns * 2 * kDepth; ++i) {
          const int offset = corner + lane_k(i / 2) - i % 2 * 8 - threadIdx.x % 32 / 4;
          double& entry = rows[i / (2 * kDepth)].x[i % (2 * kDepth)];
          entry = p.unit && offset == 0 ? 1 : band.contains(0, offset) ? entry : 0;
        }
      }
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) cols[turn].add_to(sums[slab], rows[turn]);
    }
    release();
  }

  TRIMAT_INLINE void multiply(Sums& sums, int row, int col, Range blocks) {
    Range whole = unmasked_blocks<kBlockK>(p, row, kWarpM).within(blocks);
    if constexpr (Config::kSums) whole = blocks;  // never of triangles
    if constexpr (Config::kTriangularB)
      whole = unmasked_blocks_of_cols<kBlockK>(p, col, kWarpN).within(whole);
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end;) {
      if (whole.has(block)) {
        kTurns == 1 ? multiply_by_slabs(sums, whole.end - block) : multiply_by_turns(sums, whole.end - block);
        block = whole.end;
      } else {
        multiply_masked(sums, row, col, block++ * kBlockK);
      }
    }
  }

  TRIMAT_INLINE void multiply_in_runs(Sums& sums, int row, int col, Range blocks) {
#pragma unroll 1
    for (int begin = blocks.begin; begin < blocks.end; begin += kFloat64Run / kBlockK) {
      Sums run = {};
      multiply(run, row, col, {begin, min(begin + kFloat64Run / kBlockK, blocks.end)});
#pragma unroll
      for (int i = 0; i < kSlabs * kPerSlab; ++i)
        sums[i / kPerSlab][i % kPerSlab] += run[i / kPerSlab][i % kPerSlab];
    }
  }
};

// Whether a warp's sums are its results as they stand, and fill aligned rows.
TRIMAT_INLINE bool is_plain(const EngineArguments& args, int row, int col) {
  const Product& p = args.product;
  constexpr int64 kOne = 0x3ff0000000000000;  // compared as bits, which keeps it off the float64 unit
  return __double_as_longlong(p.alpha) == kOne && !p.c && !p.mirrors() && args.output.vectors &&
         !args.output.transposed && row + kWarpM <= p.m && col + kWarpN <= p.n &&
         p.computed().band().covers(row, col, kWarpM, kWarpN);
}

// Scaling would wait behind the other warp's products, which share its unit.
TRIMAT_INLINE void store_plain(const Sums& sums, const Product& p, BatchIndex batch, int row, int col) {
  const int lane = opaque(threadIdx.x) % 32;
  double* at = static_cast<double*>(p.d) + p.d_strides.start(batch) + (row + lane / 4) * p.d_strides.row +
               col + lane % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2 * kSlabs; ++half, at += 8 * p.d_strides.row) {
#pragma unroll
    for (int i = half % 2 * 2; i < kPerSlab; i += 4)
      store_pair_if(true, at + fragment_column(i), sums[half / 2][i], sums[half / 2][i + 1]);
  }
}

TRIMAT_INLINE void consume(const EngineArguments& args, Pipeline pipeline, int warp) {
  struct Task {
    BatchIndex batch;
    int row, col, partial;
    Pipeline::Share share;
  };
  const Product& p = args.product;
  // Warps w and w + 4 share a tensor core. Of a triangle, one gets long rows where the other has short ones.
  // They change places from one job to the next, or the second would fill the ring and wait for the first.
  constexpr int kAcross = kTileN / kWarpN;
  const int place = warp < 4 ? warp : 4 * Config::kConsumers + 3 - warp;
  Consumer consumer{p, pipeline, place % kAcross * kWarpN};
  const auto plan = [&](const Job& job, Range all) {
    const int top = place / kAcross * kWarpM ^ threadIdx.x % 2 * (kTileM - kWarpM);  // a lane plans a job
    const int row = Pipeline::block_row(job) + top, col = job.col + consumer.left;
    return Task{job.batch, row, col, job.partial, Pipeline::Share::of(p, all, row, col, kWarpM, kWarpN)};
  };
  Pipeline::for_each_job<(kSlabs > 2)>(args, plan, [&](const Task& task) {
    Sums sums = {};
    consumer.first_a = LaneA::at(pipeline.a_of(0), task.row % kTileM);
    pipeline.skip(consumer.at, task.share.skipped_before);
    if constexpr (Config::kLongSum) {
      consumer.multiply_in_runs(sums, task.row, task.col, task.share.blocks);
    } else {
      consumer.multiply(sums, task.row, task.col, task.share.blocks);
    }
    pipeline.skip(consumer.at, task.share.skipped_after);
    if (!Config::kSums && has_suspects<false, Config::kTriangularB>(sums, p)) {
      Parked<double, kSlabs * kPerSlab> parked;
      recompute_suspects<In, Config::kTriangularB, kBlockK>(sums, p, task.batch, task.row, task.col,
                                                            task.share.blocks, parked);
    }
    if constexpr (Config::kSplitsInCluster) {
      ClusterSum<Pipeline>{args, pipeline}.run(sums, warp, task.batch, task.row, task.col);
    } else if (task.partial < 0 && is_plain(args, task.row, task.col)) {
      store_plain(sums, p, task.batch, task.row, task.col);
    } else if (task.partial >= 0 || p.computed().touches(task.row, task.col, kWarpM, kWarpN)) {
      store_warp_tile<In, Out, kTileM, kTileN>(sums, args, task.batch, task.partial, task.row, task.col);
    }
  });
}

}  // namespace trimat::sm90

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSM)
    trimat_sm90(const __grid_constant__ trimat::EngineArguments args,
                const __grid_constant__ trimat::sm90::TensorMap a,
                const __grid_constant__ trimat::sm90::TensorMap b) {
  using namespace trimat;
  using namespace trimat::sm90;
  const Pipeline pipeline = Pipeline::start_block(a, b);
  if (const int warp = warp_index(); warp < 4) {
    pipeline.produce_or_fill<kWarpM, kWarpN>(args, a, b, warp);
  } else {
    take_registers<Config::kConsumerRegisters>();
    consume(args, pipeline, warp - 4);
  }
}
