// LU of a narrow panel that is too tall for a block or a cluster, in place and through L2.
//
// A job eliminates one column in one chunk of rows, and proposes the chunk's pivot for the next. It waits for
// all jobs of the column before, which have lower tickets, so the launch ends on any number of SMs.
#include "arch/dependent_launch.cuh"
#include "arch/shared_memory.cuh"
#include "solves/dataflow.cuh"
#include "solves/lu/elimination.cuh"

namespace trimat::solves::lu {

using T = Config::T;
constexpr int kWidth = Config::kWidth, kThreads = Config::kThreads;

// A copy, since the next column's jobs overwrite the row itself. After the chunks' comes the diagonal's.
struct alignas(16) Proposal {
  Candidate<T> candidate;
  T row[kWidth];
};
static_assert(sizeof(Proposal) == Config::kProposalBytes);

struct Shared {
  Candidate<T> of_warps[kThreads / 32];
  T pivot_row[kWidth], diagonal_row[kWidth];
  uint32 slot;
};
static_assert(sizeof(Shared) <= Config::kSharedBytes);

TRIMAT_INLINE Candidate<T> best_in_block(Candidate<T> own, Shared& s) {
  own = own.best_in_warp();
  if (lane_index() == 0) s.of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return s.of_warps[lane_index() % (kThreads / 32)].best_in_warp();
}

// Eliminates column j, unless it is -1, and proposes a pivot for the next.
TRIMAT_INLINE void run_job(const Elimination& p, Shared& s, uint32 flat_matrix, int j, int chunk) {
  const BatchIndex matrix = BatchIndex::of(flat_matrix, p.batch);
  const auto lu = View<T>::of(p.lu, p.lu_strides, matrix);
  const auto proposals = [&](int column) {
    return static_cast<Proposal*>(p.handoff) + (2 * int64(flat_matrix) + column % 2) * (p.chunks + 1);
  };
  const int top = chunk * p.chunk_rows, rows = min(p.chunk_rows, p.rows - top), col = threadIdx.x;
  T a[kWidth] = {};
  const auto load = [&](int i) {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      const bool is_needed = j < 0 ? c == 0 : j + c < p.cols;
      load_if(is_needed && i < rows, &lu(top + i, max(j, 0) + c), a[c]);
    }
  };
  load(threadIdx.x);

  Candidate<T> pivot{-1, kNoRow}, next = pivot;
  if (j >= 0) {
    const Proposal* seen = proposals(j);
    for (int other = threadIdx.x; other < p.chunks; other += kThreads)
      pivot = pivot.or_better(seen[other].candidate);
    pivot = best_in_block(pivot, s);
    if (col < p.cols) {
      const T raised = seen[pivot.row / p.chunk_rows].row[col], lowered = seen[p.chunks].row[col];
      if (col >= j) s.pivot_row[col - j] = raised, s.diagonal_row[col - j] = lowered;
      if (col < j && pivot.row / p.chunk_rows == chunk) lu(pivot.row, col) = lowered;
      if (chunk == 0) lu(j, col) = raised;
    }
    if (chunk == 0 && threadIdx.x == 0) {
      p.pivots[p.pivots_strides.start(matrix) + j] = p.before + pivot.row + 1;
      p.report(matrix, j, pivot.magnitude == 0);
    }
    __syncthreads();
  }

  for (int i = threadIdx.x; i < rows; i += kThreads, load(i)) {
    const int row = top + i;
    if (row <= j) continue;
    if (j >= 0) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) a[c] = row == pivot.row ? s.diagonal_row[c] : a[c];
      T l[1] = {a[0]};
      divide_by_pivot(l, s.pivot_row[0]);
      lu(row, j) = l[0];
#pragma unroll
      for (int c = 1; c < kWidth; ++c) {
        a[c - 1] = fma(-l[0], s.pivot_row[c], a[c]);
        store_if(j + c < p.cols, &lu(row, j + c), a[c - 1]);
      }
    }
    next = next.or_better({magnitude_of(a[0]), row});
  }
  if (j + 1 == p.cols) return;
  next = best_in_block(next, s);
  Proposal* own = proposals(j + 1);
  if (threadIdx.x == 0) own[chunk].candidate = next;
  if (col < p.cols) own[chunk].row[col] = lu(next.row, col);
  if (col < p.cols && chunk == 0) own[p.chunks].row[col] = lu(j + 1, col);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    trimat_solve_lu_tall(const __grid_constant__ Elimination p) {
  extern __shared__ __align__(16) char memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  const Dataflow flow{static_cast<uint32*>(p.signals), &s.slot};
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint32 of_column = p.matrices() * p.chunks;
  for (uint32 ticket; (ticket = flow.ticket()) / of_column <= p.cols;) {
    const uint32 round = ticket / of_column, matrix = ticket % of_column / p.chunks;
    if (round) flow.wait_beyond(round * p.chunks - 1, matrix, matrix);
    run_job(p, s, matrix, int(round) - 1, ticket % p.chunks);
    __syncthreads();
    if (threadIdx.x == 0) count_release(flow.words + 1 + matrix);
  }
}

}  // namespace trimat::solves::lu
