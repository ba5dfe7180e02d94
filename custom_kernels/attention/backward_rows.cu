// Fills in the RowPairs of the backward pass. Eight lanes take a query.
#include "arch/dependent_launch.cuh"
#include "attention/backward.cuh"
#include "attention/weighing.cuh"

namespace trimat {

constexpr int kThreads = 256, kLanes = 8, kRows = kThreads / kLanes, kPerLane = 8;

template <class T>
struct alignas(16) Run {
  T x[kPerLane];
};

TRIMAT_INLINE float own_products(const Backward& g, BatchIndex batch, int row) {
  using In = Config::In;
  using Out = Config::Out;
  const Attention& p = g.forward;
  const In* grad =
      static_cast<const In*>(g.grad_out) + g.grad_out_strides.start(batch) + g.grad_out_strides.at(row, 0);
  const Out* out = static_cast<const Out*>(p.out) + p.out_strides.start(batch) + p.out_strides.at(row, 0);
  const int lane = threadIdx.x % kLanes;
  float sum = 0;
  if (p.vector_out) {
#pragma unroll 2
    for (int col = lane * kPerLane; col < p.value_size; col += kLanes * kPerLane) {
      const auto a = *reinterpret_cast<const Run<In>*>(grad + col);
      const auto b = *reinterpret_cast<const Run<Out>*>(out + col);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) sum += convert<float>(a.x[i]) * convert<float>(b.x[i]);
    }
  } else {
    for (int col = lane; col < p.value_size; col += kLanes)
      sum +=
          convert<float>(grad[col * g.grad_out_strides.col]) * convert<float>(out[col * p.out_strides.col]);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    trimat_attention_backward_rows(const __grid_constant__ Backward g) {
  const Attention& p = g.forward;
  const uint32 per_matrix = g.padded_queries / kRows;
  const BatchIndex batch = BatchIndex::of(blockIdx.x / per_matrix, p.batch);
  const int row = blockIdx.x % per_matrix * kRows + threadIdx.x / kLanes;
  wait_for_previous_kernel();
  let_next_kernel_start();

  float top_score = 0, sum = 0, mean = 0;
  if (row < p.queries) {
    const float* pair = static_cast<const float*>(p.statistics) + p.statistics_strides.start(batch);
    top_score = pair[p.statistics_strides.at(row, 0)], sum = pair[p.statistics_strides.at(row, 1)];
    mean = own_products(g, batch, row);
    if (g.grad_statistics && threadIdx.x % kLanes == 0)
      mean -=
          sum *
          g.grad_statistics[g.grad_statistics_strides.start(batch) + g.grad_statistics_strides.at(row, 1)];
  }
  mean = Lanes{kLanes}.reduce(mean, [](float a, float b) { return a + b; });
  if (threadIdx.x % kLanes) return;
  RowPair& pair = g.rows_of(batch)[row / 2];
  pair.top_score[row % 2] = top_score;
  pair.share[row % 2] = Share<Config::In>::of_sum(sum);
  pair.mean[row % 2] = sum == 0 ? 0 : float(p.scale * p.inner_scale) * mean;
  pair.seed[row % 2] = p.seeds ? Dropout::seed(p, batch, row) : 0;
}

}  // namespace trimat
