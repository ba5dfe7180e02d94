// Causal softmax of stored rows that fit in the registers of a warp, or of a part of one. They are bound by
// the count of instructions, so the lanes take single elements, at distances that the compiler knows.
#include "attention/softmax_row.cuh"

namespace trimat {

using In = Config::In;
using Out = Config::Out;
using Sum = Accumulator<In>;
constexpr int kLanes = Config::kRowLanes, kPerThread = Config::kPerThread, kRun = 4;
using Run = RegisterTile<Sum, 1, kRun>;

// Those of a lane's runs that start before the key `end`.
template <class Visit>
TRIMAT_INLINE void for_each_run(int end, Visit visit) {
#pragma unroll
  for (int run = 0; run < kPerThread / kRun; ++run) {
    if (run > 0 && run * kRun * kLanes >= end) break;
    visit(run);
  }
}

// Counted from the lane's first.
TRIMAT_INLINE constexpr int key_of(int run, int i) { return (run * kRun + i) * kLanes; }

TRIMAT_INLINE int64 offset(int key, const Strides& strides) {
  return Config::kIsContiguous ? key : key * strides.col;
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSM)
    trimat_softmax_short(const __grid_constant__ Attention p) {
  const uint64 flat = uint64(blockIdx.x) * (Config::kThreads / kLanes) + threadIdx.x / kLanes;
  const auto row = SoftmaxRow<In, Out>::of(p, flat);
  const int lane = threadIdx.x % kLanes, seen_end = row.seen_end - lane, end = row.end - lane;
  const In* scores = row.scores + offset(lane, p.q_strides);
  const bool* key_mask = row.key_mask + offset(lane, p.key_mask_strides);
  Out* out = row.out + offset(lane, p.out_strides);
  const auto is_masked = [&](int key) {
    return key < seen_end && !key_mask[offset(key, p.key_mask_strides)];
  };
  const In hidden = convert<In>(minus_infinity<float>());
  wait_for_previous_kernel();

  In held[kPerThread / kRun][kRun];
  for_each_run(row.seen_end, [&](int run) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      held[run][i] = hidden;
      load_if(key_of(run, i) < seen_end, scores + offset(key_of(run, i), p.q_strides), held[run][i]);
    }
  });
  if (p.key_mask) {
    uint32 masked = 0;
#pragma unroll 16  // more loads in flight would spill
    for (int i = 0; i < kPerThread; ++i) masked |= uint32(is_masked(i * kLanes)) << i;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (masked >> i & 1) held[i / kRun][i % kRun] = hidden;
    }
  }

  Run runs[kPerThread / kRun] = {};
  RegisterTile<Sum, 1, 1> largest{minus_infinity<Sum>()};
  for_each_run(row.seen_end, [&](int run) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) runs[run].x[i] = convert<Sum>(held[run][i]);
    row_max(runs[run], largest.x, Lanes{1});
  });
  Sum base[1] = {largest.x[0]}, sum[1] = {};
  row_max(largest, base, Lanes{kLanes});
  let_next_kernel_start();
  for_each_run(row.seen_end, [&](int run) {
    exp_of_difference(runs[run], base, Sum(kLog2E));
    row_sum(runs[run], sum);
  });
  join_row_sums(sum, Lanes{kLanes});

  const Sum inverse = sum[0] == 0 ? 0 : reciprocal(sum[0]);  // 0 for a row that saw no key
  for_each_run(row.end, [&](int run) {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      store_if(key_of(run, i) < end, out + offset(key_of(run, i), p.out_strides),
               convert<Out>(runs[run].x[i] * inverse));
  });
  if (rarely(is_nan(inverse))) {  // hidden keys get zeros all the same
#pragma unroll 1
    for (int key = 0; key < end; key += kLanes)
      store_if(key >= seen_end || (p.key_mask && is_masked(key)), out + offset(key, p.out_strides), Out{});
  }
  if (Config::kOptions & kStatistics && lane == 0) store_row_statistics(p, flat, base[0], sum[0]);
}

}  // namespace trimat
