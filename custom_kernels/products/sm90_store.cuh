// Writes a warpgroup's part of a product through shared memory, chunk by chunk, each in the fastest way that
// suits it. With kStoresRows, each warp stages all its chunks and stores whole rows itself: that needs no
// barrier, which pays where k is short.
#pragma once
#include "products/epilogue.cuh"
#include "tile/box_writer.cuh"
#include "tile/tensor_map.cuh"

namespace trimat::sm90 {

template <class In, class Out, int kSlots, bool kStoresRows>
struct ChunkWriter {
  using Boxes = BoxWriter<Out, kSlots>;
  static constexpr int kSide = Boxes::kSide, kCount = Boxes::kCount;

  const EngineArguments& args;
  Boxes boxes;
  float alpha = float(args.product.alpha);

  // How the chunks of one tile are stored: a bit for each chunk, in each of three bytes. A special chunk
  // needs c, `fill` or a mask, or is unaligned. It goes out as plain ones do if it is kStaged, else by
  // threads.
  static constexpr uint32 kPlain = 1, kSpecial = 1 << 8, kStaged = 1 << 16;

  // Both halves of a square on the diagonal are the same products in the same order, except with 3xTF32.
  static TRIMAT_INLINE bool mirrors_itself(const Product& p, int row, int col, bool is_3xtf32) {
    return p.structure == kSymmetric && !p.c && !is_3xtf32 && col / 64 == row / 64;
  }

  template <int kCols, bool k3xTF32>
  static TRIMAT_INLINE uint32 classify(const EngineArguments& args, int row, int first_col, bool narrow) {
    const Product& p = args.product;
    // TMA clips at the matrix's edge, but is trusted only with whole vectors.
    const auto whole_vectors = [](int end, int size) {
      return end <= size || size % (kVectorBytes / sizeof(Out)) == 0;
    };
    const bool transposes = args.output.transposed || p.mirrors();
    const bool addressable = args.output.vectors && (!transposes || whole_vectors(row + 64, p.m));
    uint32 ways = 0;
#pragma unroll
    for (int chunk = 0; chunk < kCols / kSide; ++chunk) {
      if (narrow && chunk * kSide >= kCols / 2) break;
      const int col = first_col + chunk * kSide;
      const bool whole =
          p.computed().band().covers(row, col, 64, kSide) || mirrors_itself(p, row, col, k3xTF32);
      const bool staged =
          addressable && (args.output.transposed || whole_vectors(col + kSide, p.n)) && (whole || p.fills);
      const bool plain = staged && whole && !p.c;
      if (p.computed().touches(row, col, 64, kSide))
        ways |= (plain ? kPlain : kSpecial | staged * kStaged) << chunk;
    }
    return ways;
  }

  // Where k is short this is most of the kernel, so plain chunks get straight code of their own.
  template <int kAll>
  TRIMAT_INLINE void write(const float (&sums)[kAll], uint32 ways, BatchIndex batch, int row, int first_col) {
    const MapIndex in_map = map_index(batch, args.product.d_strides);
    float x[kCount];
#pragma unroll
    for (int chunk = 0; chunk < kAll / kCount; ++chunk) {
      if (!(ways & kPlain << chunk)) continue;
      take_scaled(x, sums, chunk, alpha);
      write_staged(x, chunk, in_map, row, first_col + chunk * kSide);
    }
#pragma unroll 1
    for (uint32 left = ways / kSpecial % 256; left; left &= left - 1) {
      const int chunk = __ffs(left) - 1, col = first_col + chunk * kSide;
      take_scaled(x, sums, chunk, alpha);
      finish_slab<In, Out, true>(x, args.product, batch, row + 16 * boxes.warp, col);
      if (ways & kStaged << chunk) {
        write_staged(x, chunk, in_map, row, col);
      } else if (sizeof(Out) == 2 && !kStoresRows && !args.output.vectors && args.output.along_stride == 1) {
        write_ragged(x, batch, row, col);
      } else {
        store_slab<Out>(x, args, batch, row + 16 * boxes.warp, col);
      }
    }
    if constexpr (kStoresRows)
      store_rows<kAll / kCount>(ways | ways / kStaged, batch, row + 16 * boxes.warp, first_col);
  }

  template <int kChunks>
  TRIMAT_INLINE void store_rows(uint32 staged, BatchIndex batch, int top, int left) const {
    static_assert(kChunks <= kSlots && kChunks <= 4);
    constexpr int kRowsAtOnce = 4 / kChunks;
    const Product& p = args.product;
    const uint32 lane = opaque(threadIdx.x) % 32, chunk = lane / 8 % kChunks, line = lane / 8 / kChunks;
    const int col = left + lane % (8 * kChunks) * (kVectorBytes / sizeof(Out));
    const int rows = staged >> chunk & 1 && col < p.n ? p.m - top - line : 0;
    Out* at = static_cast<Out*>(p.d) + p.d_strides.start(batch) + (top + line) * p.d_strides.row + col;
    __syncwarp();
    uint4 vectors[16 / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < 16; i += kRowsAtOnce) {
      vectors[i / kRowsAtOnce] =
          load_shared<uint4>(boxes.slots + chunk * kChunkBytes + 16 * boxes.warp * kLineBytes +
                             HopperSwizzle::offset(i + line, lane % 8 * kVectorBytes));
    }
#pragma unroll
    for (int i = 0; i < 16; i += kRowsAtOnce, at += kRowsAtOnce * p.d_strides.row)
      store_if(i < rows, at, vectors[i / kRowsAtOnce]);
    __syncwarp();
  }

  TRIMAT_INLINE void write_staged(const float (&x)[kCount], int chunk, MapIndex batch, int row, int col) {
    if constexpr (kStoresRows) {
      boxes.slot = chunk;
      return stage(x);
    }
    if (!args.output.transposed) {
      stage(x);
      boxes.template send<false>(batch, row, col);
    }
    if (args.output.transposed || args.product.mirrors()) {
      boxes.stage_transposed(x);
      boxes.template send<true>(batch, col, row);
    }
  }

  // From registers, unaligned 16-bit results would go out two bytes at a time.
  TRIMAT_INLINE void write_ragged(const float (&x)[kCount], BatchIndex batch, int row, int col) {
    const Product& p = args.product;
    const bool is_whole = mirrors_itself(p, row, col, sizeof(In) == 4);
    const int last = args.output.transposed || (p.mirrors() && !is_whole);
#pragma unroll 1
    for (int turned = args.output.transposed; turned <= last; ++turned) {
      if (turned)
        boxes.stage_transposed(x);
      else
        stage(x);
      boxes.await_chunk();
      Region region = turned ? p.stored().transposed() : p.stored();
      if (is_whole) region.low = -kSide, region.high = kSide;
      const int top = (turned ? col : row) + 16 * boxes.warp, left = turned ? row : col;
      Out* d = static_cast<Out*>(p.d) + p.d_strides.start(opaque(batch));
      RowWriter<Out>{d, args.output.line_stride, region}.store(boxes.rows(), top, left);
      boxes.pass();
    }
  }

  TRIMAT_INLINE void stage(const float (&x)[kCount]) const {
    boxes.stage(x, (sizeof(In) == 2 ? threadIdx.x : opaque(threadIdx.x)) % 32);
  }
};

}  // namespace trimat::sm90
