// The third pass of 3xFP16: writes the pieces of the scaled factors, along k and with the triangle's zeros.
#include "products/fp16x3/factor.cuh"

namespace trimat::fp16x3 {

constexpr int kWarps = 8;

TRIMAT_INLINE void split_pair(const float* x, float scale, uint32& high, uint32& low) {
  const float first = x[0] * scale, second = x[1] * scale;
  high = pack_pair<Half>(first, second);
  low = pack_pair<Half>((first - convert<float>(Half{uint16(high)})) * kLowScale,
                        (second - convert<float>(Half{uint16(high >> 16)})) * kLowScale);
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    trimat_fp16x3_split(const __grid_constant__ PassArguments args) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (*args.refused) return;

  // Backwards, since L2 still holds what the first pass read last.
  const uint32 block = gridDim.x - 1 - blockIdx.x;
  const Strip strip = Strip::of(args, block / args.slices);
  const Entries entries = strip.entries(args);
  const Factor& factor = entries.factor;
  if (strip.top >= factor.rows) return;
  const int row = strip.top + threadIdx.x % 32 / 4 * 4;
  const int64 pitch = ceil_div(args.k, kRows) * 8LL;
  uint4* to = args.pieces[strip.which] + (int64(strip.matrix) * factor.rows + row) * pitch + threadIdx.x % 4;
  const float4 units = *reinterpret_cast<const float4*>(args.summary(strip.which, strip.matrix, kUnit) + row);
  const int first = (block % args.slices * kWarps + threadIdx.x / 32) * kRows;
#pragma unroll 1
  for (int left = first; left < args.k; left += args.slices * kWarps * kRows) {
    if (!factor.band.touches(strip.top / 64 * 64, left, 64, kRows)) continue;  // a consumer has 64 rows
    float x[4][8];
    entries.load_square(x, strip.top, left);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = reciprocal_of_unit(i == 0   ? units.x
                                             : i == 1 ? units.y
                                             : i == 2 ? units.z
                                                      : units.w);
      uint4 high, low;
      split_pair(x[i], scale, high.x, low.x), split_pair(x[i] + 2, scale, high.y, low.y);
      split_pair(x[i] + 4, scale, high.z, low.z), split_pair(x[i] + 6, scale, high.w, low.w);
      if (row + i < factor.rows) to[i * pitch + left / 4] = high, to[i * pitch + left / 4 + 4] = low;
    }
  }
}

}  // namespace trimat::fp16x3
