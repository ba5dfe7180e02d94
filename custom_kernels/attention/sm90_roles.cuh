// What the warps of attention's forward and backward kernels on Hopper do alike.
#pragma once
#include "tile/ring.cuh"

namespace trimat::sm90 {

// The two consumers start their products in turn, so that one's exponentials fall under the other's products.
template <bool kEnabled>
struct PingPong {
  int consumer;

  TRIMAT_INLINE void begin() const {
    if (consumer == 1) pass();
  }
  TRIMAT_INLINE void wait() const {
    if (kEnabled) sync_threads(1 + consumer, 2 * kWarpgroup);
  }
  TRIMAT_INLINE void pass() const {
    if (kEnabled) arrive_at<2 * kWarpgroup>(2 - consumer);
  }
  TRIMAT_INLINE void end() const {
    if (consumer == 0) wait();
  }
};

// One warp prepares a loaded stage. Bit i of a lane's `hidden` turns the row 32 i + lane into zeros.
template <class Stream>
TRIMAT_INLINE void clear_rows(Stream& stream, uint32 hidden) {
  for (int line = lane_index(); hidden; hidden >>= 1, line += 32) {
#pragma unroll 1
    for (int i = 0; hidden & 1 && i < Stream::kPanels * 8; ++i) {
      store_shared(stream.panel(i / 8) + HopperSwizzle::offset(line, i % 8 * kVectorBytes), uint4{});
    }
  }
  publish_to_async();
  stream.mark_prepared();
}

}  // namespace trimat::sm90
