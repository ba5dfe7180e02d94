// Follows PyTorch's products of masked panels. Where a masked zero met NaN or Inf, it computes d again.
#include "products/recompute.cuh"

namespace trimat::panels {

constexpr int kCols = 128;  // of a warp's slab

// Such a value of b reaches a whole column of its panel, and one of a reaches a whole row. Panels start at
// multiples of 16, so a look at every 16th row and column finds them all.
template <class Read>
TRIMAT_INLINE bool is_reached(int top, int left, Read read) {
  bool found = false;
#pragma unroll
  for (int i = lane_index(); i < kCols; i += 32) {
    found |= !is_finite(read(top, left + i));
    if (Config::kTriangularB) found |= !is_finite(read(top + i % 16, left + i / 16 * 16));
  }
  return __any_sync(kAllLanes, found);
}

}  // namespace trimat::panels

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    trimat_mend_panels(const __grid_constant__ trimat::Product p) {
  using namespace trimat;
  using namespace trimat::panels;
  using Sum = Accumulator<Config::In>;
  constexpr int kWarps = Config::kThreads / 32, kCount = kCols / 2;
  const int64 across = ceil_div(p.n, kCols), per_matrix = across * ceil_div(p.m, kSlabRows);
  for (int64 slab = int64(blockIdx.x) * kWarps + warp_index(); slab < per_matrix * p.batch_count();
       slab += int64(gridDim.x) * kWarps) {
    const BatchIndex batch = BatchIndex::of(slab / per_matrix, p.batch);
    const int top = slab % per_matrix / across * kSlabRows, left = slab % across * kCols;
    const Config::Out* d = static_cast<const Config::Out*>(p.d) + p.d_strides.start(batch);
    const auto read = [&](int row, int col) {
      return row < p.m && col < p.n ? convert<Sum>(d[p.d_strides.at(row, col)]) : Sum(0);
    };
    if (!is_reached(top, left, read)) continue;

    Sum sums[1][kCount];
    uint64 spoiled = 0;
    for_each_in_slab<kCount>(top, left, [&](int i, int row, int col) {
      const Sum x = read(row, col);
      sums[0][i] = is_nan(x) ? x : Sum(0), spoiled |= uint64(is_nan(x)) << i;
    });
    Parked<Sum, kCount> parked;
    recompute_suspects<Config::In, Config::kTriangularB>(sums, p, batch, top, left, {0, ceil_div(p.k, 16)},
                                                         parked);
    const Elements<Config::In, Config::Out, Sum> matrix{p, batch};
    for (; spoiled; spoiled &= spoiled - 1) {
      const int i = __ffsll(spoiled) - 1;
      matrix.store(top + lane_index() / 4 + fragment_row(i), left + lane_index() % 4 * 2 + fragment_column(i),
                   parked[i]);
    }
  }
}
