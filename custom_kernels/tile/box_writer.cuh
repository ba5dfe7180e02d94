// For epilogues: stores a warpgroup's results by TMA, through a ring of chunks of 64 rows by 128 bytes.
// A chunk is one or two square boxes, so it can go out as it is or transposed through one tensor map.
#pragma once
#include "tile/row_writer.cuh"

namespace trimat::sm90 {

constexpr int kChunkBytes = 64 * kLineBytes;

template <class Out, int kSlots>
struct BoxWriter {
  static constexpr int kSide = kLineBytes / sizeof(Out), kBoxes = 64 / kSide, kBoxBytes = kSide * kLineBytes;
  static constexpr int kCount = kSide / 2;  // values of a chunk in each thread
  static_assert(kSlots >= 2, "one slot is written while another is read");

  const TensorMap& map;
  uint32 slots;
  int barrier, warp;
  uint32 slot = 0;

  // Shared memory must outlive the stores that read it.
  TRIMAT_INLINE void drain() const { wait_for_stores<0>(); }

  TRIMAT_INLINE uint32 chunk_address() const { return slots + slot * kChunkBytes; }

  TRIMAT_INLINE StagedRows<Out, kLineBytes, HopperSwizzle> rows() const {
    return {chunk_address() + 16 * warp * kLineBytes};
  }
  TRIMAT_INLINE void stage(const float (&x)[kCount], uint32 lane) const { rows().stage(x, lane); }
  TRIMAT_INLINE void next_slot() { slot = slot + 1 == kSlots ? 0 : slot + 1; }

  // Also frees the next slot, so that one barrier a chunk is enough. Only the sending thread has stores to
  // wait for.
  TRIMAT_INLINE void await_chunk() const {
    wait_for_stores<kSlots - 2>();
    sync_threads(barrier, kWarpgroup);
  }

  TRIMAT_INLINE void stage_transposed(const float (&x)[kCount]) const {
    if constexpr (sizeof(Out) == 2) {
      const uint32 lane = threadIdx.x % 32;
#pragma unroll
      for (int i = 0; i < kCount; i += 8) {
        store_eight<Out, true>(chunk_address() + HopperSwizzle::offset(2 * i + lane / 16 * 8 + lane % 8,
                                                                       32 * warp + lane / 8 % 2 * 16),
                               x + i);
      }
    } else {
      for_each_in_slab<kCount>(warp % 2 * 16, 0, [&](int i, int row, int col) {
        store_shared(chunk_address() + warp / 2 * kBoxBytes + HopperSwizzle::offset(col, 4 * row), x[i]);
      });
    }
  }

  // Sends the staged chunk to (line, along).
  template <bool kTransposed>
  TRIMAT_INLINE void send(MapIndex batch, int line, int along) {
    publish_to_async();
    await_chunk();
    if (warp == 0 && elect_one()) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        store_box(chunk_address() + box * kBoxBytes, map, along + (kTransposed ? box * kSide : 0),
                  line + (kTransposed ? 0 : box * kSide), batch);
      }
      commit_stores();
    }
    next_slot();
  }

  // Moves on from a chunk that threads have stored themselves.
  TRIMAT_INLINE void pass() {
    if (warp == 0 && elect_one()) commit_stores();  // an empty group keeps the count of groups that of slots
    next_slot();
  }
};

}  // namespace trimat::sm90
