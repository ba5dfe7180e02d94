// Substitution with a triangle that stays in one block's shared memory, beside a system for each thread.
// Once both have arrived, a warp waits for no other.
#include "arch/dependent_launch.cuh"
#include "solves/divisor.cuh"
#include "solves/resident.cuh"

namespace trimat::solves {

using T = Config::T;
using Triangle = PackedTriangle<T>;

// A warp's systems, as rows in shared memory.
struct Systems {
  T* data;
  int count, n, pitch;

  TRIMAT_INLINE T* row(int i) const { return data + i * pitch; }

  TRIMAT_INLINE void fetch(View<const T> b) const {
    const int lane = threadIdx.x % 32;
    if (llabs(b.row_stride) < llabs(b.col_stride)) {
#pragma unroll 1
      for (int first = 0; first < n && lane < count; first += 8)
        fetch_eight(row(lane) + first, 1, &b(lane, first), b.col_stride, n - first);
    } else {
      for (int first = 0; first < count; first += 8)
#pragma unroll 1
        for (int col = lane; col < n; col += 32)
          fetch_eight(row(first) + col, pitch, &b(first, col), b.row_stride, count - first);
    }
  }

  TRIMAT_INLINE void set_to_identity(int top) const {
    const int lane = threadIdx.x % 32;
    if (lane >= count) return;
    for (int first = 0; first < n; first += 8) Eight<T>{}.write(row(lane) + first);
    row(lane)[top + lane] = 1;
  }

  TRIMAT_INLINE void store_along_entries(View<T> x, bool conjugates) const {
    for (int first = 0; first < count; first += 8) {
#pragma unroll 1
      for (int col = threadIdx.x % 32; col < n; col += 32) {
        Eight<T> values;
#pragma unroll
        for (int i = 0; i < 8; ++i) values.at[i] = conjugate(row(first + i)[col], conjugates);
        store_eight(&x(first, col), x.row_stride, values, count - first);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(256, sizeof(Config::T) < 16 ? 2 : 1)
    trimat_solve_resident_substitute(const __grid_constant__ Substitution p) {
  extern __shared__ __align__(16) char memory[];
  const int padded = ceil_div(p.n, 8) * 8, pitch = padded + Triangle::kVector, lane = threadIdx.x % 32;
  Divisor<T>* const divisors = reinterpret_cast<Divisor<T>*>(memory);
  const Triangle triangle{reinterpret_cast<T*>(divisors + padded), p.n};
  const uint32 groups = ceil_div<uint32>(p.columns, blockDim.x);
  const int warp_start = __shfl_sync(kAllLanes, threadIdx.x, 0),
            top = blockIdx.x % groups * blockDim.x + warp_start;
  const Systems systems{triangle.row(padded) + pitch * warp_start, min(p.columns - top, 32), p.n, pitch};
  const System<T> system(p, blockIdx.x / groups, p.upper);
  wait_for_previous_kernel();
  let_next_kernel_start();

  triangle.fetch(system.a);
  if (system.inverts) {
    systems.set_to_identity(top);
  } else {
    systems.fetch(system.b.from(top, 0));
  }
  sm80::commit_copies();
  sm80::wait_for_copies<0>();
  __syncthreads();
  for (int i = threadIdx.x; i < padded; i += blockDim.x)
    divisors[i] = Divisor<T>(p.unit || i >= p.n ? T(1) : triangle.row(i)[i]);
  __syncthreads();
  if (systems.count <= 0) return;

  const View<T> x = system.x.from(top, 0);
  const bool along_systems = llabs(x.row_stride) < llabs(x.col_stride);
  const int start = system.inverts ? top : 0;
#pragma unroll 1
  for (int first = 0; first < p.n; first += 8) {
    Eight<T> own = {};
    if (first >= start)
      own = remainder<false>(
          triangle, [&](int i) { return systems.row(i); }, systems.count, start, first,
          [&](T given) { return system.weighed(given); });
    if (lane < systems.count) {
      if (first >= start) {
        solve_corner<false>(triangle, first, own, [&](int j, T value) {
          return system.kept(top + lane, first + j, divisors[first + j].divide(value));
        });
        own.write(systems.row(lane) + first);
      }
#pragma unroll
      for (T& value : own.at) value = system.stored(value);
      if (along_systems) store_eight(&x(lane, first), x.col_stride, own, p.n - first);
    }
    __syncwarp();
  }
  if (!along_systems) systems.store_along_entries(x, system.conjugates_x);
}

}  // namespace trimat::solves
