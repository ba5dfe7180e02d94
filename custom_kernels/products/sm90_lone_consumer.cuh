// The main loop of a consumer that has an SM to itself and a small tile. A block's products then take less
// time than waiting for a stage and releasing one, so those happen while half of the products are under way.
#pragma once
#include "arch/wgmma.cuh"

namespace trimat::sm90 {

// An operand in the first stage, and where it is in the others.
template <class Pipeline, bool kKMajor>
struct StagedOperand {
  SharedOperand<kKMajor> first;

  TRIMAT_INLINE explicit StagedOperand(uint32 address) : first(SharedOperand<kKMajor>::at(address)) {}
  TRIMAT_INLINE SharedOperand<kKMajor> at(uint32 stage, int step) const {
    return SharedOperand<kKMajor>{first.low_word + stage * (Pipeline::kStageBytes >> 4)}.step(step);
  }
};

// Calls multiply(stage, step, accumulate) for each step of `count` blocks. It returns the last stage, whose
// products are still under way, and which is yet to be released.
template <class Pipeline, class Multiply>
TRIMAT_INLINE uint32 multiply_alone(Pipeline pipeline, typename Pipeline::Position& at, int count,
                                    Multiply multiply) {
  static_assert(Pipeline::TileA::kSteps == 4);
  uint32 previous = 0;
  bool has_arrived = false;
#pragma unroll 1
  for (int block = 0; block < count; ++block) {
    if (!has_arrived) pipeline.ring().wait_until_loaded(at);
    const uint32 stage = at.stage;
    at.advance();
    begin_wgmma();
    multiply(stage, 0, block > 0), multiply(stage, 1, true);
    has_arrived = pipeline.ring().loaded(at.stage).is_complete(at.parity);
    commit_wgmma();
    wait_for_wgmma<1>();
    if (block > 0) pipeline.ring().release(previous);
    multiply(stage, 2, true), multiply(stage, 3, true);
    commit_wgmma();
    previous = stage;
  }
  return previous;
}

}  // namespace trimat::sm90
