// A multistage pipeline: a ring of stages in shared memory, which a producer fills by TMA and consumers read.
// A stage is loaded, then perhaps prepared (decomposed or cleared) by other warps, and then consumed.
#pragma once
#include "arch/sm90.cuh"

namespace trimat::sm90 {

// A position in a ring of kStages buffers.
template <int kStages>
struct RingPosition {
  uint32 stage = 0, parity = 0;

  TRIMAT_INLINE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// With kCluster of 2, a stage is refilled only when the consumers of both blocks have read theirs.
template <int kStages, int kStageBytes, int kCluster = 1>
struct Ring {
  using Position = RingPosition<kStages>;
  static constexpr int kBytes = kStages * kStageBytes, kBarrierBytes = 3 * kStages * 8;

  uint32 buffers, barriers;

  TRIMAT_INLINE uint32 buffer(uint32 stage) const { return buffers + stage * kStageBytes; }
  TRIMAT_INLINE Barrier loaded(uint32 stage) const { return {barriers + 8 * stage}; }
  TRIMAT_INLINE Barrier prepared(uint32 stage) const { return loaded(kStages + stage); }
  TRIMAT_INLINE Barrier consumed(uint32 stage) const { return loaded(2 * kStages + stage); }

  // One thread calls it for each stage, and then publish_barrier_inits.
  TRIMAT_INLINE void init(uint32 stage, int preparers, int consumer_warps) const {
    loaded(stage).init(1);
    prepared(stage).init(preparers);
    consumed(stage).init(consumer_warps * kCluster);
  }

  TRIMAT_INLINE void wait_until_free(Position at) const { consumed(at.stage).wait(at.parity ^ 1); }
  TRIMAT_INLINE void wait_until_loaded(Position at) const { loaded(at.stage).wait(at.parity); }
  TRIMAT_INLINE void wait_until_prepared(Position at) const { prepared(at.stage).wait(at.parity); }

  // Each consumer warp says when it has read a stage.
  TRIMAT_INLINE void release(uint32 stage) const {
    const uint32 lane = threadIdx.x % 32;
    if constexpr (kCluster == 1) {
      if (lane == 0) consumed(stage).arrive();
    } else {
      if (lane < kCluster) consumed(stage).arrive_in_block(lane);
    }
  }
};

// One thread's way through a ring whose stages are whole tiles: kPanels panels of kRows lines.
template <class T, int kStages, int kRows, int kPanelCount>
struct TileStream {
  static constexpr int kPanels = kPanelCount, kPanelBytes = kRows * kLineBytes,
                       kTileBytes = kPanels * kPanelBytes;

  Ring<kStages, kTileBytes> ring;
  RingPosition<kStages> at;

  TRIMAT_INLINE uint32 panel(int index) const { return ring.buffer(at.stage) + index * kPanelBytes; }

  TRIMAT_INLINE void init(int preparers, int consumer_warps) const {
    for (int stage = 0; stage < kStages; ++stage) ring.init(stage, preparers, consumer_warps);
  }

  TRIMAT_INLINE void fetch(const TensorMap& map, int tile, MapIndex batch) {
    constexpr int kPanelCols = kLineBytes / sizeof(T);
    ring.wait_until_free(at);
    ring.loaded(at.stage).arrive_expecting(kTileBytes);
#pragma unroll 1
    for (int i = 0; i < kPanels; ++i)
      load_box(panel(i), map, i * kPanelCols, tile * kRows, batch, ring.loaded(at.stage));
    at.advance();
  }

  TRIMAT_INLINE void wait() const { ring.wait_until_loaded(at); }
  TRIMAT_INLINE void wait_until_prepared() const { ring.wait_until_prepared(at); }

  TRIMAT_INLINE void mark_prepared() {
    ring.prepared(at.stage).arrive();
    at.advance();
  }

  TRIMAT_INLINE void release() {
    ring.release(at.stage);
    at.advance();
  }
};

}  // namespace trimat::sm90
