// A large aligned result of a sum so short that a warp keeps its rows of a in registers, such as causal
// scores. A persistent block takes runs of tiles along a row: a passes through the ring once for a run, and
// then each tile's b. Every warp stores its own rows by TMA, while the next product is under way.
#include "arch/dependent_launch.cuh"
#include "products/epilogue.cuh"
#include "products/recompute.cuh"
#include "tile/panel_writer.cuh"
#include "tile/ring.cuh"
#include "tile/tensor_map.cuh"
#include "tile/tf32x3.cuh"

namespace trimat::sm90 {

struct ShortKArguments {
  EngineArguments engine;
  uint32 block_tiles;  // of a block, at most
  uint32 chunk_tiles;  // that it takes in a row
  int streams;         // the result is too large for L2
};

using In = Config::In;
using Out = Config::Out;
using TileA = OperandTile<In, Config::kAKMajor, HopperSwizzle>;
using TileB = OperandTile<In, Config::kBKMajor, HopperSwizzle>;
using Writer = PanelWriter<Out>;

// A warpgroup multiplies 64 rows by kPassN columns at a time.
constexpr int kSide = Config::kSide, kPanels = 2, kPassN = kPanels * Writer::kCols, kCount = kPassN / 2;
constexpr int kBlocks = Config::kBlocks, kBlockBytes = kSide * kLineBytes;  // of k; each is a stage
constexpr int kConsumerWarps = kSide / kSlabRows, kDecomposingWarps = 3;
constexpr bool k3xTF32 = Config::k3xTF32;
using Stages = Ring<Config::kStages, (k3xTF32 ? 2 : 1) * kBlockBytes>;
static_assert(kConsumerWarps == 8 && Config::kStages > kBlocks);

// Neighbouring tiles of one row. Those that are not computed get `fill`.
struct Run {
  BatchIndex batch;
  int row;  // negative after the last run
  Range tiles, computed;

  TRIMAT_INLINE int count() const { return computed.end - computed.begin; }

  TRIMAT_INLINE Run of_lane(int lane) const {
    const auto its = [&](auto word) { return __shfl_sync(kAllLanes, word, lane); };
    return {{its(batch.outer), its(batch.middle), its(batch.inner)},
            its(row),
            {its(tiles.begin), its(tiles.end)},
            {its(computed.begin), its(computed.end)}};
  }
};

struct Shared {
  static constexpr int kRing = (kConsumerWarps * kPanels + 1) * kPanelBytes, kRuns = kRing + Stages::kBytes,
                       kBarriers = kRuns + Config::kStages * sizeof(Run);
  static_assert(kBarriers + Stages::kBarrierBytes == Config::kSharedBytes);

  uint32 base;

  TRIMAT_INLINE uint32 staging(int warp) const { return base + warp * kPanels * kPanelBytes; }
  TRIMAT_INLINE uint32 filled_panel() const { return staging(kConsumerWarps); }
  TRIMAT_INLINE Stages ring() const { return {base + kRing, base + kBarriers}; }

  // A run comes with its first stage, so that only the producer has to find it.
  TRIMAT_INLINE void post(uint32 stage, const Run& run) const {
    const uint32 at = base + kRuns + stage * sizeof(Run);
    store_shared(at, uint4{run.batch.outer, run.batch.middle, run.batch.inner, uint32(run.row)});
    store_shared(at + kVectorBytes, uint4{uint32(run.tiles.begin), uint32(run.tiles.end),
                                          uint32(run.computed.begin), uint32(run.computed.end)});
  }
  TRIMAT_INLINE Run posted(uint32 stage) const {
    const uint32 at = base + kRuns + stage * sizeof(Run);
    const uint4 x = load_shared<uint4>(at), y = load_shared<uint4>(at + kVectorBytes);
    const Run run{{x.x, x.y, x.z}, int(x.w), {int(y.x), int(y.y)}, {int(y.z), int(y.w)}};
    return run.of_lane(0);  // tells the compiler that all lanes agree
  }
};

// ---- Producer

// The run from a block's tile of this number on. All tiles, row by row, are cut into chunks, which the blocks
// take in waves. Says whether the tile is the first of its run.
TRIMAT_INLINE bool find_run(const ShortKArguments& args, uint32 number, Run& run) {
  const Product& p = args.engine.product;
  const Schedule& schedule = args.engine.schedule;
  if (number >= args.block_tiles) return false;
  const uint32 wave = number / args.chunk_tiles, before = wave * args.chunk_tiles, place = number - before;
  const uint32 length = min(args.chunk_tiles, args.block_tiles - before);
  const uint32 chunk = wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;  // evens out long and short rows
  const uint32 index = before * gridDim.x + chunk * length + place;
  if (index >= schedule.jobs) return false;
  const Schedule::Tile at = schedule.in_triangle(index, 1);
  const int count = min(schedule.width(at.row) - at.col, length - place);
  const Job job = schedule.job_at<kSide, 1>(p, at, -1);
  const int first = schedule.reversed ? job.col + 1 - count : job.col;
  const Range tiles{first, first + count};
  const Range reached = reached_blocks<kSide>(p.computed().band(), job.row, min(job.row + kSide, p.m), p.n);
  run = {job.batch, job.row, tiles, reached.within(tiles)};
  return place == 0 || at.col == 0;
}

template <class Tile>
TRIMAT_INLINE void prefetch_operand(const TensorMap& map, int top, MapIndex batch) {
#pragma unroll 1
  for (int block = 0; block < kBlocks; ++block) {
    Tile::template for_each_box<kSide>(
        top, 0, block, [&](int, int along, int line) { prefetch_box(map, along, line, batch); });
  }
}

// Memory must complete a sector that the diagonal cuts. Fetched now, it does not hold up the stores.
TRIMAT_INLINE void prefetch_cut_sectors(const Product& p, const Run& run) {
  const int first = run.row + (p.upper() ? p.result_band().low : p.result_band().high + 1);
  const Range cols{run.computed.begin * kSide, min(run.computed.end * kSide, p.n)};
  if (first >= cols.end || first + kSide <= cols.begin) return;
  const int64 step = p.d_strides.row + 1;
  const Out* at = static_cast<Out*>(p.d) + p.d_strides.start(run.batch) + run.row * p.d_strides.row + first +
                  lane_index() * step;
#pragma unroll
  for (int i = 0; i < kSide; i += 32, at += 32 * step) {
    const int down = i + lane_index();
    if (run.row + down < p.m && cols.has(first + down) && uint64(at) % kSectorBytes) prefetch_sector(at);
  }
}

struct Producer {
  const ShortKArguments& args;
  Shared shared;
  const TensorMap &a, &b;
  Stages::Position at;

  template <class Tile>
  TRIMAT_INLINE void load(const TensorMap& map, int top, MapIndex batch) {
    const Stages ring = shared.ring();
#pragma unroll 1
    for (int block = 0; block < kBlocks; ++block, at.advance()) {
      ring.wait_until_free(at);
      if (elect_one()) {
        ring.loaded(at.stage).arrive_expecting(kBlockBytes);
        Tile::template for_each_box<kSide>(top, 0, block, [&](int offset, int along, int line) {
          load_box(ring.buffer(at.stage) + offset, map, along, line, batch, ring.loaded(at.stage));
        });
      }
    }
  }

  TRIMAT_INLINE void send(const Run& run) {
    const Product& p = args.engine.product;
    shared.ring().wait_until_free(at);
    if (elect_one()) shared.post(at.stage, run);
    if (!run.count()) {
      if (elect_one()) shared.ring().loaded(at.stage).arrive();
      return at.advance();
    }
    load<TileA>(a, run.row, map_index(run.batch, p.a_strides));
    const MapIndex b_batch = map_index(run.batch, p.b_strides);
#pragma unroll 1
    for (int tile = run.computed.begin; tile < run.computed.end; ++tile)
      load<TileB>(b, tile * kSide, b_batch);
    if (p.triangular_result() && !p.fills) prefetch_cut_sectors(p, run);
  }

  // This may overlap the previous kernel: if that writes the operands still, L2 holds what it wrote.
  TRIMAT_INLINE void prefetch_start(const Run& run) const {
    const Product& p = args.engine.product;
    if (!args.engine.early_blocks || !run.count() || !elect_one()) return;
    prefetch_operand<TileA>(a, run.row, map_index(run.batch, p.a_strides));
#pragma unroll 1
    for (int i = 0; i < min(run.count(), args.engine.early_blocks); ++i)
      prefetch_operand<TileB>(b, (run.computed.begin + i) * kSide, map_index(run.batch, p.b_strides));
  }

  // Finding a run takes as long as a tile does, so each lane looks at another tile.
  TRIMAT_INLINE void produce() {
#pragma unroll 1
    for (uint32 first = 0; first < args.block_tiles; first += 32) {
      Run own{};
      uint32 starts = __ballot_sync(kAllLanes, find_run(args, first + lane_index(), own));
      if (first == 0) prefetch_start(own.of_lane(0)), wait_for_previous_kernel();
#pragma unroll 1
      for (; starts; starts &= starts - 1) send(own.of_lane(__ffs(starts) - 1));
    }
    send({{}, -1});
  }
};

// ---- Decomposing b, for 3xTF32

TRIMAT_INLINE void decompose_b(Shared shared, int warp) {
  constexpr int kPerBlock = kSide / 32;
  const Stages ring = shared.ring();
  Stages::Position at;
  int panel = warp;
  const auto pass_on = [&] {
    __syncwarp();
    if (elect_one()) ring.prepared(at.stage).arrive();
    at.advance();
  };
#pragma unroll 1
  for (;;) {
    ring.wait_until_loaded(at);
    const Run run = shared.posted(at.stage);
    pass_on();
    if (run.row < 0) return;
    if (!run.count()) continue;
#pragma unroll 1
    for (int block = 1 - kBlocks; block < run.count() * kBlocks; ++block) {
      ring.wait_until_loaded(at);
      if (block >= 0) {
#pragma unroll 1
        for (; panel < kPerBlock; panel += kDecomposingWarps) {
          const uint32 high = ring.buffer(at.stage) + panel * 32 * kLineBytes;
          decompose_panel<Config::kBKMajor, Config::kUnbiased>(high, high + kBlockBytes);
        }
        panel -= kPerBlock;
        publish_to_async();
      }
      pass_on();
    }
  }
}

// ---- Consumer

// A warp's 16 rows of a block of a, where no decomposition is needed.
struct WholeRows {
  uint32 fragments[TileA::kSteps][4];

  WholeRows() = default;
  TRIMAT_INLINE WholeRows(TileA a, int row) {
#pragma unroll
    for (int step = 0; step < TileA::kSteps; ++step)
      a.load_fragment<false>(fragments[step], row, step), pin(fragments[step]);
  }
};

template <class Rows>
struct Consumer {
  const ShortKArguments& args;
  Shared shared;
  int warp;
  Stages::Position at;
  Rows rows[kBlocks];
  uint32 stages[kBlocks];  // of the tile's b

  TRIMAT_INLINE void wait() const {
    k3xTF32 ? shared.ring().wait_until_prepared(at) : shared.ring().wait_until_loaded(at);
  }
  // Without the fence, the arrival overtakes loads that wait behind stores, and TMA overwrites what they
  // read.
  TRIMAT_INLINE void release() {
    publish_to_async();
    __syncwarp();
    shared.ring().release(at.stage), at.advance();
  }

  // Ping-pong. Left alone, the warpgroups multiply together, and then leave the tensor cores idle together.
  TRIMAT_INLINE void await_turn() const {
    if (k3xTF32) sync_threads(1 + warp / 4, 2 * kWarpgroup);
  }
  TRIMAT_INLINE void end_turn() const {
    if (k3xTF32) arrive_at<2 * kWarpgroup>(2 - warp / 4);
  }

  TRIMAT_INLINE void multiply(float (&x)[kCount], int pass) const {
    const auto b = [&](int block) {
      return shared.ring().buffer(stages[block]) + pass * kPassN * kLineBytes;
    };
    if constexpr (!k3xTF32) {
      begin_wgmma();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
        for (int step = 0; step < TileA::kSteps; ++step) {
          wgmma<In>(x, rows[block].fragments[step], SharedOperand<Config::kBKMajor>::at(b(block)).step(step),
                    block + step > 0);
        }
      }
      commit_wgmma();
      wait_for_wgmma<0>();
      pin(x);
    } else if constexpr (Config::kUnbiased) {
#pragma unroll
      for (float& sum : x) sum = 0;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        rows[block].add_to(x, b(block), b(block) + kBlockBytes, [] {});
        if (block == 0) end_turn();
      }
    } else {
      static_assert(!k3xTF32 || kBlocks <= 2, "each block has accumulators of its own");
      float products[kBlocks][kCount];
      begin_wgmma();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        rows[block].issue(products[block], b(block), b(block) + kBlockBytes);
      commit_wgmma();
      end_turn();
      wait_for_wgmma<0>();
#pragma unroll
      for (auto& product : products) pin(product);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        x[i] = (kBlocks == 1 ? products[0][i] : products[0][i] + products[kBlocks - 1][i]) * kUnscale;
    }
  }

  TRIMAT_INLINE void store(float (&x)[kCount], const Writer& writer, BatchIndex batch, int left) const {
    const Product& p = args.engine.product;
    const float alpha = float(p.alpha);
    const uint32 staging = shared.staging(warp);
    const bool is_inside = p.computed().band().covers(writer.top, left, kSlabRows, kPassN);
#pragma unroll
    for (float& sum : x) sum *= alpha;
    if (rarely(!is_inside)) fill_slab<Out>(x, p, writer.top, left);
    Writer::stage(x, staging);
    if (rarely(!is_inside)) return store_at_edge(writer, batch, left);
    if (!elect_one()) return;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) writer.send(staging + i * kPanelBytes, left + i * Writer::kCols);
    commit_stores();
  }

  TRIMAT_INLINE void store_at_edge(const Writer& writer, BatchIndex batch, int left) const {
    const Product& p = args.engine.product;
    const Region region = p.stored();
#pragma unroll 1
    for (int i = 0; i < kPanels; ++i, left += Writer::kCols) {
      const uint32 panel = shared.staging(warp) + i * kPanelBytes;
      if (region.band().covers(writer.top, left, kSlabRows, Writer::kCols)) {
        if (elect_one()) writer.send(panel, left), commit_stores();
      } else if (region.touches(writer.top, left, kSlabRows, Writer::kCols)) {
        writer.store_cut({panel}, left, static_cast<Out*>(p.d) + p.d_strides.start(batch), p.d_strides.row,
                         region, p.upper());
      }
    }
  }

  TRIMAT_INLINE void compute(const Run& run, const Writer& writer) {
    const Product& p = args.engine.product;
#pragma unroll
    for (Rows& block : rows)
      wait(), block = Rows(TileA{shared.ring().buffer(at.stage)}, kSlabRows * warp), release();
#pragma unroll 1
    for (int tile = run.computed.begin; tile < run.computed.end; ++tile) {
#pragma unroll
      for (uint32& stage : stages) wait(), stage = at.stage, at.advance();
#pragma unroll 1
      for (int pass = 0; pass < kSide / kPassN; ++pass) {
        const int left = tile * kSide + pass * kPassN;
        float slab[1][kCount];
        await_turn();
        multiply(slab[0], pass);
        if (pass == kSide / kPassN - 1) {
#pragma unroll
          for (uint32 stage : stages) shared.ring().release(stage);
        }
        if (k3xTF32 && rarely(has_suspects<true, false>(slab, p))) {
          Parked<float, kCount> parked;
          recompute_suspects<In, false, TileA::kBlockK>(slab, p, run.batch, writer.top, left, {0, kBlocks},
                                                        parked);
        }
        store(slab[0], writer, run.batch, left);
      }
    }
  }

  TRIMAT_INLINE void fill(const Run& run, const Writer& writer) const {
    if (!elect_one()) return;
    const auto fill_tiles = [&](int begin, int end) {
#pragma unroll 1
      for (int left = begin * kSide; left < end * kSide; left += Writer::kCols)
        writer.send(shared.filled_panel(), left);
    };
    fill_tiles(run.tiles.begin, run.computed.begin), fill_tiles(run.computed.end, run.tiles.end);
  }

  TRIMAT_INLINE void consume(const TensorMap& d) {
    const Product& p = args.engine.product;
    if (warp >= 4) end_turn();
#pragma unroll 1
    for (;;) {
      wait();
      const Run run = shared.posted(at.stage);
      if (run.row < 0) break;
      const Writer writer{d, map_index(run.batch, p.d_strides), run.row + kSlabRows * warp,
                          args.streams != 0};
      run.count() ? compute(run, writer) : release();
      if (p.fills) fill(run, writer);
    }
    if (warp < 4) await_turn();
    // Shared memory must outlive the stores that read it.
    if (elect_one()) commit_stores(), wait_for_stores<0>();
  }
};

}  // namespace trimat::sm90

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    trimat_sm90_short_k(const __grid_constant__ trimat::sm90::ShortKArguments args,
                        const __grid_constant__ trimat::sm90::TensorMap a,
                        const __grid_constant__ trimat::sm90::TensorMap b,
                        const __grid_constant__ trimat::sm90::TensorMap d) {
  using namespace trimat;
  using namespace trimat::sm90;
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{shared_address(memory)};
  const int warp = warp_index();

  let_next_kernel_start();
  if (threadIdx.x < Config::kStages) {
    shared.ring().init(threadIdx.x, kDecomposingWarps, kConsumerWarps);
    publish_barrier_inits();
  }
  if (threadIdx.x == 32) prefetch(a), prefetch(b), prefetch(d);
  if (args.engine.product.fills && threadIdx.x < kPanelBytes / kVectorBytes) {
    const FilledRows<Out, kLineBytes> filled{convert<Out>(args.engine.product.fill)};
    store_shared(shared.filled_panel() + threadIdx.x * kVectorBytes, filled.vector(0, 0));
    publish_to_async();
  }
  __syncthreads();
  if (warp < kConsumerWarps) {
    if constexpr (k3xTF32) take_registers<216>();
    wait_for_previous_kernel();
    Consumer<Either<k3xTF32, DecomposedRows<TileA, Config::kUnbiased>, WholeRows>>{args, shared, warp}
        .consume(d);
  } else {
    if constexpr (k3xTF32) give_up_registers<72>();
    if (warp == kConsumerWarps)
      Producer{args, shared, a, b}.produce();
    else if constexpr (k3xTF32)
      decompose_b(shared, warp - kConsumerWarps - 1);
  }
}
