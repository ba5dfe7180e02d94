// d = alpha * (a @ b + addend * a) + diagonal * I in 16 bits, on the Hopper engine's pipeline, for matrices
// that make d symmetric. Its lower triangle is computed and stored to both sides.
//
// Beyond the engine, it takes the addend from the blocks of a as they pass through shared memory, and each
// consumer multiplies only up to the diagonal, which saves power where the card runs at its limit. With
// kPacksDiagonal it saves jobs too: see Schedule::packed and Schedule::cyclic.
#include "products/sm90_lone_consumer.cuh"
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
  int guest, guest_corner;  // as `guest` and `col` of Schedule::packed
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
      multiply(sums, strip.col / kSide, strip.guest ? pipeline.a_of(0) : pipeline.b_of(0));
      write(sums, strip);
    }
  }

  // The first quarter of a tile on the diagonal, and a quarter of its guest, which came in place of b.
  TRIMAT_INLINE void run_with_guest(const Strip& strip) {
    const int down = strip.guest > 1 ? kSide : 0, across = strip.guest > 2 ? kSide : 0;
    float own[kPerSquare] = {}, guest[kPerSquare] = {};
    uint32 previous = 0;
#pragma unroll 1
    for (int block = 0; block < blocks(); ++block, at.advance()) {
      using Operand = SharedOperand<Config::kAKMajor>;
      const auto a = Operand::at(pipeline.a_of(at.stage)),
                 rows = Operand::at(pipeline.b_of(at.stage) + down * kLineBytes),
                 cols = Operand::at(pipeline.b_of(at.stage) + across * kLineBytes);
      pipeline.ring().wait_until_loaded(at);
      begin_wgmma();
#pragma unroll
      for (int step = 0; step < TileA::kSteps; ++step) {
        wgmma<In>(own, a.step(step), a.step(step), true);
        wgmma<In>(guest, rows.step(step), cols.step(step), true);
      }
      commit_wgmma();
      wait_for_wgmma<1>();
      if (block > 0) pipeline.ring().release(previous);
      previous = at.stage;
    }
    wait_for_wgmma<0>();
    pin(own), pin(guest);
    pipeline.ring().release(previous);
    write(own, strip);
    write(guest, {strip.batch, strip.guest_corner + down, strip.guest_corner + across});
  }

  // A tile of Schedule::cyclic. The rows of a and the columns of b are adjacent in a stage, so one wider
  // instruction also multiplies either of them by the nearer half of itself.
  template <int kGuest>
  TRIMAT_INLINE void run_alone(const Strip& strip) {
    constexpr bool kKMajor = Config::kAKMajor;
    constexpr bool kIsWide = kGuest == 1 || (kGuest == 2 && kKMajor);  // else it would start within a panel
    constexpr int kHalf = kPerSquare / 2, kFirst = kIsWide && kGuest == 2 ? kHalf : 0;
    const StagedOperand<Pipeline, kKMajor> a(pipeline.a_of(0)), b(pipeline.b_of(0)),
        half_of_a(pipeline.a_of(0) + kSide / 2 * (kKMajor ? kLineBytes : sizeof(In)));
    float sums[kPerSquare + kIsWide * kHalf], guest[kHalf];
    const uint32 last = multiply_alone(pipeline, at, blocks(), [&](uint32 stage, int step, bool adds) {
      const auto& rows = kGuest == 1 ? b : a;
      const auto& cols = kGuest == 1 ? a : kIsWide ? half_of_a : b;
      wgmma<In>(sums, rows.at(stage, step), cols.at(stage, step), adds);
      if constexpr (kGuest && !kIsWide) wgmma<In>(guest, a.at(stage, step), half_of_a.at(stage, step), adds);
    });
    wait_for_wgmma<0>();
    pin(sums);
    if constexpr (kGuest && !kIsWide) pin(guest);
    pipeline.ring().release(last);
    const int row = kGuest == 1 ? strip.col : strip.row, col = kGuest == 1 ? strip.row : strip.col;
    write(reinterpret_cast<float (&)[kPerSquare]>(sums[kFirst]), {strip.batch, row, col});
#pragma unroll
    for (int i = 0; kIsWide && i < kHalf; ++i) guest[i] = sums[(kFirst ? 0 : kPerSquare) + i];
    if constexpr (kGuest)
      write_half(guest, strip.batch, row + 16 * boxes.warp, row + (kGuest - 1) * kSide / 2);
  }

  template <int kCount>
  TRIMAT_INLINE void write_half(float (&sums)[kCount], MapIndex batch, int top, int left) const {
    const Product& p = args.engine.product;
    const float alpha = p.alpha;
    In* d = static_cast<In*>(p.d) + p.d_strides.start({batch.outer, batch.middle, batch.inner});
    for_each_in_slab<kCount>(top, left, [&](int i, int row, int col) {
      sums[i] *= alpha;
      if (row == col) sums[i] += args.diagonal;
      if (i % 2)
        store_if(row < p.m && col < p.n, d + row * p.d_strides.row + col - 1,
                 pack_pair<In>(sums[i - 1], sums[i]));
    });
  }

  TRIMAT_INLINE TileA own_rows(uint32 stage) const {
    return TileA{pipeline.a_of(stage)}.from_row(kSide * index);
  }

  template <int kAll>
  TRIMAT_INLINE void multiply(float (&sums)[kAll], int first_square, uint32 first_b) {
    int block = 0;
    uint32 previous = 0;
    const auto multiply_until = [&](int end) {
#pragma unroll 1
      do {
        const auto a = SharedOperand<Config::kAKMajor>::at(own_rows(at.stage).address);
        const auto b = SharedOperand<Config::kBKMajor>::at(first_b + at.stage * Pipeline::kStageBytes);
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
        stage_diagonal(x);
      } else {
        boxes.stage_transposed(x);
        boxes.send<true>(strip.batch, col, strip.row);
        boxes.stage(x, threadIdx.x % 32);
      }
      boxes.send<false>(strip.batch, strip.row, col);
    }
  }

  TRIMAT_INLINE void stage_diagonal(float (&x)[kPerSquare]) const {
    // Where b is a.mT, both halves are the same products in the same order.
    if constexpr (Config::kPacksDiagonal) {
      for_each_in_slab<kPerSquare>(16 * boxes.warp, 0, [&](int i, int row, int col) {
        if (row == col) x[i] += args.diagonal;
      });
      return boxes.stage(x, threadIdx.x % 32);
    }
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
    const int col = job.guest && !Pipeline::kIsLone ? job.row : job.col;
    const int squares = row < p.m ? min((row - col) / kSide + 1, kSquares) : 0;
    return Strip{map_index(job.batch, p.d_strides), row, col, squares, job.guest, job.col};
  };
  Consumer consumer{args, pipeline, index, {d, pipeline.staging(index), 1 + index, warp}};
  Pipeline::for_each_job(args.engine, plan, [&](const Strip& strip) {
    if constexpr (Pipeline::kIsLone)
      strip.guest == 1   ? consumer.run_alone<1>(strip)
      : strip.guest == 2 ? consumer.run_alone<2>(strip)
                         : consumer.run_alone<0>(strip);
    else if (Config::kPacksDiagonal && index == 0 && strip.guest % 4)
      consumer.run_with_guest(strip);
    else
      consumer.run<kSquares>(strip);
  });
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
