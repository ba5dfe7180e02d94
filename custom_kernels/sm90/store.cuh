// Writes a warpgroup's results through shared memory, in chunks of 64 rows by 128 bytes.
// A chunk is one or two square boxes, so it can go out as it is or transposed through one tensor map.
#pragma once
#include "common/epilogue.cuh"
#include "sm90/instructions.cuh"

namespace trimat::sm90 {

constexpr int kChunkBytes = 64 * kLineBytes;

template <class In, class Out, int kSlots>
struct ChunkWriter {
  static constexpr int kSide = kLineBytes / sizeof(Out), kBoxes = 64 / kSide, kBoxBytes = kSide * kLineBytes;
  static constexpr int kCount = kSide / 2;  // values of a chunk in each thread
  static_assert(kSlots >= 2, "one slot is written while another is read");

  const EngineArguments& args;
  const TensorMap& map;
  uint32 slots;  // a ring of chunks
  int barrier, warp;
  uint32 slot = 0;

  template <int kAll>
  TRIMAT_INLINE void write(const float (&sums)[kAll], BatchIndex batch, int row, int first_col) {
    const Product& p = args.product;
    const float alpha = float(p.alpha);
#pragma unroll 1
    for (int chunk = 0; chunk < kAll / kCount; ++chunk) {
      const int col = first_col + chunk * kSide;
      if (!Region::computed(p).touches(row, col, 64, kSide)) continue;
      float x[kCount];
      take_scaled(x, sums, chunk, alpha);
      finish_slab<In, Out>(x, p, batch, row + 16 * warp, col);
      if (!args.output.transposed) {
        stage(x);
        send<false>(Region::stored(p), batch, row, col);
      }
      if (args.output.transposed || p.structure == kSymmetric) {
        stage_transposed(x);
        send<true>(Region::stored(p).transposed(), batch, col, row);
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  TRIMAT_INLINE void drain() const {
    if (warp == 0 && elect_one()) wait_for_stores<0>();
  }

  TRIMAT_INLINE uint32 chunk_address() const { return slots + slot * kChunkBytes; }

  TRIMAT_INLINE void stage(const float (&x)[kCount]) const {
    const uint32 lane = threadIdx.x % 32;
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int i = 0; i < kCount; i += 8) {
        store_eight<false>(HopperSwizzle::offset(16 * warp + lane % 16, 4 * i + lane / 16 * 16), x + i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const uint32 offset = HopperSwizzle::offset(16 * warp + lane / 4 + i / 2 % 2 * 8, i / 4 * 32 + lane % 4 * 8);
        store_shared(chunk_address() + offset, x[i], x[i + 1]);
      }
    }
  }

  TRIMAT_INLINE void stage_transposed(const float (&x)[kCount]) const {
    const uint32 lane = threadIdx.x % 32;
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int i = 0; i < kCount; i += 8) {
        store_eight<true>(HopperSwizzle::offset(2 * i + lane / 16 * 8 + lane % 8, 32 * warp + lane / 8 % 2 * 16), x + i);
      }
    } else {
      for_each_in_slab<kCount>(warp % 2 * 16, 0, [&](int i, int row, int col) {
        store_shared(chunk_address() + warp / 2 * kBoxBytes + HopperSwizzle::offset(col, 4 * row), x[i]);
      });
    }
  }

  template <bool kTransposed>
  TRIMAT_INLINE void store_eight(uint32 offset, const float* x) const {
    store_matrices<kTransposed>(chunk_address() + offset, pack_pair<Out>(x[0], x[1]), pack_pair<Out>(x[2], x[3]),
                                pack_pair<Out>(x[4], x[5]), pack_pair<Out>(x[6], x[7]));
  }

  // Sends the staged chunk to (line, along). `region` is in those coordinates.
  template <bool kTransposed>
  TRIMAT_INLINE void send(Region region, BatchIndex batch, int line, int along) {
    constexpr int kLines = kTransposed ? kSide : 64, kWidth = kTransposed ? 64 : kSide;
    // TMA clips at the matrix's edge, but is trusted only with whole vectors.
    const bool whole_vectors = along + kWidth <= region.cols || region.cols % (kVectorBytes / sizeof(Out)) == 0;
    const bool by_tma = args.output.vectors && whole_vectors && region.band_covers(line, along, kLines, kWidth);
    publish_to_async();
    // Frees the next slot, so that one barrier a chunk is enough.
    if (warp == 0 && elect_one()) wait_for_stores<kSlots - 2>();
    sync_threads(barrier, kWarpgroup);
    if (warp == 0 && elect_one()) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int box_line = line + (kTransposed ? 0 : box * kSide), box_along = along + (kTransposed ? box * kSide : 0);
        if (by_tma) store_box(chunk_address() + box * kBoxBytes, map, box_along, box_line, map_index(batch, args.product.d_strides));
      }
      commit_stores();
    }
    if (!by_tma) copy_out<kTransposed>(region, batch, line, along);
    slot = slot + 1 == kSlots ? 0 : slot + 1;
  }

  // For chunks on the diagonal, and results that TMA cannot address.
  template <bool kTransposed>
  TRIMAT_INLINE void copy_out(Region region, BatchIndex batch, int first_line, int first_along) const {
    constexpr int kPerVector = kVectorBytes / sizeof(Out);
    const Output& output = args.output;
    Out* d = static_cast<Out*>(args.product.d) + args.product.d_strides.start(batch);
    const uint32 thread = threadIdx.x % kWarpgroup;
    const auto line_of = [&](uint32 staged) { return first_line + int(kTransposed ? staged % kSide : staged); };
    const auto along_of = [&](uint32 staged) { return first_along + int(kTransposed ? staged / kSide * kSide : 0); };
    if (output.vectors) {
#pragma unroll 1
      for (uint32 staged = thread / 8; staged < 64; staged += kWarpgroup / 8) {
        const int line = line_of(staged), along = along_of(staged) + thread % 8 * kPerVector;
        const uint4 vector = load_shared<uint4>(chunk_address() + HopperSwizzle::offset(staged, thread % 8 * kVectorBytes));
        Out* at = d + line * output.line_stride + along;
        if (region.covers(line, along, 1, kPerVector)) {
          *reinterpret_cast<uint4*>(at) = vector;
        } else if (region.touches(line, along, 1, kPerVector)) {
#pragma unroll
          for (int e = 0; e < kPerVector; ++e) {
            if (region.has(line, along + e)) at[e] = reinterpret_cast<const Out*>(&vector)[e];
          }
        }
      }
    } else {
#pragma unroll 4
      for (uint32 staged = thread / kSide; staged < 64; staged += kWarpgroup / kSide) {
        const int line = line_of(staged), along = along_of(staged) + thread % kSide;
        const Out value = load_shared<Out>(chunk_address() + HopperSwizzle::offset(staged, thread % kSide * sizeof(Out)));
        if (region.has(line, along)) d[line * output.line_stride + along * output.along_stride] = value;
      }
    }
  }
};

}  // namespace trimat::sm90
