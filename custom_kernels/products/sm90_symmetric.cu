// d = alpha * (a @ b + addend * a) + diagonal * I in 16 bits, on the Hopper engine's pipeline, for matrices
// that make d symmetric. Its lower triangle is computed and stored to both sides.
//
// Beyond the engine, it takes the addend from the blocks of a as they pass through shared memory, and each
// consumer multiplies only up to the diagonal, which saves power where the card runs at its limit.
#include "arch/wgmma.cuh"
#include "products/sm90_pipeline.cuh"
#include "tile/box_writer.cuh"

namespace trimat::sm90 {

using In = Config::In;
using Pipeline = ProductPipeline<Config>;
using TileA = Pipeline::TileA;
using Boxes = BoxWriter<In, Config::kStagingBytes / kChunkBytes>;
constexpr int kSide = 64;  // of a square of the result, and of a consumer's part of a block of a
constexpr int kPerSquare = Boxes::kCount, kSquares = Config::kTileN / kSide;
static_assert(Pipeline::kBlockK == kSide && Boxes::kSide == kSide &&
              Pipeline::kBlockM == kSide * Config::kConsumers);

struct SymmetricArguments {
  EngineArguments engine;
  float addend, diagonal;
};

// A consumer's rows of a tile, up to the diagonal.
struct Strip {
  MapIndex batch;
  int row, col, squares;
};

struct Consumer {
  const SymmetricArguments& args;
  Pipeline pipeline;
  int index;
  Boxes boxes;
  Pipeline::Position at;

  TRIMAT_INLINE int blocks() const { return ceil_div(args.engine.product.k, kSide); }

  template <int kCount>
  TRIMAT_INLINE void run(const Strip& strip) {
    if constexpr (kCount == 0) {
      pipeline.skip(at, blocks());
    } else if (strip.squares < kCount) {
      run<kCount - 1>(strip);
    } else {
      float sums[kCount * kPerSquare] = {};
      multiply(sums, strip.col / kSide);
      write(sums, strip);
    }
  }

  TRIMAT_INLINE TileA own_rows(uint32 stage) const {
    return TileA{pipeline.a_of(stage)}.from_row(kSide * index);
  }

  template <int kAll>
  TRIMAT_INLINE void multiply(float (&sums)[kAll], int first_square) {
    int block = 0;
    uint32 previous = 0;
    const auto multiply_until = [&](int end) {
#pragma unroll 1
      do {
        const auto a = SharedOperand<Config::kAKMajor>::at(own_rows(at.stage).address);
        const auto b = SharedOperand<Config::kBKMajor>::at(pipeline.b_of(at.stage));
        pipeline.ring().wait_until_loaded(at);
        begin_wgmma();
#pragma unroll
        for (int step = 0; step < TileA::kSteps; ++step) wgmma<In>(sums, a.step(step), b.step(step), true);
        commit_wgmma();
        wait_for_wgmma<1>();
        if (block > 0) pipeline.ring().release(previous);
        previous = at.stage;
        at.advance();
      } while (++block < end);
      wait_for_wgmma<0>();
      pin(sums);
    };
#pragma unroll
    for (int square = 0; Config::kAdds && square < kAll / kPerSquare; ++square) {
      multiply_until(first_square + square + 1);
      add_block(sums + square * kPerSquare, own_rows(previous));
      pin(sums);
    }
    if (block < blocks()) multiply_until(blocks());
    pipeline.ring().release(previous);
  }

  // A fragment of a is laid out as the sums are.
  TRIMAT_INLINE void add_block(float* sums, TileA tile) const {
#pragma unroll
    for (int step = 0; step < TileA::kSteps; ++step) {
      uint32 pairs[4];
      tile.load_fragment<false>(pairs, 16 * boxes.warp, step);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // Written in C++, the sums would move to other registers, and ptxas would serialise the products.
        const float x = convert<float>(In{uint16(pairs[i / 2] >> i % 2 * 16)});
        asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(sums[8 * step + i]) : "f"(args.addend), "f"(x));
      }
    }
    __syncwarp();
  }

  template <int kAll>
  TRIMAT_INLINE void write(const float (&sums)[kAll], const Strip& strip) {
    const float alpha = args.engine.product.alpha;
#pragma unroll
    for (int square = 0; square < kAll / kPerSquare; ++square) {
      const int col = strip.col + square * kSide;
      float x[kPerSquare];
      take_scaled(x, sums, square, alpha);
      if (square + 1 == kAll / kPerSquare && col == strip.row) {
        stage_mirrored(x);
      } else {
        boxes.stage_transposed(x);
        boxes.send<true>(strip.batch, col, strip.row);
        boxes.stage(x, threadIdx.x % 32);
      }
      boxes.send<false>(strip.batch, strip.row, col);
    }
  }

  TRIMAT_INLINE void stage_mirrored(const float (&x)[kPerSquare]) const {
    for_each_in_slab<kPerSquare>(16 * boxes.warp, 0, [&](int i, int row, int col) {
      const In value = convert<In>(row == col ? x[i] + args.diagonal : x[i]);
      store_shared_if(col <= row, boxes.chunk_address() + HopperSwizzle::offset(row, 2 * col), value);
      store_shared_if(col < row, boxes.chunk_address() + HopperSwizzle::offset(col, 2 * row), value);
    });
  }
};

TRIMAT_INLINE void consume(const SymmetricArguments& args, Pipeline pipeline, const TensorMap& d, int index,
                           int warp) {
  const Product& p = args.engine.product;
  const auto plan = [&](const Job& job, Range) {
    const int row = Pipeline::block_row(job) + kSide * index;
    const int squares = row < p.m ? min((row - job.col) / kSide + 1, kSquares) : 0;
    return Strip{map_index(job.batch, p.d_strides), row, job.col, squares};
  };
  Consumer consumer{args, pipeline, index, {d, pipeline.staging(index), 1 + index, warp}};
  Pipeline::for_each_job(args.engine, plan, [&](const Strip& strip) { consumer.run<kSquares>(strip); });
  consumer.boxes.drain();
}

}  // namespace trimat::sm90

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSM)
    trimat_sm90_symmetric(const __grid_constant__ trimat::sm90::SymmetricArguments args,
                          const __grid_constant__ trimat::sm90::TensorMap a,
                          const __grid_constant__ trimat::sm90::TensorMap b,
                          const __grid_constant__ trimat::sm90::TensorMap d) {
  using namespace trimat;
  using namespace trimat::sm90;
  if (threadIdx.x == 64) prefetch(d);
  const Pipeline pipeline = Pipeline::start_block(a, b);
  const int warpgroup = warp_index() / 4, warp = warp_index() % 4;
  if (warpgroup == 0) {
    pipeline.produce_or_fill<kSide, kSide>(args.engine, a, b, warp);
  } else {
    take_registers<Config::kConsumerRegisters>();
    consume(args, pipeline, d, warpgroup - 1, warp);
  }
}
