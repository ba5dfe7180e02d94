// Applies all columns of a finished job to a later one: their interchanges, a triangular solve and a product.
#pragma once
#include "solves/lu/job.cuh"

namespace trimat::solves::lu {

template <class Config>
struct BlockUpdate {
  using T = typename Config::T;
  static constexpr int kWidth = Config::kWidth, kRows = Config::kRows, kLength = Vector<T>::kLength;
  static constexpr int kVectors = kWidth / kLength;
  static constexpr bool kCluster = Config::kCluster;

  // The rows that the interchanges bring to the finished job's diagonal block, and those that they send down.
  struct Exchanged {
    Vector<T> raised[kVectors][kWidth + 1], lowered[kVectors][kWidth];
    int words[kMostBlocks];  // one from each block of a cluster
  };
  struct Shared {
    Exchanged exchanged[1 + kCluster];
    Row<T, kWidth> corner[kWidth];  // the columns of that diagonal block
    Row<T, kWidth> u[kWidth];       // the rows beside it
    int pivots[kWidth];
  };

  const PanelJob<Config>& job;
  Shared& s;
  int first;  // the finished job's first column

  TRIMAT_INLINE void apply() const {
    const int steps = job.steps_from(first), i = threadIdx.x % kWidth, row = job.first_row(first + kWidth);
    int pivot = first + i;
    if (threadIdx.x < steps) pivot = __ldcg(job.pivots() + first + i) - 1 - job.p.before;
#pragma unroll 1
    for (int col = threadIdx.x / kWidth; col < kWidth; col += blockDim.x / kWidth) {
      const T* from = job.lu(first + min(i, steps - 1), first + min(col, steps - 1));
      sm80::copy_element_async(i < steps, &s.corner[col][i], from);
    }
    const bool has_rows = row - lane_index() < job.rows;
    T l[kRows][kWidth] = {};
    if (has_rows) {
      const T* from = job.lu(job.top + row, first);
#pragma unroll
      for (int k = 0; k < kWidth; ++k, from += job.p.lu_strides.col) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) load_if(row + 32 * r < job.rows, from + 32 * r, l[r][k]);
      }
    }
    if (threadIdx.x < kWidth) s.pivots[i] = pivot;
    sm80::commit_copies(), sm80::wait_for_copies<0>();
    __syncthreads();

    const Exchanged& exchanged = interchange();
    if (threadIdx.x < kWidth) solve_column(exchanged, steps);
    __syncthreads();
    if (has_rows) subtract_product(l, row);
  }

 private:
  // Moves the displaced rows down, and gives every block those that take their place.
  TRIMAT_INLINE const Exchanged& interchange() const {
    Exchanged& exchanged = s.exchanged[kCluster ? job.cluster.inbox() : 0];
    const int i = threadIdx.x % kWidth, target = s.pivots[i], step = blockDim.x / kWidth;
    const auto is_here = [&](int row) { return !kCluster || uint32(row - job.top) < job.p.chunk_rows; };
    bool stays_down = target >= first + kWidth;
    if (threadIdx.x < kVectors * kWidth) {
      int raised = target, lowered = first + i;
#pragma unroll
      for (int k = kWidth - 1; k >= 0; --k) {
        const int other = s.pivots[k];
        if (k < i && other == raised) raised = first + k;
        if (k < i && other == lowered) lowered = first + k;
        stays_down &= k <= i || other != target;
      }
#pragma unroll 1
      for (int v = threadIdx.x / kWidth; v < kVectors; v += step) {
        if (is_here(raised)) tell_all(exchanged.raised[v][i], raised - job.top, v);
        if (job.rank == 0) tell_all(exchanged.lowered[v][i], lowered, v);
      }
    }
    if constexpr (kCluster) {
      if (threadIdx.x < job.p.chunks) job.cluster.send(threadIdx.x, exchanged.words[job.rank], 0);
      job.cluster.receive(2 * kWidth * kWidth * sizeof(T) + 4 * job.p.chunks);
    } else {
      __syncthreads();
    }
#pragma unroll 1
    for (int v = threadIdx.x / kWidth; v < kVectors && stays_down && is_here(target); v += step) {
      const Vector<T> vector = exchanged.lowered[v][i];
#pragma unroll
      for (int c = 0; c < kLength; ++c) job.at(target - job.top, v * kLength + c) = vector.at[c];
    }
    return exchanged;
  }

  TRIMAT_INLINE void tell_all(Vector<T>& slot, int row, int v) const {
    Vector<T> vector;
#pragma unroll
    for (int c = 0; c < kLength; ++c) vector.at[c] = job.at(row, v * kLength + c);
    if constexpr (kCluster) {
#pragma unroll
      for (int other = 0; other < kMostBlocks; ++other) {
        if (other < job.p.chunks) job.cluster.send(other, slot, vector);
      }
    } else {
      slot = vector;
    }
  }

  TRIMAT_INLINE void solve_column(const Exchanged& exchanged, int steps) const {
    const int col = threadIdx.x;
    T x[kWidth];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) x[k] = exchanged.raised[col / kLength][k].at[col % kLength];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      T multipliers[kWidth];
      s.corner[k].template read<kWidth>(multipliers);
#pragma unroll
      for (int i = k + 1; i < kWidth; ++i) x[i] = fma(-multipliers[i], x[k], x[i]);
    }
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      s.u[k][col] = x[k];
      if (job.rank == 0 && k < steps) job.at(first + k, col) = x[k];
    }
  }

  // The products are added up first, so an entry is rounded at its own size only once for each job.
  TRIMAT_INLINE void subtract_product(const T (&l)[kRows][kWidth], int row) const {
    constexpr int kRun = kRows < 4 ? kRows : 4;
#pragma unroll 1
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int run = 0; run < kRows; run += kRun) {
        T given[kRun][kLength], sums[kRun][kLength];
#pragma unroll
        for (int i = 0; i < kRun * kLength; ++i)
          given[i % kRun][i / kRun] =
              job.at(job.or_spare(row + 32 * (run + i % kRun)), v * kLength + i / kRun);
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          const Vector<T> u = s.u[k].vectors[v];
#pragma unroll
          for (int i = 0; i < kRun * kLength; ++i) {
            T& sum = sums[i / kLength][i % kLength];
            const T factor = l[run + i / kLength][k];
            sum = k ? fma(factor, u.at[i % kLength], sum) : factor * u.at[i % kLength];
          }
        }
#pragma unroll
        for (int i = 0; i < kRun * kLength; ++i) {
          const int r = i % kRun, c = i / kRun, own = row + 32 * (run + r);
          if (own < job.rows) job.at(job.or_spare(own), v * kLength + c) = given[r][c] - sums[r][c];
        }
      }
    }
  }
};

}  // namespace trimat::solves::lu
