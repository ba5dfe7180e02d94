// Turns a warp's slab around in shared memory, so that it leaves as aligned vectors of whole rows,
// wherever those rows start and end. It needs no barrier between warps.
#pragma once
#include "common/epilogue.cuh"
#include "sm90/instructions.cuh"

namespace trimat::sm90 {

// 16 rows of kBytes each.
template <class Out, int kBytes, class Swizzle>
struct RowWriter {
  static constexpr int kCols = kBytes / sizeof(Out), kCount = kCols / 2, kPerVector = kVectorBytes / sizeof(Out);
  static constexpr int kLanesPerRow = kBytes / kVectorBytes, kRowsAtOnce = 32 / kLanesPerRow;
  static_assert(kBytes % kLineBytes == 0 && kRowsAtOnce >= 1);

  uint32 staging;
  bool streams = false;  // L2 evicts the results first

  // Writes the elements of the slab at (top, left) that lie in `region`. `corner` is where the slab's first belongs.
  TRIMAT_INLINE void write(const float* x, Out* corner, int64 stride, bool aligned, Region region, int top, int left) const {
    stage(x, opaque(threadIdx.x) % 32);
    __syncwarp();
    if (aligned && top + 16 <= region.rows && left + kCols <= region.cols && region.band_covers(top, left, 16, kCols)) {
      store_whole(corner, stride);
    } else {
      store_ragged(corner, stride, region, top, left);
    }
    __syncwarp();
  }

  TRIMAT_INLINE uint32 address(uint32 row, uint32 byte) const { return staging + row * kBytes + (byte ^ Swizzle::offset(row, 0) % kLineBytes); }

  TRIMAT_INLINE void store_vector_if(bool wanted, Out* at, uint4 vector) const {
    if (streams) stream_if(wanted, at, vector); else store_if(wanted, at, vector);
  }

  TRIMAT_INLINE void stage(const float* x, uint32 lane) const {
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int i = 0; i < kCount; i += 8) store_eight<Out, false>(address(lane % 16, 4 * i + lane / 16 * 16), x + i);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) store_shared(address(lane / 4 + i / 2 % 2 * 8, i / 4 * 32 + lane % 4 * 8), x[i], x[i + 1]);
    }
  }

  TRIMAT_INLINE void store_whole(Out* corner, int64 stride) const {
    const uint32 lane = opaque(threadIdx.x) % 32, row = lane / kLanesPerRow, place = lane % kLanesPerRow;
    uint4 vectors[16 / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < 16; i += kRowsAtOnce) vectors[i / kRowsAtOnce] = load_shared<uint4>(address(row + i, place * kVectorBytes));
    Out* at = corner + row * stride + place * kPerVector;
#pragma unroll
    for (int i = 0; i < 16; i += kRowsAtOnce, at += kRowsAtOnce * stride) store_vector_if(true, at, vectors[i / kRowsAtOnce]);
  }

  // Each row is a head of single elements up to a 16-byte boundary, vectors, and a tail of single elements.
  TRIMAT_INLINE void store_ragged(Out* corner, int64 stride, Region region, int top, int left) const {
    const int lane = opaque(threadIdx.x) % 32, place = lane % kLanesPerRow;
#pragma unroll(kRowsAtOnce > 2 ? 1 : 2)
    for (int row = lane / kLanesPerRow; row < 16; row += kRowsAtOnce) {
      Out* line = corner + row * stride;
      const int first = clamp(top + row + region.low - left, 0, kCols);
      const int end = top + row < region.rows ? clamp(min(top + row + region.high + 1, region.cols) - left, first, kCols) : first;
      const int body = min(first + int(-uint32(uint64(line + first)) % kVectorBytes / sizeof(Out)), end);
      const int tail = end - uint32(end - body) % kPerVector, col = body + place * kPerVector;
      store_vector_if(col < tail, line + col, load_unaligned(row, col * sizeof(Out)));
#pragma unroll
      for (int turn = 0; turn < 2 * kPerVector; turn += kLanesPerRow) {
        const int i = turn + place;
        const bool of_head = i < kPerVector;
        const int single = of_head ? first + i : tail + i - kPerVector;
        store_if(single < (of_head ? body : end), line + single, load_shared<Out>(address(row, single * sizeof(Out) % kBytes)));
      }
    }
  }

  TRIMAT_INLINE uint4 load_unaligned(uint32 row, uint32 byte) const {
    uint32 words[5];
#pragma unroll
    for (int i = 0; i < 4 + (sizeof(Out) == 2); ++i) words[i] = __float_as_uint(load_shared<float>(address(row, (byte / 4 + i) * 4 % kBytes)));
    const auto word = [&](int i) { return sizeof(Out) == 2 ? __funnelshift_r(words[i], words[i + 1], 8 * byte) : words[i]; };
    return {word(0), word(1), word(2), word(3)};
  }
};

}  // namespace trimat::sm90
