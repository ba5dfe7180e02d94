// A large result of a short sum, such as causal scores. It is bound by its stores, and memory is slow
// to turn from writing to reading. So the card hands out one tile at a time, in order, which keeps all
// SMs at the same place, and the operands are brought to L2 in a few bursts just ahead of them.
#include "arch/dependent_launch.cuh"
#include "products/epilogue.cuh"
#include "products/recompute.cuh"
#include "tile/row_writer.cuh"
#include "tile/tf32x3.cuh"
#include "tile/tensor_map.cuh"

namespace trimat::sm90 {

struct ScoresArguments {
  EngineArguments engine;
  int streams;            // the result is too large for L2
  uint32 burst_matrices;  // whose operands come in one burst
  uint32 burst_askers;    // blocks that share the asking, or 0
  uint32 burst_lead;      // blocks between the first asker and the first that needs the operands
};

using In = Config::In;
using Out = Config::Out;
using TileA = OperandTile<In, Config::kAKMajor, HopperSwizzle>;
using TileB = OperandTile<In, Config::kBKMajor, HopperSwizzle>;
using Staged = StagedRows<Out, Config::kRowBytes, AmpereSwizzle>;

// The schedule counts squares of kTileN, and a block takes kTileM of their rows. A warpgroup multiplies
// 64 rows by kPassN columns at a time.
constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kPassN = Config::kPassN,
              kBlockK = TileA::kBlockK;
constexpr int kStrips = kTileN / kTileM, kPasses = kTileN / kPassN, kWarps = kTileM / 16;
constexpr bool k3xTF32 = Config::k3xTF32;
constexpr int kABytes = kTileM * kLineBytes, kPassBytes = kPassN * kLineBytes, kBBytes = kPasses * kPassBytes;
constexpr int kWarpBytes = 16 * Config::kRowBytes, kBlockBytes = kABytes + kBBytes * (k3xTF32 ? 2 : 1);
static_assert(kBlockBytes == Config::kBlockBytes && kPassN / 2 % Staged::kCount == 0);

struct Shared {
  uint32 base;
  int blocks;  // of k, which are all held at once

  TRIMAT_INLINE uint32 staging(int warp) const { return base + warp * kWarpBytes; }
  TRIMAT_INLINE uint32 a(int block) const { return staging(kWarps) + block * kBlockBytes; }
  TRIMAT_INLINE uint32 b(int block, int pass) const { return a(block) + kABytes + pass * kPassBytes; }
  TRIMAT_INLINE Barrier loaded() const { return {a(blocks)}; }
};

struct BlockTile {
  BatchIndex batch;
  int row, col;
  uint32 passes;  // a bit for each that reaches into the triangle

  static TRIMAT_INLINE BlockTile of_block(const EngineArguments& args) {
    const Job job = args.schedule.row_by_row<kTileN>(args.product, blockIdx.x / kStrips);
    BlockTile tile{job.batch, job.row + int(blockIdx.x % kStrips) * kTileM, job.col};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      tile.passes |= args.product.computed().touches(tile.row, tile.col + pass * kPassN, kTileM, kPassN)
                     << pass;
    }
    return tile;
  }
};

// ---- Reading

TRIMAT_INLINE void load(const Product& p, Shared shared, const BlockTile& tile, const TensorMap& a,
                        const TensorMap& b) {
  const MapIndex a_batch = map_index(tile.batch, p.a_strides), b_batch = map_index(tile.batch, p.b_strides);
  shared.loaded().arrive_expecting(shared.blocks * (kABytes + __popc(tile.passes) * kPassBytes));
#pragma unroll 1
  for (int block = 0; block < shared.blocks; ++block) {
    TileA::for_each_box<kTileM>(tile.row, 0, block, [&](int offset, int along, int line) {
      load_box(shared.a(block) + offset, a, along, line, a_batch, shared.loaded());
    });
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (!(tile.passes >> pass & 1)) continue;
      TileB::for_each_box<kPassN>(tile.col, pass * kPassN, block, [&](int offset, int along, int line) {
        load_box(shared.b(block, 0) + offset, b, along, line, b_batch, shared.loaded());
      });
    }
  }
}

// One asker's share of a burst. It takes the same rows of all matrices, which lie together in packed heads.
TRIMAT_INLINE void ask_for_burst(const ScoresArguments& args, uint32 burst, uint32 asker, int blocks,
                                 const TensorMap& a, const TensorMap& b) {
  const Product& p = args.engine.product;
  const uint32 first = burst * args.burst_matrices, end = min(first + args.burst_matrices, p.batch_count());
  const int a_pieces = ceil_div(p.m, kTileM), pieces = a_pieces + ceil_div(p.n, kPassN);
#pragma unroll 1
  for (uint32 matrix = first + threadIdx.x % 32; matrix < end; matrix += 32) {
    const BatchIndex batch = BatchIndex::of(matrix, p.batch);
    const MapIndex a_batch = map_index(batch, p.a_strides), b_batch = map_index(batch, p.b_strides);
#pragma unroll 1
    for (int piece = asker; piece < pieces; piece += args.burst_askers) {
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        if (piece < a_pieces) {
          TileA::for_each_box<kTileM>(piece * kTileM, 0, block, [&](int, int along, int line) {
            prefetch_box(a, along, line, a_batch);
          });
        } else {
          TileB::for_each_box<kPassN>((piece - a_pieces) * kPassN, 0, block, [&](int, int along, int line) {
            prefetch_box(b, along, line, b_batch);
          });
        }
      }
    }
  }
}

// The first burst may overlap the previous kernel: if that writes the operands still, L2 holds what it wrote.
TRIMAT_INLINE void ask_for_operands(const ScoresArguments& args, int blocks, const TensorMap& a,
                                    const TensorMap& b) {
  if (!args.burst_askers) return;
  const uint32 period = args.burst_matrices * args.engine.schedule.per_matrix * kStrips;
  const uint32 position = blockIdx.x < args.burst_askers ? blockIdx.x : blockIdx.x + args.burst_lead;
  if (position % period < args.burst_askers)
    ask_for_burst(args, position / period, position % period, blocks, a, b);
}

// Memory must complete a sector that the diagonal cuts. Fetched now, it does not hold up the stores.
TRIMAT_INLINE void prefetch_cut_sectors(const Product& p, const BlockTile& tile) {
  const int row = tile.row + threadIdx.x % kTileM,
            col = row + (p.upper() ? p.result_band().low : p.result_band().high);
  if (threadIdx.x >= kTileM && row < p.m && tile.col <= col && col < min(tile.col + kTileN, p.n)) {
    prefetch_sector(static_cast<Out*>(p.d) + p.d_strides.start(tile.batch) + row * p.d_strides.row + col);
  }
}

// ---- Multiplying

template <bool kUnbiased>
TRIMAT_INLINE void decompose_panels(Shared shared, uint32 passes, int warp) {
  constexpr int kPanels = kTileN / 32;
#pragma unroll 1
  for (int i = warp; i < shared.blocks * kPanels; i += kWarps) {
    const uint32 panel = shared.b(i / kPanels, 0) + i % kPanels * 32 * kLineBytes;
    if (passes >> (i % kPanels * 32 / kPassN) & 1)
      decompose_panel<Config::kBKMajor, kUnbiased>(panel, panel + kBBytes);
  }
}

TRIMAT_INLINE void decompose_b(Shared shared, uint32 passes, int warp, bool unbiased) {
  unbiased ? decompose_panels<true>(shared, passes, warp) : decompose_panels<false>(shared, passes, warp);
  publish_to_async();
  __syncthreads();
}

template <bool kUnbiased, int kCount>
TRIMAT_INLINE void multiply(float (&sums)[kCount], Shared shared, int pass, int warp) {
#pragma unroll 1
  for (int block = 0; block < shared.blocks; ++block) {
    const TileA rows = TileA{shared.a(block)}.from_row(warp / 4 * 64);
    if constexpr (k3xTF32) {
      DecomposedRows<TileA, kUnbiased>(rows, warp % 4 * 16)
          .add_to(sums, shared.b(block, pass), shared.b(block, pass) + kBBytes, [] {});
    } else {
      const auto a = SharedOperand<Config::kAKMajor>::at(rows.address);
      const auto b = SharedOperand<Config::kBKMajor>::at(shared.b(block, pass));
      pin(sums);
      begin_wgmma();
#pragma unroll
      for (int step = 0; step < TileA::kSteps; ++step) wgmma<In>(sums, a.step(step), b.step(step), true);
      commit_wgmma();
      wait_for_wgmma<0>();
      pin(sums);
    }
  }
}

// ---- Writing

TRIMAT_INLINE void finish(float (&x)[kPassN / 2], const Product& p, int row, int col) {
  const float alpha = float(p.alpha);
#pragma unroll
  for (int i = 0; i < kPassN / 2; ++i) x[i] *= alpha;
  fill_slab<Out>(x, p, row, col);
}

TRIMAT_INLINE void multiply_and_store(const ScoresArguments& args, Shared shared, const BlockTile& tile,
                                      int warp) {
  const Product& p = args.engine.product;
  const int row = tile.row + 16 * warp;
  const RowWriter<Out> writer{static_cast<Out*>(p.d) + p.d_strides.start(tile.batch), p.d_strides.row,
                              p.stored(), args.engine.output.vectors != 0, args.streams != 0};
  const Staged staged{shared.staging(warp)};
  if (!tile.passes) {
    constexpr int kCols = kTileN * sizeof(Out) < 512 ? kTileN : 512 / sizeof(Out);
#pragma unroll 1
    for (int col = 0; col < kTileN; col += kCols)
      writer.store(FilledRows<Out, kCols * sizeof(Out)>{convert<Out>(p.fill)}, row, tile.col + col);
    return;
  }
#pragma unroll 1
  for (int pass = 0; pass < kPasses; ++pass) {
    const int left = tile.col + pass * kPassN;
    if (!p.fills && !writer.region.touches(tile.row + warp / 4 * 64, left, 64, kPassN)) continue;
    float slab[1][kPassN / 2] = {}, (&x)[kPassN / 2] = slab[0];
    if (p.computed().touches(tile.row + warp / 4 * 64, left, 64, kPassN))
      k3xTF32&& args.engine.unbiased ? multiply<k3xTF32>(x, shared, pass, warp)
                                     : multiply<false>(x, shared, pass, warp);
    if (k3xTF32 && has_suspects<true, false>(slab, p)) {
      Parked<float, kPassN / 2> parked;
      recompute_suspects<In, false, kBlockK>(slab, p, tile.batch, row, left, {0, shared.blocks}, parked);
    }
    finish(x, p, row, left);
#pragma unroll
    for (int i = 0; i < kPassN / 2; i += Staged::kCount) {
      staged.stage(x + i, opaque(threadIdx.x) % 32);
      __syncwarp();
      writer.store(staged, row, left + 2 * i);
      __syncwarp();
    }
  }
}

}  // namespace trimat::sm90

extern "C" __global__ void __launch_bounds__(2 * Config::kTileM, Config::kBlocksPerSM)
    trimat_sm90_scores(const __grid_constant__ trimat::sm90::ScoresArguments args,
                       const __grid_constant__ trimat::sm90::TensorMap a,
                       const __grid_constant__ trimat::sm90::TensorMap b) {
  using namespace trimat;
  using namespace trimat::sm90;
  extern __shared__ __align__(1024) char memory[];
  const Product& p = args.engine.product;
  const Shared shared{shared_address(memory), ceil_div(p.k, kBlockK)};
  const int warp = warp_index();

  let_next_kernel_start();
  if (blockIdx.x >= args.engine.schedule.jobs * kStrips) return wait_for_previous_kernel();
  if (threadIdx.x == 0) {
    shared.loaded().init(1);
    publish_barrier_inits();
  }
  const BlockTile tile = BlockTile::of_block(args.engine);
  __syncthreads();
  if (warp == 1) ask_for_operands(args, shared.blocks, a, b);
  wait_for_previous_kernel();
  if (tile.passes) {
    if (warp == 0 && elect_one()) load(p, shared, tile, a, b);
    if (!p.fills && p.triangular_result()) prefetch_cut_sectors(p, tile);
    shared.loaded().wait(0);
    if constexpr (k3xTF32) decompose_b(shared, tile.passes, warp, args.engine.unbiased);
  }
  multiply_and_store(args, shared, tile, warp);
}
