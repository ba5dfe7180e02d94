// Attention's backward pass on Hopper: see backward_warp.cuh. Blocks are persistent. One thread of warpgroup
// 0 fetches tiles by TMA, and each of the other two warpgroups has 64 of the own rows. In its turn, a
// consumer adds up the step before and starts the scores and slopes of the next.
#include "arch/dependent_launch.cuh"
#include "arch/wgmma.cuh"
#include "attention/backward_warp.cuh"
#include "attention/sm90_roles.cuh"
#include "tile/operand_tile.cuh"
#include "tile/tensor_map.cuh"

namespace trimat::sm90 {

using Warp = BackwardWarp<Config>;
using Piece = Warp::Piece;
using Scores = Warp::Scores;
constexpr bool kOwnsQueries = Warp::kOwnsQueries, kHasSlopes = Warp::kHasSlopes, kHasGradV = Warp::kHasGradV;
constexpr int kPieces = Warp::kPieces, kOwn = Warp::kOwn, kStep = Warp::kStep, kWidth = Warp::kWidth;
constexpr int kOperandPanels = kPieces * Warp::kPanels;
constexpr int kConsumerWarps = 8, kThreads = 3 * kWarpgroup;
// Of a thread's registers, these hold tiles.
constexpr int kTileRegisters =
    (kHasSlopes + kHasGradV + Config::kOwnInRegisters) * kWidth / 2 + kStep * (1 + kPieces / 2);
// Two parts, and two sets of pieces, do not fit in registers at once.
constexpr bool kOneByOne = kPieces > 1 && kHasSlopes&& kHasGradV;
constexpr int kConsumerRegisters = kOneByOne ? 240 : kTileRegisters > 160 ? 232 : 224;
constexpr int kProducerRegisters = 3 * 168 - 2 * kConsumerRegisters;  // each thread starts with 168
constexpr int kRowPairBytes = (kOwnsQueries ? kOwn : kStep) / 2 * sizeof(RowPair);
static_assert(kOwn == kConsumerWarps * kSlabRows);

using OwnStream = TileStream<Piece, Config::kOwnStages, kOwn, 2 * kOperandPanels>;
using StepStream = TileStream<Piece, Config::kStages, kStep, 2 * kOperandPanels>;

// Every lane reads the RowPairs of a stage of queries, so every lane releases it. Else one does for its warp.
TRIMAT_INLINE int releasers(bool of_queries) { return kConsumerWarps * (of_queries ? 32 : 1); }

template <bool kOfQueries, class Stream>
TRIMAT_INLINE void release_stage(Stream& stream) {
  if (!kOfQueries) return stream.release();
  stream.ring.consumed(stream.at.stage).arrive();
  stream.at.advance();
}

struct Pipeline {
  static constexpr int kStagingBytes = LineWriter<Warp::Out>::kStagingBytes;

  OwnStream own;
  StepStream steps;
  const char* memory;
  uint32 first_staging;

  // The whole block must call.
  TRIMAT_INLINE explicit Pipeline(const char* memory) : memory(memory) {
    own.ring.buffers = (shared_address(memory) + 1023) & ~1023u;
    steps.ring.buffers = own.ring.buffers + own.ring.kBytes;
    first_staging = steps.ring.buffers + steps.ring.kBytes;
    own.ring.barriers = rows_address(kOwnsQueries ? Config::kOwnStages : Config::kStages);
    steps.ring.barriers = own.ring.barriers + own.ring.kBarrierBytes;
    if (threadIdx.x == 0) {
      own.init(32, releasers(kOwnsQueries)), steps.init(32, releasers(!kOwnsQueries));
      publish_barrier_inits();
    }
    __syncthreads();
    if (Warp::kIsFirstPass) wait_for_previous_kernel();
    if (!Warp::kIsLastPass) let_next_kernel_start();
  }

  TRIMAT_INLINE uint32 staging(int warp) const { return first_staging + warp * kStagingBytes; }

  // Each stage of queries has its RowPairs.
  TRIMAT_INLINE uint32 rows_address(int stage) const {
    return staging(kConsumerWarps) + stage * kRowPairBytes;
  }
  TRIMAT_INLINE uint32 rows_address() const {
    return rows_address(kOwnsQueries ? own.at.stage : steps.at.stage);
  }
  TRIMAT_INLINE const RowPair* rows() const {
    return reinterpret_cast<const RowPair*>(memory + (rows_address() - shared_address(memory)));
  }
};

template <class Work>
TRIMAT_INLINE void for_each_own_tile(const Backward& g, Work work) {
  const Attention& p = g.forward;
  const auto of_tile = [&](BatchIndex batch, int index) { work(BatchTile{batch, index}); };
  if constexpr (kOwnsQueries) {
    Warp::Visible{p}.for_each_query_tile(blockIdx.x, gridDim.x, of_tile);
  } else {
    Warp::Visible{p}.for_each_key_tile(g.summed_heads, blockIdx.x, gridDim.x, of_tile);
  }
}

TRIMAT_INLINE bool clears_rows(const Attention& p) { return !kOwnsQueries || Warp::Visible{p}.may_hide(); }

struct Maps {
  const TensorMap &q, &grad_out, &k, &v;
};

// Starts the loads of a stage of queries, whose RowPairs go to `rows`, or of keys.
template <bool kOfQueries, class Stream>
TRIMAT_INLINE void fetch(const Backward& g, Maps maps, Stream& stream, uint32 rows, BatchIndex batch,
                         int row) {
  const MapIndex of_first = map_index(batch, g.packed_strides[kOfQueries ? kPackedQ : kPackedK]);
  const MapIndex of_second = map_index(batch, g.packed_strides[kOfQueries ? kPackedGradOut : kPackedV]);
  const Barrier loaded = stream.ring.loaded(stream.at.stage);
  stream.ring.wait_until_free(stream.at);
  loaded.arrive_expecting(Stream::kTileBytes + kOfQueries * kRowPairBytes);
#pragma unroll 1
  for (int i = 0; i < kOperandPanels; ++i) {
    const int col = i * Warp::kPanel;
    load_box(stream.panel(i), kOfQueries ? maps.q : maps.k, col, row, of_first, loaded);
    load_box(stream.panel(kOperandPanels + i), kOfQueries ? maps.grad_out : maps.v, col, row, of_second,
             loaded);
  }
  if (kOfQueries) load_bytes(rows, g.rows_of(batch) + row / 2, kRowPairBytes, loaded);
  stream.at.advance();
}

TRIMAT_INLINE void produce(const Backward& g, Pipeline& pipeline, Maps maps) {
  for_each_own_tile(g, [&](BatchTile tile) {
    Warp::Walk walk(g, tile);
    // The first step need not wait for the own tile before to be done with.
    for (bool is_first = true;; is_first = false, walk.advance()) {
      fetch<!kOwnsQueries>(g, maps, pipeline.steps, pipeline.rows_address(), walk.batch, walk.first_row());
      if (is_first)
        fetch<kOwnsQueries>(g, maps, pipeline.own, pipeline.rows_address(), tile.batch, tile.index * kOwn);
      if (walk.is_last()) break;
    }
  });
  // Whatever waits for this pass then waits for the earlier ones too.
  if (!Warp::kIsFirstPass) wait_for_previous_kernel();
}

// Keys past the last query's diagonal lie outside their tensor maps, and arrive as zeros.
TRIMAT_INLINE void clear_hidden_rows(const Backward& g, Pipeline& pipeline) {
  const Attention& p = g.forward;
  for_each_own_tile(g, [&](BatchTile tile) {
    for (Warp::Walk walk(g, tile);; walk.advance()) {
      uint32 hidden = 0;
      if (!kOwnsQueries) pipeline.steps.wait();
#pragma unroll
      for (int i = 0; i < kStep / 32; ++i) {
        const int row = 32 * i + lane_index(), key = walk.first_row() + row;
        hidden |= uint32(kOwnsQueries ? key < p.keys && Warp::Visible{p, walk.batch}.hides(key)
                                      : Warp::sees_no_key(pipeline.rows(), row))
                  << i;
      }
      if (kOwnsQueries) pipeline.steps.wait();
      clear_rows(pipeline.steps, hidden);
      if (walk.is_last()) break;
    }
  });
}

// A consumer's own rows. From registers, they leave the bandwidth of shared memory to the steps.
struct OwnRows {
  static constexpr bool kInRegisters = Config::kOwnInRegisters;
  static_assert(!kInRegisters || kPieces == 1);

  OwnStream& stream;
  int warp;
  uint32 registers[2][kWidth / kPieceStep][4];

  TRIMAT_INLINE void acquire() {
    if (kInRegisters) load_registers();
  }

  TRIMAT_INLINE void load_registers() {
#pragma unroll
    for (int operand = 0; operand < 1 + kHasSlopes; ++operand) {
#pragma unroll
      for (int step = 0; step < kWidth / kPieceStep; ++step) {
        const OperandTile<Piece, true, HopperSwizzle> panel{
            stream.panel(operand * kOperandPanels + step / 4)};
        panel.load_fragment<false>(registers[operand][step], warp * kSlabRows, step % 4);
        pin(registers[operand][step]);
      }
    }
    publish_to_async();
    __syncwarp();
    release_stage<kOwnsQueries>(stream);
  }

  TRIMAT_INLINE void release() {
    if (!kInRegisters) release_stage<kOwnsQueries>(stream);
  }

  // Starts product = own @ step.mT for one of the two operands, as one group of wgmma.
  TRIMAT_INLINE void multiply(Scores& product, int operand, const StepStream& steps) const {
    const auto first_b = SharedOperand<true>::at(steps.panel(operand * kOperandPanels));
    // The shuffle keeps the compiler from holding every step's descriptor in registers from tile to tile.
    const auto first_a = SharedOperand<true>::at(
        __shfl_sync(kAllLanes, stream.panel(operand * kOperandPanels) + warp / 4 * 64 * kLineBytes, 0));
    begin_wgmma();
    // The terms come in the order of the forward pass, so that the top score is the same.
    for_each_term<kPieces>([&](int query_piece, int key_piece, bool first) {
      const int own_piece = kOwnsQueries ? query_piece : key_piece;
      const int step_piece = kOwnsQueries ? key_piece : query_piece;
#pragma unroll
      for (int step = 0; step < kWidth / kPieceStep; ++step) {
        // A line holds four steps, so a panel further on is four steps for each of its lines.
        const auto a = first_a.step((own_piece * Warp::kPanels + step / 4) * kOwn * 4 + step % 4);
        const auto b = first_b.step((step_piece * Warp::kPanels + step / 4) * kStep * 4 + step % 4);
        if constexpr (kInRegisters) {
          wgmma<Piece>(product.x, registers[operand][step], b, !first || step);
        } else {
          wgmma<Piece>(product.x, a, b, !first || step);
        }
      }
    });
    commit_wgmma();
  }
};

struct Sum : WeightedSum<Warp::Gradient, Piece, kPieces, kStep, Warp::kPanels> {
  TRIMAT_INLINE void finish(Warp::Gradient& part) {
    pin(kPieces == 1 ? total.x : part.x);
    if (kPieces > 1) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) total.x[i] += part.x[i];
      pin(total.x);
    }
  }
};

struct Sums {
  Sum of_first, of_second;
  Scores undecomposed;

  TRIMAT_INLINE void set_weights(const Scores& slopes, const Scores& probabilities) {
    if (kHasSlopes) of_first.set_weights(slopes);
    if (kHasGradV && !kOneByOne) of_second.set_weights(probabilities);
    if (kOneByOne) undecomposed = probabilities;
  }

  // Adds a step. `meanwhile` starts kOthers more groups of wgmma, which are left running.
  template <int kOthers, class Meanwhile>
  TRIMAT_INLINE void add(const StepStream& step, Meanwhile meanwhile) {
    Warp::Gradient part{};
    if (kHasSlopes) of_first.start(part, step.panel(0));
    if (kOneByOne) {
      pin(undecomposed.x);
      of_second.set_weights(undecomposed);
      wait_for_wgmma<0>();
      of_first.finish(part);
    }
    if (kHasGradV) of_second.start(part, step.panel(kOperandPanels));
    meanwhile();
    wait_for_wgmma<kOthers>();
    if (kHasSlopes && !kOneByOne) of_first.finish(part);
    if (kHasGradV) of_second.finish(part);
  }
};

// As in sm90_pipeline.cuh.
__device__ __noinline__ void repair(const Backward& g, int warp) {
  for_each_own_tile(g, [&](BatchTile tile) { Warp::repair(g, tile, warp); });
}

TRIMAT_INLINE void consume(const Backward& g, Pipeline& pipeline, int index) {
  const PingPong<true> turns{index / 4};
  StepStream& steps = pipeline.steps;
  FiniteCheck<float> check;
  turns.begin();
  for_each_own_tile(g, [&](BatchTile tile) {
    Warp::Walk walk(g, tile);
    pipeline.own.wait();
    Warp warp(g, tile, index, pipeline.rows());
    OwnRows own{pipeline.own, index};
    Sums sums;
    Warp::Carry carry;
    const auto wait_for_step = [&] {
      steps.wait();
      if (clears_rows(g.forward)) steps.wait_until_prepared();
    };
    // The scores are under way.
    const auto weigh = [&](Scores& scores, auto once_started) {
      Scores slopes;
      if (kHasSlopes) own.multiply(slopes, 1, steps);
      once_started();
      wait_for_wgmma<kHasSlopes>();
      pin(scores.x);
      warp.weigh_scores(scores, walk.first_row(), pipeline.rows());
      pin(scores.x);
      wait_for_wgmma<0>();
      if (kHasSlopes) pin(slopes.x);
      warp.weigh_slopes(slopes, scores, walk.first_row(), pipeline.rows());
      warp.fit_to_float16(slopes, sums.of_first.total);
      sums.set_weights(slopes, scores);
      __syncwarp();
    };

    own.acquire();
    bool is_first_run = true;
    const auto end_run = [&] {
      if (!is_first_run) warp.add_carry(carry, sums.of_first.total, sums.of_second.total);
      warp.park(carry, sums.of_first.total, sums.of_second.total);
      is_first_run = false;
    };
    // A turn is a run, which keeps the inner loop as tight as it can be. float32 lacks the registers for
    // that.
    for (;; walk.advance()) {
      wait_for_step();
      Scores first_scores;
      own.multiply(first_scores, 0, steps);
      weigh(first_scores, [] {});
      while (!(kPieces > 1 ? walk.is_last() : Warp::ends_run(walk))) {
        StepStream before = steps;
        walk.advance(), steps.at.advance();
        wait_for_step();
        turns.wait();
        Scores scores;
        sums.add<1>(before, [&] { own.multiply(scores, 0, steps); });
        release_stage<!kOwnsQueries>(before);
        if (kPieces > 1 && Warp::ends_run(walk) && !walk.is_last()) end_run();
        weigh(scores, [&] { turns.pass(); });
      }
      if (kPieces > 1 || __builtin_expect(walk.is_last(), 1)) break;
      sums.add<0>(steps, [] {});
      release_stage<!kOwnsQueries>(steps);
      end_run();
    }
    own.release();
    // Before the last product, so that nothing keeps the store's preparation from overlapping it.
    if (__builtin_expect(!is_first_run, 0)) {
      warp.add_carry(carry, sums.of_first.total, sums.of_second.total);
      if (kHasSlopes) pin(sums.of_first.total.x);
      if (kHasGradV) pin(sums.of_second.total.x);
    }
    sums.add<0>(steps, [] {});
    release_stage<!kOwnsQueries>(steps);
    warp.store(sums.of_first.total, sums.of_second.total, pipeline.staging(index), check);
  });
  turns.end();
  if (check.fails()) repair(g, index);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    trimat_attention_backward_sm90(const __grid_constant__ Backward g,
                                   const __grid_constant__ TensorMap q_map,
                                   const __grid_constant__ TensorMap grad_out_map,
                                   const __grid_constant__ TensorMap k_map,
                                   const __grid_constant__ TensorMap v_map) {
  extern __shared__ __align__(128) char memory[];
  Pipeline pipeline(memory);

  if (warp_index() < 4) {
    give_up_registers<kProducerRegisters>();
    if (warp_index() == 0) {
      if (elect_one()) produce(g, pipeline, {q_map, grad_out_map, k_map, v_map});
    } else if (warp_index() == 1 && clears_rows(g.forward)) {
      clear_hidden_rows(g, pipeline);
    }
  } else {
    take_registers<kConsumerRegisters>();
    consume(g, pipeline, warp_index() - 4);
  }
}

}  // namespace trimat::sm90
