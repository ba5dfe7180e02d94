// The gradient x of a Cholesky factorization of order up to kOrder, from the factor a and its gradient b.
// It solves 2 * a.mH @ x @ a = the lower triangle of a.mH @ b, mirrored, in shared memory. x may be b.
#include "arch/dependent_launch.cuh"
#include "solves/system.cuh"

namespace trimat::solves {

using Stored = Config::T;
using T = Accumulator<Stored>;
// Loops over chunks: with a whole column in registers, compiling takes ten seconds.
constexpr int kOrder = Config::kOrder, kChunk = Config::kChunk, kPitch = kOrder + 1;

struct alignas(16) Chunk {
  T of[kChunk];
};

struct Shared {
  Chunk chunks[kOrder * (kOrder / kChunk + 1) /
               2];        // of the conjugate factor: panel by panel, from the diagonal down
  T reciprocals[kOrder];  // of its diagonal
  T square[kOrder * kPitch];

  TRIMAT_INLINE T& at(int row, int col) { return square[row * kPitch + col]; }
  // The factor's columns from `left` on, by row.
  TRIMAT_INLINE Chunk* panel(int left) { return chunks + left / kChunk * (2 * kOrder - left - kChunk) / 2; }
  TRIMAT_INLINE T& factor(int row, int col) { return panel(col - col % kChunk)[row].of[col % kChunk]; }
};
static_assert(sizeof(Shared) == Config::kMatrixBytes);

// A thread's column of the square, or its row. It has zeros from n to the end of its last chunk.
struct Line {
  Shared& shared;
  int n, start, step;

  TRIMAT_INLINE T& operator[](int index) const { return shared.square[start + index * step]; }

  // Turns into scale * factor.mH @ this.
  TRIMAT_INLINE void multiply(RealPart<T> scale) const {
    for (int top = 0; top < n; top += kChunk) {
      const Chunk sums = terms(top, top);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) (*this)[top + i] = sums.of[i] * scale;
    }
  }

  // Turns into the x with factor.mH @ x = this, or with the conjugate of this.
  TRIMAT_INLINE void solve(bool conjugates) const {
    for (int top = (n - 1) / kChunk * kChunk; top >= 0; top -= kChunk) {
      Chunk sums = terms(top, top + kChunk), x;
#pragma unroll
      for (int k = kChunk - 1; k >= 0; --k) {
        const Chunk row = shared.panel(top)[top + k];
        x.of[k] = (conjugate((*this)[top + k], conjugates) - sums.of[k]) * shared.reciprocals[top + k];
#pragma unroll
        for (int i = 0; i < k; ++i) sums.of[i] = fma(row.of[i], x.of[k], sums.of[i]);
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) (*this)[top + i] = x.of[i];
    }
  }

 private:
  // What the entries from `first` on add to the chunk at `top` of factor.mH @ this.
  TRIMAT_INLINE Chunk terms(int top, int first) const {
    Chunk sums = {};
#pragma unroll 4
    for (int k = first; k < n; ++k) {
      const Chunk row = shared.panel(top)[k];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums.of[i] = fma(row.of[i], (*this)[k], sums.of[i]);
    }
    return sums;
  }
};

extern "C" __global__ void __launch_bounds__(64)
    trimat_solve_small_gradient(const __grid_constant__ Substitution p) {
  extern __shared__ __align__(16) char memory[];
  Shared& shared = reinterpret_cast<Shared*>(memory)[threadIdx.x / kOrder];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint64 flat = (uint64(blockIdx.x) * blockDim.x + threadIdx.x) / kOrder;
  const int col = threadIdx.x % kOrder;
  const bool has_column = flat < p.batch[0] * p.batch[1] * p.batch[2] && col < p.n;
  const BatchIndex matrix = BatchIndex::of(has_column ? flat : 0, p.batch);
  const auto factor = View<const Stored>::of(p.a, p.a_strides, matrix);
  const auto grad = View<const Stored>::of(p.b, p.b_strides, matrix);

  for (int top = 0; top < p.n; top += kChunk) {
    Stored of_factor[kChunk] = {}, of_grad[kChunk] = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const bool counts = has_column & (col <= top + i) & (top + i < p.n);
      load_if(counts, &factor(top + i, col), of_factor[i]), load_if(counts, &grad(top + i, col), of_grad[i]);
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (col < top + kChunk) shared.factor(top + i, col) = conjugate(convert<T>(of_factor[i]));
      shared.at(top + i, col) = conjugate(convert<T>(of_grad[i]), p.conjugates_b);
    }
  }
  shared.reciprocals[col] = has_column ? reciprocal_of(shared.factor(col, col)) : T(0);
  __syncthreads();

  if (has_column) Line{shared, p.n, col, kPitch}.multiply(0.25);  // a half is for the mean with the adjoint
  __syncthreads();
#pragma unroll 4
  for (int row = 0; has_column && row < col; ++row) shared.at(row, col) = conjugate(shared.at(col, row));
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    __syncthreads();
    if (has_column) Line{shared, p.n, turn ? col * kPitch : col, turn ? 1 : kPitch}.solve(turn);
  }
  __syncthreads();
  const auto x = View<Stored>::of(p.x, p.x_strides, matrix);
#pragma unroll 4
  for (int row = 0; has_column && row < p.n; ++row)
    x(row, col) =
        convert<Stored>(conjugate(conjugate(shared.at(row, col)) + shared.at(col, row), p.conjugates_x));
}

}  // namespace trimat::solves
