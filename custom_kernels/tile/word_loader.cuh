// Like loader.cuh, for operands whose lines may be aligned to only 4 or 8 bytes. Every block counts as
// ragged.
#pragma once
#include "arch/sm80.cuh"

namespace trimat::sm80 {

// Rows are those of a, or the columns of b. Those beyond the matrix are left as they are, so a thin operand
// costs only its own lines. The caller commits the copies.
template <class T, bool kKMajor, int kRows, int kThreads>
struct WordLoader {
  static constexpr int kBytes = kRows * kLineBytes, kBlockK = kLineBytes / sizeof(T);

  const T* first;  // the tile's first row, at k = 0
  int64 line_stride;
  int rows;  // that exist, in this tile

  TRIMAT_INLINE WordLoader(const T* matrix, int64 row_stride, int64 k_stride, int row, int all_rows)
      : first(matrix + row * row_stride),
        line_stride(kKMajor ? row_stride : k_stride),
        rows(min(all_rows - row, kRows)) {}

  static TRIMAT_INLINE bool is_whole(int, int) { return false; }

  // By the widest copies that the lines allow. What lies beyond the end of k becomes zeros.
  TRIMAT_INLINE void load_ragged(uint32 tile, int k, int all_k) const {
    const uint32 misalignment = uint32(uint64(first)) | uint32(line_stride * sizeof(T));
    if (misalignment % 16 == 0) return load_by<16>(tile, k, all_k);
    if (misalignment % 8 == 0 || sizeof(T) == 8) return load_by<8>(tile, k, all_k);
    load_by<4>(tile, k, all_k);
  }

 private:
  template <int kSize>
  TRIMAT_INLINE void load_by(uint32 tile, int k, int all_k) const {
    if constexpr (kKMajor) {
      load_lines<kSize, kRows>(tile, first + k, rows, all_k - k);
    } else {
#pragma unroll 1
      for (int row = 0; row < rows; row += kBlockK)
        load_lines<kSize, kBlockK>(tile + row * kLineBytes, first + k * line_stride + row, all_k - k,
                                   rows - row);
    }
  }

  // Of kLines lines, the first `lines` exist, and each has `length` elements.
  template <int kSize, int kLines>
  TRIMAT_INLINE void load_lines(uint32 tile, const T* start, int lines, int length) const {
    constexpr int kLanes = kLineBytes / kSize, kAtOnce = kThreads / kLanes, kTurn = 32;
    static_assert(kAtOnce % 4 == 0 && kLines % kAtOnce == 0);
    const int own = threadIdx.x / kLanes, byte = threadIdx.x % kLanes * kSize;
    const int bytes = min(length, kBlockK) * int(sizeof(T)) - byte;
    if (!kKMajor && bytes <= 0) return;
    const char* from = reinterpret_cast<const char*>(start + own * line_stride) + byte;
    const int64 step = kAtOnce * sizeof(T) * line_stride;
    // A copy that fills with zeros takes three times the instructions.
    if (bytes < kSize || (!kKMajor && lines < kLines)) {
#pragma unroll 1
      for (int line = own; line < (kKMajor ? lines : kLines); line += kAtOnce, from += step)
        copy_word_async<kSize>(tile + AmpereSwizzle::offset(line, byte), from,
                               line < lines ? clamp(bytes, 0, kSize) : 0);
      return;
    }
    // The swizzle repeats after eight lines.
    const uint32 to[2] = {tile + AmpereSwizzle::offset(own, byte),
                          tile + AmpereSwizzle::offset(own + 4, byte) - 4 * kLineBytes};
#pragma unroll
    for (int line = 0; line < kLines; line += kAtOnce, from = opaque(from + step)) {
      if (kKMajor && line % kTurn == 0 && line >= lines) break;
      copy_word_async_if<kSize>(!kKMajor || line < lines - own, to[line / 4 % 2] + line * kLineBytes, from);
    }
  }
};

}  // namespace trimat::sm80
