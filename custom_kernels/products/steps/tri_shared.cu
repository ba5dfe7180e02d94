// Step 4: the block loads 128x32 slices of Q and K once, and its threads take them from shared memory.
#include "products/steps/score_tile.cuh"

namespace trimat {

constexpr int kSlice = 32;

// A slice lies transposed, so that one 16-byte read gives a thread four of its rows. The XOR spreads the
// transposing writes over all 32 banks.
struct Slice {
  float4 vectors[kSlice][kBlock / 4];

  TRIMAT_INLINE void write(uint32 row, uint32 quad, float4 x) {
    float* first = &vectors[4 * quad][(row / 4) ^ quad].x + row % 4;
    first[0] = x.x, first[kBlock] = x.y, first[2 * kBlock] = x.z, first[3 * kBlock] = x.w;
  }

  // Entry 4 * quad + e of the eight rows of the thread at `place`.
  TRIMAT_INLINE void read(uint32 place, uint32 quad, int e, float (&x)[kOwned]) const {
    const float4* first = &vectors[4 * quad + e][place ^ quad];
    const float4 near = first[0], far = first[kBlock / 8];
    x[0] = near.x, x[1] = near.y, x[2] = near.z, x[3] = near.w;
    x[4] = far.x, x[5] = far.y, x[6] = far.z, x[7] = far.w;
  }
};

}  // namespace trimat

// Two blocks share an SM, so that one multiplies while the other loads or stores.
extern "C" __global__ void __launch_bounds__(trimat::kThreads, 2)
    trimat_tri_shared(const __grid_constant__ trimat::Product p) {
  using namespace trimat;
  __shared__ Slice query_slice, key_slice;
  const ScoreTile tile(p);
  if (tile.idle()) return;

  float sums[kOwned][kOwned] = {};
  for (uint32 h = 0; h < tile.depth(); h += kSlice) {
    // Eight neighbouring threads load one 128-byte line. Four passes of single loads would spill registers.
#pragma unroll(Config::kAligned ? 4 : 1)
    for (int pass = 0; pass < kBlock * 8 / kThreads; ++pass) {
      const uint32 row = pass * (kThreads / 8) + threadIdx.x / 8, quad = threadIdx.x % 8;
      query_slice.write(row, quad,
                        tile.load_four<Config::kAligned>(tile.query(tile.top + row), h + 4 * quad));
      key_slice.write(row, quad, tile.load_four<Config::kAligned>(tile.key(tile.left + row), h + 4 * quad));
    }
    __syncthreads();

#pragma unroll 1
    for (uint32 quad = 0; quad < kSlice / 4; ++quad) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        float queries[kOwned], keys[kOwned];
        query_slice.read(tile.y, quad, e, queries);
        key_slice.read(tile.x, quad, e, keys);
#pragma unroll
        for (int i = 0; i < kOwned; ++i) {
#pragma unroll
          for (int j = 0; j < kOwned; ++j) sums[i][j] += queries[i] * keys[j];
        }
      }
    }
    __syncthreads();
  }
  tile.store_vectors(sums);
}
