// Up to eight rows of a against a row-major b, in 16 bits, which is bound by reading b once. A block takes 64
// columns, and its warps share out k. b goes from memory straight into the fragments of d.mT = b.mT @ a.mT.
#include "arch/dependent_launch.cuh"
#include "arch/sm80.cuh"
#include "products/split_k.cuh"

namespace trimat {

using In = Config::In;
constexpr int kMostWarps = Config::kMostWarps, kCols = 64, kInFlight = 2;

// 16 of k. A lane has four of them: of one row of a, and of eight columns of b.
struct Slice {
  uint32 a[4];
  uint4 b[4];

  // So many terms are left of each. The others are zero.
  TRIMAT_INLINE void read(const uint16* row, int64 a_step, int of_a, const In* cols, int64 b_step, int of_b) {
#pragma unroll
    for (int i = 0; i < 4; ++i, row = opaque(row + a_step), cols = opaque(cols + b_step)) {
      a[i] = i < of_a ? __ldca(row) : 0;
      b[i] = i < of_b ? __ldcg(reinterpret_cast<const uint4*>(cols)) : uint4{};
    }
  }

  // For the lane's columns 2j and 2j + 1.
  TRIMAT_INLINE void add_to(float (&sums)[4], int j) const {
    const auto along_k = [&](int i, int odd) {
      return __byte_perm((&b[i].x)[j], (&b[i + 1].x)[j], odd ? 0x7632 : 0x5410);
    };
    sm80::mma<In>(sums, {along_k(0, 0), along_k(0, 1), along_k(2, 0), along_k(2, 1)},
                  {a[0] | a[1] << 16, a[2] | a[3] << 16});
  }
};

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(32 * trimat::kMostWarps, 18 / trimat::kMostWarps)
    trimat_few_rows(const __grid_constant__ trimat::SplitProduct args) {
  using namespace trimat;
  __shared__ float of_warps[kMostWarps][8][kCols + 1];
  const Product& p = args.product;
  const uint32 across = ceil_div(p.n, kCols);
  const Elements<In, Config::Out, float> matrix{p, BatchIndex::of(args.block() / across, p.batch)};
  const int warps = blockDim.x / 32, warp = warp_index(), group = lane_index() / 4, member = lane_index() % 4;
  const int left = args.block() % across * kCols, own = left + 8 * group;
  const Range own_k = args.own_k();
  const int first = own_k.begin + 16 * warp + 4 * member, apart = 16 * warps;
  const int64 a_step = p.a_strides.col, b_step = p.b_strides.row;
  auto row = static_cast<const uint16*>(p.a) + p.a_strides.start(matrix.batch) + p.a_strides.at(group, first);
  auto cols = static_cast<const In*>(p.b) + p.b_strides.start(matrix.batch) + first * b_step + own;
  const int of_a = group < p.m ? own_k.end - first : 0, of_b = own < p.n ? own_k.end - first : 0;
  wait_for_previous_kernel();
  let_next_kernel_start();

  float sums[4][4] = {};
#pragma unroll 1
  for (int done = 0; done + 16 * warp < own_k.end - own_k.begin;) {
    Slice slices[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, done += apart, row += apart * a_step, cols += apart * b_step)
      slices[i].read(row, a_step, of_a - done, cols, b_step, of_b - done);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float product[4] = {};  // tensor cores truncate as they accumulate
#pragma unroll
      for (const Slice& slice : slices) slice.add_to(product, j);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[j][i] += product[i];
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) of_warps[warp][2 * member + i % 2][8 * group + i / 2] = sums[i / 4][i % 4];
  __syncthreads();
#pragma unroll 2
  for (int i = threadIdx.x; i < p.m * kCols; i += blockDim.x) {
    float total = 0;
#pragma unroll
    for (int other = 0; other < kMostWarps; ++other)
      if (other < warps) total += of_warps[other][i / kCols][i % kCols];
    if (left + i % kCols < p.n) matrix.store(i / kCols, left + i % kCols, total, args.own_offset());
  }
}
