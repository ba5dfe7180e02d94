// The 3xTF32 product of two staged tiles by wgmma. The block splits the right factor once, where with
// mma.sync each warp splits all of it.
#pragma once
#include "arch/wgmma.cuh"
#include "solves/block.cuh"

namespace trimat::solves {

struct SplitProduct {
  static constexpr int kSteps = 4, kPartBytes = kTile * kLineBytes, kSharedBytes = 2 * kPartBytes;

  uint32 parts;  // in shared memory, on a 1024-byte boundary: the high ones of the right factor, then the low
  uint32 high[kSteps][4], low[kSteps][4];

  // The thread's rows are multiplied by `scales`, which are powers of two.
  TRIMAT_INLINE void set_left(int step, const Block<float>& block, const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      decompose(block.values[i % 2 * 2 + i / 2], scales[i % 2], high[step][i], low[step][i]);
    sm90::pin(high[step]), sm90::pin(low[step]);
  }

  // A block serves as it lies if the even columns of a step come before the odd ones. A barrier must follow.
  template <bool kRowMajor, class Tile>
  TRIMAT_INLINE void set_right(Tile right) const {
    const int row = threadIdx.x % kTile, first_step = threadIdx.x / kTile * 2;
    Eight<float> given[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Tile own = right.from(row, 8 * (first_step + i));
      if constexpr (kRowMajor) {
        given[i] = Eight<float>::read(own.data);
      } else {
#pragma unroll
        for (int col = 0; col < 8; ++col) given[i].at[col] = own(0, col);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* const x = given[i / 2].at + i % 2;
      uint4 upper, lower;
      decompose(x[0], 1, upper.x, lower.x), decompose(x[2], 1, upper.y, lower.y);
      decompose(x[4], 1, upper.z, lower.z), decompose(x[6], 1, upper.w, lower.w);
      const uint32 at = parts + HopperSwizzle::offset(row, (2 * first_step + i) * kVectorBytes);
      store_shared(at, upper), store_shared(at + kPartBytes, lower);
    }
    sm90::publish_to_async();
  }

  // The same for the two complex blocks in a warp's rows of the right factor. Each element of a block makes
  // a step, as in `Terms`.
  TRIMAT_INLINE void set_right(const Block<Complex<float>> (&blocks)[2]) const {
    const int lane = lane_index(), row = Block<Complex<float>>::tile_thread() / 32 * 8 + lane % 8;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto& [first, second] = blocks[i].values;
      uint4 upper, lower;
      decompose(first.re, 1, upper.x, lower.x), decompose(first.im, 1, upper.y, lower.y);
      decompose(second.re, 1, upper.z, lower.z), decompose(second.im, 1, upper.w, lower.w);
      const uint32 at = parts + HopperSwizzle::offset(row, (4 * i + lane / 8) * kVectorBytes);
      sm90::store_matrices<false>(at, upper.x, upper.y, upper.z, upper.w);
      sm90::store_matrices<false>(at + kPartBytes, lower.x, lower.y, lower.z, lower.w);
    }
    sm90::publish_to_async();
  }

  // Tensor cores truncate as they accumulate, so the small products come first. `meanwhile` runs beside them.
  template <class Meanwhile>
  TRIMAT_INLINE void subtract_from(Block<float>* sums, Meanwhile meanwhile) const {
    using Operand = sm90::SharedOperand<true>;
    const Operand right_high = Operand::at(parts), right_low = Operand::at(parts + kPartBytes);
    float product[32];
    sm90::begin_wgmma();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      sm90::wgmma<float>(product, low[step], right_high.step(step), step > 0);
      sm90::wgmma<float>(product, high[step], right_low.step(step), true);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      sm90::wgmma<float>(product, high[step], right_high.step(step), true);
    sm90::commit_wgmma();
    meanwhile();
    sm90::wait_for_wgmma<0>();
    sm90::pin(product);
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[i / 4].values[i % 4] -= product[i];
  }
};

}  // namespace trimat::solves
