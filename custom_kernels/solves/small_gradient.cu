// The gradient x of a Cholesky factorization of order up to kOrder, from the factor a and its gradient b.
// It solves 2 * a.mT @ x @ a = the lower triangle of a.mT @ b, mirrored, in shared memory. x may be b.
#include "arch/overlap.cuh"
#include "solves/system.cuh"

namespace trimat::solves {

using Stored = Config::T;
using T = Accumulator<Stored>;
// A thread works on kChunk rows of its kColumns columns at a time, which share their loads of the factor.
constexpr int kOrder = Config::kOrder, kChunk = Config::kChunk, kLanes = kOrder < 32 ? kOrder : 32;
constexpr int kColumns = kOrder / kLanes, kPitch = kOrder + 1;

struct alignas(16) Chunk {
  T of[kChunk];
};

struct Shared {
  Chunk chunks[kOrder * (kOrder / kChunk + 1) / 2];  // panel by panel, from the diagonal down
  T reciprocals[kOrder];                             // of the diagonal
  T square[kOrder * kPitch];

  TRIMAT_INLINE T& at(int row, int col) { return square[row * kPitch + col]; }
  // The factor's columns from `left` on, by row.
  TRIMAT_INLINE Chunk* panel(int left) { return chunks + left / kChunk * (2 * kOrder - left - kChunk) / 2; }
};
static_assert(sizeof(Shared) == Config::kMatrixBytes);

// The thread's columns of the square, or its rows.
struct Lines {
  Shared& shared;
  int n, along, across;

  TRIMAT_INLINE T& operator()(int line, int index) const {
    return shared.square[(threadIdx.x % kLanes + line * kLanes) * across + index * along];
  }

  // Turns each into scale * factor.mT @ line.
  TRIMAT_INLINE void multiply(T scale) const {
    for (int top = 0; top < n; top += kChunk) {
      Chunk sums[kColumns] = {};
      add_terms(sums, top, top);
#pragma unroll
      for (int i = 0; i < kColumns * kChunk; ++i)
        (*this)(i / kChunk, top + i % kChunk) = scale * sums[i / kChunk].of[i % kChunk];
    }
  }

  // Turns each into the x with factor.mT @ x = line.
  TRIMAT_INLINE void solve() const {
    for (int top = (n - 1) / kChunk * kChunk; top >= 0; top -= kChunk) {
      Chunk sums[kColumns] = {}, x[kColumns];
      add_terms(sums, top, top + kChunk);
#pragma unroll
      for (int k = kChunk - 1; k >= 0; --k) {
        const Chunk row = shared.panel(top)[top + k];
#pragma unroll
        for (int line = 0; line < kColumns; ++line) {
          x[line].of[k] = ((*this)(line, top + k) - sums[line].of[k]) * shared.reciprocals[top + k];
#pragma unroll
          for (int i = 0; i < k; ++i) sums[line].of[i] = fma(row.of[i], x[line].of[k], sums[line].of[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < kColumns * kChunk; ++i)
        (*this)(i / kChunk, top + i % kChunk) = x[i / kChunk].of[i % kChunk];
    }
  }

 private:
  // Those of the entries from `first` on, for the chunk at `top`.
  TRIMAT_INLINE void add_terms(Chunk (&sums)[kColumns], int top, int first) const {
#pragma unroll 4
    for (int k = first; k < n; ++k) {
      const Chunk row = shared.panel(top)[k];
#pragma unroll
      for (int line = 0; line < kColumns; ++line) {
        const T entry = (*this)(line, k);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) sums[line].of[i] = fma(row.of[i], entry, sums[line].of[i]);
      }
    }
  }
};

}  // namespace trimat::solves

extern "C" __global__ void __launch_bounds__(32)
    trimat_solve_small_gradient(const __grid_constant__ trimat::Substitution p) {
  using namespace trimat;
  using namespace trimat::solves;
  extern __shared__ __align__(16) char memory[];
  Shared& shared = reinterpret_cast<Shared*>(memory)[threadIdx.x / kLanes];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint64 flat = (uint64(blockIdx.x) * blockDim.x + threadIdx.x) / kLanes;
  const bool has_matrix = flat < p.batch[0] * p.batch[1] * p.batch[2];
  const BatchIndex matrix = BatchIndex::of(has_matrix ? flat : 0, p.batch);
  const auto factor = View<const Stored>::of(p.a, p.a_strides, matrix);
  const auto grad = View<const Stored>::of(p.b, p.b_strides, matrix);
  const auto x = View<Stored>::of(p.x, p.x_strides, matrix);

  // Calls `visit(i, row, col)` for the thread's i-th element of a chunk of rows.
  const auto each = [](int top, auto visit) {
#pragma unroll
    for (int i = 0; i < kColumns * kChunk; ++i)
      visit(i, top + i % kChunk, int(threadIdx.x % kLanes) + i / kChunk * kLanes);
  };
  for (int top = 0; top < p.n; top += kChunk) {
    Stored of_factor[kColumns * kChunk] = {}, of_grad[kColumns * kChunk] = {};
    each(top, [&](int i, int row, int col) {
      const bool counts = has_matrix & (col <= row) & (row < p.n);
      load_if(counts, &factor(row, col), of_factor[i]), load_if(counts, &grad(row, col), of_grad[i]);
    });
    each(top, [&](int i, int row, int col) {
      if (col < top + kChunk)
        shared.panel(col - col % kChunk)[row].of[col % kChunk] = convert<T>(of_factor[i]);
      shared.at(row, col) = convert<T>(of_grad[i]);
    });
  }
  for (int col = threadIdx.x % kLanes; col < kOrder; col += kLanes)
    shared.reciprocals[col] = col < p.n ? 1 / shared.panel(col - col % kChunk)[col].of[col % kChunk] : 0;
  __syncwarp();

  Lines lines{shared, p.n, kPitch, 1};
  lines.multiply(0.25);  // a half is for the mean with the transpose
  __syncwarp();
  for (int top = 0; top < p.n; top += kChunk) {
    T images[kColumns * kChunk];
    each(top, [&](int i, int row, int col) { images[i] = row < col && col < p.n ? shared.at(col, row) : 0; });
    each(top, [&](int i, int row, int col) {
      if (row < col) shared.at(row, col) = images[i];
    });
  }
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn, lines.along = 1, lines.across = kPitch) {
    __syncwarp();
    lines.solve();
  }
  __syncwarp();
  for (int top = 0; top < p.n; top += kChunk) {
    each(top, [&](int, int row, int col) {
      const T sum = shared.at(row, col) + shared.at(col, row);
      store_if(has_matrix & (row < p.n) & (col < p.n), &x(row, col), convert<Stored>(sum));
    });
  }
}
