// For epilogues: stores a warp's slab as aligned vectors of whole rows, wherever those rows start and end.
// It needs no barrier between warps.
#pragma once
#include "arch/predicated.cuh"
#include "arch/sm90.cuh"
#include "tile/band.cuh"
#include "tile/batch.cuh"
#include "tile/fragment.cuh"

namespace trimat {

// 16 rows of kRowBytes each, turned around in shared memory.
template <class Out, int kRowBytes, class Swizzle>
struct StagedRows {
  static constexpr int kBytes = kRowBytes, kCount = kBytes / sizeof(Out) / 2;  // values in each lane
  static_assert(kBytes % kLineBytes == 0);

  uint32 staging;

  TRIMAT_INLINE uint32 address(uint32 row, uint32 byte) const {
    return staging + row * kBytes + (byte ^ Swizzle::offset(row, 0) % kLineBytes);
  }

  TRIMAT_INLINE void stage_pairs(const float* x, uint32 lane) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const uint32 at =
          address(lane / 4 + fragment_row(i), fragment_column(i) * sizeof(Out) + lane % 4 * 2 * sizeof(Out));
      if constexpr (sizeof(Out) == 2) {
        store_shared(at, __uint_as_float(pack_pair<Out>(x[i], x[i + 1])));
      } else {
        store_shared(at, x[i], x[i + 1]);
      }
    }
  }

  // The same from Hopper on, with fewer instructions for 16-bit types.
  TRIMAT_INLINE void stage(const float* x, uint32 lane) const {
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int i = 0; i < kCount; i += 8)
        sm90::store_eight<Out, false>(address(lane % 16, 4 * i + lane / 16 * 16), x + i);
    } else {
      stage_pairs(x, lane);
    }
  }

  TRIMAT_INLINE uint4 vector(uint32 row, uint32 byte) const { return load_shared<uint4>(address(row, byte)); }

  // These two wrap around at the end of the row.
  TRIMAT_INLINE Out element(uint32 row, uint32 byte) const {
    return load_shared<Out>(address(row, byte % kBytes));
  }
  // From the two aligned vectors around it. Single words would meet four at a time in a bank.
  TRIMAT_INLINE uint4 unaligned_vector(uint32 row, uint32 byte) const {
    const uint32 first = byte & -kVectorBytes;
    const uint4 x = vector(row, first % kBytes), y = vector(row, (first + kVectorBytes) % kBytes);
    uint32 words[] = {x.x, x.y, x.z, x.w, y.x, y.y, y.z, y.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = byte & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = byte & 4 ? words[i + 1] : words[i];
    const auto word = [&](int i) {
      return sizeof(Out) == 2 ? __funnelshift_r(words[i], words[i + 1], 8 * byte) : words[i];
    };
    return {word(0), word(1), word(2), word(3)};
  }

  // The swizzle repeats itself there.
  TRIMAT_INLINE StagedRows lower_half() const { return {staging + 8 * kBytes}; }
};

// The same, where all elements have one value.
template <class Out, int kRowBytes>
struct FilledRows {
  static constexpr int kBytes = kRowBytes;

  Out value;

  TRIMAT_INLINE FilledRows lower_half() const { return *this; }
  TRIMAT_INLINE Out element(uint32, uint32) const { return value; }
  TRIMAT_INLINE uint4 unaligned_vector(uint32 row, uint32 byte) const { return vector(row, byte); }
  TRIMAT_INLINE uint4 vector(uint32, uint32) const {
    uint32 word;
    if constexpr (sizeof(Out) == 2)
      word = value.bits * 0x10001u;
    else
      word = __float_as_uint(value);
    return {word, word, word, word};
  }
};

// A matrix with contiguous rows.
template <class Out>
struct RowWriter {
  static constexpr int kPerVector = kVectorBytes / sizeof(Out);

  Out* matrix;
  int64 stride;
  Region region;         // nothing else is written
  bool aligned = false;  // rows start on 16-byte boundaries
  bool streams = false;  // L2 evicts them first

  template <class Rows>
  TRIMAT_INLINE void store(const Rows& rows, int top, int left) const {
    constexpr int kCols = Rows::kBytes / sizeof(Out);
    static_assert(Rows::kBytes <= 32 * kVectorBytes);
    const int width = min(region.cols - left, kCols), height = min(region.rows - top, 16);
    if (!region.touches(top, left, 16, kCols)) return;
    if (!region.band().covers(top, left, height, width))
      store_ragged(rows, top, left);
    else if (aligned && height == 16 && width == kCols)
      store_whole(rows, top, left);
    else
      store_rectangle(rows, matrix + top * stride + left, height, width * sizeof(Out));
  }

 private:
  TRIMAT_INLINE void store_vector_if(bool wanted, void* at, uint4 vector) const {
    if (streams)
      stream_if(wanted, at, vector);
    else
      store_if(wanted, at, vector);
  }

  template <class Rows>
  TRIMAT_INLINE void store_whole(const Rows& rows, int top, int left) const {
    constexpr int kLanesPerRow = Rows::kBytes / kVectorBytes, kRowsAtOnce = 32 / kLanesPerRow;
    const uint32 lane = opaque(threadIdx.x) % 32, row = lane / kLanesPerRow, place = lane % kLanesPerRow;
    uint4 vectors[16 / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < 16; i += kRowsAtOnce)
      vectors[i / kRowsAtOnce] = rows.vector(row + i, place * kVectorBytes);
    Out* at = matrix + (top + row) * stride + left + place * kPerVector;
#pragma unroll
    for (int i = 0; i < 16; i += kRowsAtOnce, at += kRowsAtOnce * stride)
      store_vector_if(true, at, vectors[i / kRowsAtOnce]);
  }

  // Each row is a head of single elements up to a 16-byte boundary, vectors, and a tail of single elements.
  // Rows that lie eight apart have the same, and share the work of finding them.
  template <class Rows>
  TRIMAT_INLINE void store_rectangle(const Rows& rows, Out* first, int height, uint32 bytes) const {
    constexpr int kLanesPerRow = Rows::kBytes / kVectorBytes, kRowsAtOnce = 32 / kLanesPerRow;
    const uint32 lane = opaque(threadIdx.x) % 32;
    const int64 pitch = stride * sizeof(Out);
    const uint32 place = lane % kLanesPerRow;
    char* line = reinterpret_cast<char*>(first) + lane / kLanesPerRow * pitch;
#pragma unroll(kRowsAtOnce > 2 ? 1 : 2)
    for (int row = lane / kLanesPerRow; row < 8; row += kRowsAtOnce, line += kRowsAtOnce * pitch) {
      const uint32 head = min(-uint32(uint64(line)) % kVectorBytes, bytes),
                   body = bytes - head & -kVectorBytes;
      const uint32 byte = head + place * kVectorBytes;
      const uint4 upper = rows.unaligned_vector(row, byte),
                  lower = rows.lower_half().unaligned_vector(row, byte);
      store_vector_if(byte < head + body && row < height, line + byte, upper);
      store_vector_if(byte < head + body && row + 8 < height, line + byte + 8 * pitch, lower);
      // These must follow at once: memory is read for a sector that stays incomplete.
#pragma unroll
      for (int turn = 0; turn < 2 * kPerVector; turn += kLanesPerRow) {
        if (turn && bytes % kVectorBytes == 0) break;  // a head and a tail then make one vector
        const uint32 rest = (turn + place) * sizeof(Out), single = rest < head ? rest : rest + body;
        store_if(single < bytes && row < height, line + single, rows.element(row, single));
        store_if(single < bytes && row + 8 < height, line + single + 8 * pitch,
                 rows.lower_half().element(row, single));
      }
    }
  }

  // The same where an edge of the band cuts the rows.
  template <class Rows>
  TRIMAT_INLINE void store_ragged(const Rows& rows, int top, int left) const {
    constexpr int kCols = Rows::kBytes / sizeof(Out), kLanesPerRow = Rows::kBytes / kVectorBytes,
                  kRowsAtOnce = 32 / kLanesPerRow;
    const int lane = opaque(threadIdx.x) % 32, place = lane % kLanesPerRow;
#pragma unroll(kRowsAtOnce > 2 ? 1 : 2)
    for (int row = lane / kLanesPerRow; row < 16; row += kRowsAtOnce) {
      Out* line = matrix + (top + row) * stride + left;
      const int first = clamp(region.band().begin(top + row) - left, 0, kCols);
      const int end = top + row < region.rows
                          ? clamp(min(region.band().end(top + row), region.cols) - left, first, kCols)
                          : first;
      const int body = min(first + int(-uint32(uint64(line + first)) % kVectorBytes / sizeof(Out)), end);
      const int tail = end - uint32(end - body) % kPerVector, col = body + place * kPerVector;
      store_vector_if(col < tail, line + col, rows.unaligned_vector(row, col * sizeof(Out)));
#pragma unroll
      for (int turn = 0; turn < 2 * kPerVector; turn += kLanesPerRow) {
        const int i = turn + place;
        const bool of_head = i < kPerVector;
        const int single = of_head ? first + i : tail + i - kPerVector;
        store_if(single < (of_head ? body : end), line + single, rows.element(row, single * sizeof(Out)));
      }
    }
  }
};

// A slab's rows in a matrix with any strides. With no band to respect, it needs far less code than RowWriter.
template <class Out>
struct LineWriter {
  static constexpr int kLine = kLineBytes / sizeof(Out), kPerVector = kVectorBytes / sizeof(Out);
  static constexpr int kStagingBytes = kSlabRows * kLineBytes;

  Out* first;
  const Strides& strides;
  int rows;
  const int& cols;
  const int& whole_vectors;  // every row is whole, aligned 16-byte vectors

  // The fragment passes through the warp's own `staging` memory, and leaves as whole 128-byte lines.
  template <int kSize>
  TRIMAT_INLINE void store(const Tile<float, 2, kSize, 2>& tile, int left, uint32 staging) const {
    static_assert(2 * kSize % kLine == 0);
    const StagedRows<Out, kLineBytes, AmpereSwizzle> staged{staging};
    const int lane = late_lane_index();
#pragma unroll
    for (int panel = 0; panel < 2 * kSize / kLine; ++panel) {
      __syncwarp();
      staged.stage_pairs(tile.x + panel * kLine / 2, lane);
      __syncwarp();
      store_lines(staged, left + panel * kLine);
    }
    __syncwarp();
  }

  TRIMAT_INLINE void store_zeros(int left, int right) const {
#pragma unroll 1
    for (; left < right; left += kLine) store_lines(FilledRows<Out, kLineBytes>{}, left);
    __syncwarp();
  }

 private:
  // Stores a line of each row from column `left` on.
  template <class Rows>
  TRIMAT_INLINE void store_lines(const Rows& lines, int left) const {
    const int lane = late_lane_index();
    if (whole_vectors) {
      const int row = lane / 8, col = left + lane % 8 * kPerVector;
      uint4 vectors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) vectors[i] = lines.vector(row + 4 * i, lane % 8 * kVectorBytes);
      Out* to = first + row * strides.row + col;
      // The compiler may cut a plain assignment under a condition into four stores.
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_if(row + 4 * i < rows && col < cols, to + 4 * i * strides.row, vectors[i]);
      return;
    }
    if (strides.row < strides.col) {  // neighbouring lanes go down a column
      const int row = lane % kSlabRows, end = row < rows ? min(cols - left, kLine) : 0;
      Out* to = first + row * strides.row + (left + lane / kSlabRows) * strides.col;
#pragma unroll 2
      for (int col = lane / kSlabRows; col < end; col += 2, to += 2 * strides.col)
        *to = lines.element(row, col * sizeof(Out));
      return;
    }
#pragma unroll 1
    for (int col = lane; col < kLine && left + col < cols; col += 32) {
      Out* to = first + (left + col) * strides.col;
#pragma unroll 1
      for (int row = 0; row < rows; row += 4) {
        Out values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] = lines.element(row + i, col * sizeof(Out));
#pragma unroll
        for (int i = 0; i < 4; ++i, to += strides.row) {
          if (row + i < rows) *to = values[i];
        }
      }
    }
  }
};

}  // namespace trimat
