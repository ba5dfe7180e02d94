// 3xTF32: float32 accuracy from three TF32 products. Each value is decomposed into a high and a low piece: a
// in registers, and b in shared memory.
#pragma once
#include "arch/wgmma.cuh"
#include "tile/operand_tile.cuh"

namespace trimat::sm90 {

template <bool kUnbiased>
TRIMAT_INLINE void decompose(uint32 x, uint32& high, uint32& low) {
  (kUnbiased ? decompose_rounded : decompose_scaled)(__uint_as_float(x), high, low);
}

// Turns 32 columns of a block of b into their high parts, in place, and their low parts. Both come out
// K-major, as TF32 wgmma needs. A lane takes a column.
template <bool kKMajor, bool kUnbiased>
TRIMAT_INLINE void decompose_panel(uint32 panel, uint32 low_panel) {
  const uint32 lane = opaque(threadIdx.x) % 32;
  uint4 values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if constexpr (kKMajor) {
      values[i] = load_shared<uint4>(panel + HopperSwizzle::offset(lane, i * kVectorBytes));
    } else {
      const auto at_k = [&](int k) {
        return __float_as_uint(load_shared<float>(panel + HopperSwizzle::offset(k, 4 * lane)));
      };
      values[i] = {at_k(4 * i), at_k(4 * i + 1), at_k(4 * i + 2), at_k(4 * i + 3)};
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    uint4 high, low;
    decompose<kUnbiased>(values[i].x, high.x, low.x), decompose<kUnbiased>(values[i].y, high.y, low.y);
    decompose<kUnbiased>(values[i].z, high.z, low.z), decompose<kUnbiased>(values[i].w, high.w, low.w);
    store_shared(panel + HopperSwizzle::offset(lane, i * kVectorBytes), high);
    store_shared(low_panel + HopperSwizzle::offset(lane, i * kVectorBytes), low);
  }
}

// A warp's 16 rows of a block of a.
template <class Tile, bool kUnbiased>
struct DecomposedRows {
  static constexpr int kSteps = Tile::kSteps, kAdded = kUnbiased ? kSteps / 2 : kSteps;
  uint32 high[kSteps][4], low[kSteps][4];

  DecomposedRows() = default;
  TRIMAT_INLINE DecomposedRows(Tile a, int row) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      a.template load_fragment<false>(high[step], row, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) decompose<kUnbiased>(high[step][i], high[step][i], low[step][i]);
      pin(high[step]), pin(low[step]);
    }
  }

  // Starts the block's product, over kUnscale. With kUnbiased it lacks the second half of the high pieces'.
  template <int kCount>
  TRIMAT_INLINE void issue(float (&product)[kCount], uint32 high_tile, uint32 low_tile) const {
    const auto b_high = SharedOperand<true>::at(high_tile), b_low = SharedOperand<true>::at(low_tile);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma<float>(product, low[step], b_high.step(step), step > 0);
      wgmma<float>(product, high[step], b_low.step(step), true);
    }
#pragma unroll
    for (int step = 0; step < kAdded; ++step) wgmma<float>(product, high[step], b_high.step(step), true);
  }

  // Tensor cores truncate as they accumulate, so they get one block at a time, small terms first, and the
  // blocks are added in ordinary float32. That leaves a sum of one sign too small by about an epsilon, which
  // only a short sum is accurate enough to show. With kUnbiased, the second half of the block is subtracted
  // from the first instead, so that its truncations lean the other way.
  // `release` is called once b has been read.
  template <int kCount, class Release>
  TRIMAT_INLINE void add_to(float (&sums)[kCount], uint32 high_tile, uint32 low_tile, Release release) const {
    float product[kCount];
    const auto add_product = [&](float weight, bool is_last) {
      commit_wgmma();
      wait_for_wgmma<0>();
      pin(product);
      if (is_last) release();
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = fmaf(product[i], weight * kUnscale, sums[i]);
    };
    begin_wgmma();
    issue(product, high_tile, low_tile);
    add_product(kUnbiased ? 2 : 1, !kUnbiased);
    if constexpr (kUnbiased) {  // first + second = 2 * first - (first - second)
      pin(sums);
      begin_wgmma();
#pragma unroll
      for (int step = kAdded; step < kSteps; ++step)
        wgmma<float, -1>(product, high[step], SharedOperand<true>::at(high_tile).step(step), true);
      add_product(-1, true);
    }
  }
};

}  // namespace trimat::sm90
