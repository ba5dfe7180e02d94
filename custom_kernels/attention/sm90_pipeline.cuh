// The warp-specialized pipeline of attention on Hopper. Blocks are persistent. One producer thread fetches
// tiles by TMA, and each of two consumer warpgroups multiplies them for 64 of a tile's 128 queries.
#pragma once
#include "arch/dependent_launch.cuh"
#include "arch/wgmma.cuh"
#include "attention/warp.cuh"
#include "tile/ring.cuh"
#include "tile/tensor_map.cuh"

namespace trimat::sm90 {

template <class Config>
struct AttentionPipeline {
  using Warp = AttentionWarp<Config>;
  using Piece = typename Warp::Piece;
  static constexpr int kPieces = Warp::kPieces, kQueryTile = Warp::kQueryTile, kKeyTile = Warp::kKeyTile;
  static constexpr int kHead = Warp::kHead, kHeadPanels = Warp::kHeadPanels;

  static constexpr int kConsumerWarps = 8, kThreads = 3 * kWarpgroup;
  static constexpr int kConsumerRegisters =
      Warp::kValue * (kPieces > 1 ? 2 : 1) < 256 ? 224 : 232;  // by the accumulators of values
  static constexpr int kProducerRegisters = 3 * 168 - 2 * kConsumerRegisters;  // each thread starts with 168
  static_assert(kQueryTile == kConsumerWarps * kSlabRows);

  // With no stage for them, float32 queries go from global memory to registers and are decomposed there.
  static constexpr bool kQueriesInRegisters = Config::kQueryStages == 0;

  using QueryStream = TileStream<Piece, Config::kQueryStages, kQueryTile, kPieces * kHeadPanels>;
  using KeyStream = TileStream<Piece, Config::kStages, kKeyTile, kPieces * kHeadPanels>;
  using ValueStream = TileStream<Piece, Config::kKind == kAttention ? Config::kStages : 0, kKeyTile,
                                 kPieces * Warp::kValuePanels>;
  QueryStream queries;
  KeyStream keys;
  ValueStream values;  // where keys are hidden, one warp prepares them
  uint32 first_staging;

  // The whole block must call.
  TRIMAT_INLINE explicit AttentionPipeline(uint32 shared) {
    queries.ring.buffers = (shared + 1023) & ~1023u;
    keys.ring.buffers = queries.ring.buffers + queries.ring.kBytes;
    values.ring.buffers = keys.ring.buffers + keys.ring.kBytes;
    first_staging = values.ring.buffers + values.ring.kBytes;
    queries.ring.barriers = staging(kConsumerWarps);
    keys.ring.barriers = queries.ring.barriers + queries.ring.kBarrierBytes;
    values.ring.barriers = keys.ring.barriers + keys.ring.kBarrierBytes;
    if (threadIdx.x == 0) {
      queries.init(32, kConsumerWarps), keys.init(32, kConsumerWarps), values.init(32, kConsumerWarps);
      publish_barrier_inits();
    }
    __syncthreads();
    wait_for_previous_kernel();
  }

  TRIMAT_INLINE uint32 staging(int warp) const { return first_staging + warp * Warp::kStagingBytes; }

  // Calls work(batch, query tile) for this block's share.
  template <class Work>
  static TRIMAT_INLINE void for_each_query_tile(const Attention& p, Work work) {
    typename Warp::Visible{p}.for_each_query_tile(blockIdx.x, gridDim.x, work);
  }

  // After all of a consumer's tiles. Within their loop, it would take registers from them. Inlined, it would
  // lie between the consumers' code and the producer's, which slows every start.
  static __device__ __noinline__ void repair(const Attention& p, int warp) {
    for_each_query_tile(p,
                        [&](BatchIndex batch, int query_tile) { Warp::repair(p, batch, query_tile, warp); });
  }

  // A consumer's queries, wherever they are kept.
  struct Queries {
    QueryStream& stream;
    int warp;  // among the consumers
    typename Warp::Queries registers;

    TRIMAT_INLINE void acquire(const Attention& p, BatchIndex batch, int top) {
      if (!kQueriesInRegisters) return stream.wait();
      const int row = top + lane_index() / 4, col = lane_index() % 4 * 2;
      const float* mine =
          static_cast<const float*>(p.q) + p.q_strides.start(batch) + p.q_strides.at(row, col);
      Fragment<kHead> tile;
#pragma unroll
      for (int i = 0; i < kHead / 2; ++i) {
        const bool inside = row + 8 * tile.row(i) < p.queries && col + fragment_column(i) < p.head_size;
        // The columns are contiguous, so that the loads differ only by a constant.
        tile.x[i] = inside ? mine[8 * tile.row(i) * p.q_strides.row + fragment_column(i)] : 0;
      }
      float largest[2] = {};
#pragma unroll
      for (int i = 0; i < kHead / 2; ++i)
        largest[tile.row(i)] = fmaxf(largest[tile.row(i)], fabsf(tile.x[i]));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (!fits_pieces(largest[r])) tile.x[2 * r] = quiet_nan();
      }
      registers.set(tile);
#pragma unroll
      for (int i = 0; i < kPieces * kHead / kPieceStep; ++i) pin(registers.x[i % kPieces][i / kPieces]);
    }

    TRIMAT_INLINE void release() {
      if (!kQueriesInRegisters) stream.release();
    }

    // Starts scores = queries @ keys.mT, as one group of wgmma.
    TRIMAT_INLINE void multiply(typename Warp::Scores& scores, const KeyStream& keys) const {
      const auto first_keys = SharedOperand<true>::at(keys.panel(0));
      // The shuffle keeps the compiler from holding every step's descriptor in registers from tile to tile.
      const auto first_queries =
          SharedOperand<true>::at(__shfl_sync(kAllLanes, stream.panel(0) + warp / 4 * 64 * kLineBytes, 0));
      begin_wgmma();
      for_each_term<kPieces>([&](int query_piece, int key_piece, bool first) {
#pragma unroll
        for (int step = 0; step < kHead / kPieceStep; ++step) {
          // A line holds four steps, so a panel further on is four steps for each of its lines.
          const auto b = first_keys.step((key_piece * kHeadPanels + step / 4) * kKeyTile * 4 + step % 4);
          const auto a =
              first_queries.step((query_piece * kHeadPanels + step / 4) * kQueryTile * 4 + step % 4);
          if (kQueriesInRegisters) {
            wgmma<Piece>(scores.x, registers.x[query_piece][step], b, !first || step);
          } else {
            wgmma<Piece>(scores.x, a, b, !first || step);
          }
        }
      });
      commit_wgmma();
    }
  };
};

}  // namespace trimat::sm90
