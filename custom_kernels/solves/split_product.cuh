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

  // Of the eight float32 columns of a step, as the tensor cores see them.
  template <class T, class Tile>
  static TRIMAT_INLINE Block<float> left_block(Tile left, int step) {
    if constexpr (kComplex<T>)
      return as_real_factor<true>(left.from(Block<T>::row(0), threadIdx.x % 4)(0, 4 * step));
    else
      return Block<T>::read(left, 8 * step);
  }

  // The thread's rows are multiplied by `scales`, which are powers of two.
  TRIMAT_INLINE void set_left(int step, const Block<float>& block, const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      decompose(block.values[i % 2 * 2 + i / 2], scales[i % 2], high[step][i], low[step][i]);
    sm90::pin(high[step]), sm90::pin(low[step]);
  }

  // A block serves as it lies if the even columns of a step come before the odd ones. A barrier must follow.
  template <class T, bool kRowMajor, class Tile>
  TRIMAT_INLINE void set_right(Tile right) const {
    constexpr int kOwnSteps = Block<T>::kHalves, kCols = 4 * kOwnSteps;  // of a step
    const int row = threadIdx.x % kTile, first_step = threadIdx.x / kTile * kOwnSteps;
    Eight<float> given[kOwnSteps];
#pragma unroll
    for (int i = 0; i < kOwnSteps; ++i) {
      const Tile own = right.from(row, kCols * (first_step + i));
      if constexpr (kRowMajor) {
        given[i] = Eight<float>::read(reinterpret_cast<const float*>(own.data));
      } else {
#pragma unroll
        for (int col = 0; col < kCols; ++col) memcpy(given[i].at + col * 8 / kCols, &own(0, col), sizeof(T));
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kOwnSteps; ++i) {
      const float* const x = given[i / 2].at + i % 2;
      uint4 upper, lower;
      decompose(x[0], 1, upper.x, lower.x), decompose(x[2], 1, upper.y, lower.y);
      decompose(x[4], 1, upper.z, lower.z), decompose(x[6], 1, upper.w, lower.w);
      const uint32 at = parts + HopperSwizzle::offset(row, (2 * first_step + i) * kVectorBytes);
      store_shared(at, upper), store_shared(at + kPartBytes, lower);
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
