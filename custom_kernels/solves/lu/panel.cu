// LU of a panel, or of a whole matrix, in one launch.
//
// A job holds kWidth columns over their full height in the shared memory of a block, or of a cluster. It
// applies the columns of earlier jobs as they are published, and then factors its own in registers. So only
// the last of its updates is on the critical path: the others are look-ahead.
//
// A job's columns do not get the interchanges of later jobs. swaps.cu applies those.
#include "arch/cluster.cuh"
#include "arch/dependent_launch.cuh"
#include "arch/element_copy.cuh"
#include "solves/dataflow.cuh"
#include "solves/lu/elimination.cuh"

namespace trimat::solves::lu {

using T = Config::T;
constexpr int kWidth = Config::kWidth, kRows = Config::kRows;  // a thread has kRows rows, 32 apart
constexpr bool kCluster = Config::kCluster;
constexpr int kWarpRows = 32 * kRows, kMostWarps = Config::kMostThreads / 32, kMostBlocks = 8;
constexpr int kPerVector = kVectorBytes / sizeof(T);
constexpr int kRankShift = 16;  // between blocks, a row is named by its block's rank and its place there

struct alignas(kVectorBytes) Vector {
  T at[kPerVector];
};

// While a job factors its column j, entry i of a row is that of column (j + i) % kWidth.
struct Row {
  Vector vectors[kWidth / kPerVector + 1];  // one more, against bank conflicts

  TRIMAT_INLINE T& operator[](int i) { return reinterpret_cast<T*>(vectors)[i]; }

  template <int kCount>
  TRIMAT_INLINE void read(T (&values)[kWidth]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kPerVector) {
      const Vector vector = vectors[i / kPerVector];
#pragma unroll
      for (int k = 0; k < kPerVector; ++k) values[i + k] = vector.at[k];
    }
  }
  template <int kCount>
  TRIMAT_INLINE void write(const T (&values)[kWidth]) {
#pragma unroll
    for (int i = 0; i < kCount; i += kPerVector) {
      Vector vector;
#pragma unroll
      for (int k = 0; k < kPerVector; ++k) vector.at[k] = values[i + k];
      vectors[i / kPerVector] = vector;
    }
  }
};

// The best row of each warp, or of each block, and the row that the winner displaces.
struct Search {
  Row rows[kMostBlocks], diagonal;
  Candidate<T> candidates[kMostBlocks];
};

// The rows that an earlier job's interchanges bring to its diagonal block, and those that they send down.
struct Exchanged {
  T raised[kWidth][kWidth + 1], lowered[kWidth][kWidth + 1];
  int words[kMostBlocks];  // one from each block of a cluster
};

struct Shared {
  Search of_warps[2], of_blocks[1 + kCluster];
  Row corner[kWidth];  // the columns of an earlier job's diagonal block
  Row u[kWidth];       // the rows beside it
  Exchanged exchanged[1 + kCluster];
  int pivots[kWidth];
  uint64 barriers[2];
  uint32 slot;
};
static_assert(sizeof(Shared) <= Config::kFixedBytes && kMostWarps <= kMostBlocks && kWidth <= 32);

struct Job {
  const Elimination& p;
  Shared& s;
  sm90::AllToAll& cluster;
  T* block;  // column-major
  int pitch;
  int rank, top, rows;  // this block's part of the height
  BatchIndex matrix;
  int left;  // the job's first column

  TRIMAT_INLINE T& at(int row, int col) const { return block[col * pitch + row]; }
  TRIMAT_INLINE T* lu(int row, int col) const {
    return static_cast<T*>(p.lu) + p.lu_strides.start(matrix) + col * p.lu_strides.col + row;
  }
  TRIMAT_INLINE int* pivots() const { return p.pivots + p.pivots_strides.start(matrix); }
  TRIMAT_INLINE int cols() const { return min(kWidth, p.cols - left); }
  TRIMAT_INLINE int steps_from(int column) const { return min(kWidth, min(p.rows, p.cols) - column); }
  // This thread's first row, where those above `first` are finished.
  TRIMAT_INLINE int first_row(int first) const {
    return (rank ? 0 : first) + threadIdx.x / 32 * kWarpRows + lane_index();
  }

  TRIMAT_INLINE void start_loading() const {
    const auto a = View<const T>::of(p.a, p.a_strides, matrix).from(top, left);
    if (a.row_stride <= a.col_stride) {
      for (int row = threadIdx.x; row < rows; row += blockDim.x) {
#pragma unroll
        for (int col = 0; col < kWidth; ++col)
          sm80::copy_element_async(col < cols(), &at(row, col), &a(row, min(col, cols() - 1)));
      }
    } else {
      const int col = threadIdx.x % kWidth;
      for (int row = threadIdx.x / kWidth; row < rows; row += blockDim.x / kWidth)
        sm80::copy_element_async(col < cols(), &at(row, col), &a(row, min(col, cols() - 1)));
    }
  }

  TRIMAT_INLINE void store(int first, int end) const {
    for (int row = first + threadIdx.x; row < end; row += blockDim.x) {
      T values[kWidth];
      T* to = lu(top + row, left);
#pragma unroll
      for (int col = 0; col < kWidth; ++col) values[col] = at(row, col);
#pragma unroll
      for (int col = 0; col < kWidth; ++col) store_if(col < cols(), to + col * p.lu_strides.col, values[col]);
    }
  }

  // ---- Applying the job whose first column is `first`

  TRIMAT_INLINE void apply(int first) const {
    const int steps = steps_from(first), i = threadIdx.x % kWidth, row = first_row(first + kWidth);
    for (int col = threadIdx.x / kWidth; col < kWidth; col += blockDim.x / kWidth)
      sm80::copy_element_async(i < steps, &s.corner[col][i],
                               lu(first + min(i, steps - 1), first + min(col, steps - 1)));
    int pivot = first + i;
    if (threadIdx.x < steps) pivot = __ldcg(pivots() + first + i) - 1 - p.before;
    T l[kRows][kWidth] = {};
    const T* from = lu(top + row, first);
#pragma unroll
    for (int k = 0; k < kWidth; ++k, from += p.lu_strides.col) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) load_if(row + 32 * r < rows, from + 32 * r, l[r][k]);
    }
    if (threadIdx.x < kWidth) s.pivots[i] = pivot;
    sm80::commit_copies(), sm80::wait_for_copies<0>();
    __syncthreads();

    const Exchanged& exchanged = interchange(first);
    if (threadIdx.x < kWidth) solve_column(exchanged, first, steps);
    __syncthreads();
    if (row - lane_index() < rows) subtract_product(l, row);
  }

  // Moves the displaced rows down, and gives every block those that take their place.
  TRIMAT_INLINE const Exchanged& interchange(int first) const {
    const int i = threadIdx.x % kWidth, target = s.pivots[i];
    int raised = target, lowered = first + i;
    bool stays_down = target >= first + kWidth;
#pragma unroll
    for (int k = kWidth - 1; k >= 0; --k) {
      const int other = s.pivots[k];
      if (k < i && other == raised) raised = first + k;
      if (k < i && other == lowered) lowered = first + k;
      stays_down &= k <= i || other != target;
    }
    const auto is_here = [&](int row) { return !kCluster || uint32(row - top) < p.chunk_rows; };
    Exchanged& exchanged = s.exchanged[kCluster ? cluster.inbox() : 0];
    const int first_col = threadIdx.x / kWidth, col_step = blockDim.x / kWidth;
    for (int col = first_col; col < kWidth; col += col_step) {
      if (is_here(raised)) tell_all(exchanged.raised[i][col], at(raised - top, col));
      if (rank == 0) tell_all(exchanged.lowered[i][col], at(lowered, col));
    }
    if constexpr (kCluster) {
      if (threadIdx.x < p.chunks) cluster.send(threadIdx.x, exchanged.words[rank], 0);
      cluster.receive(2 * kWidth * kWidth * sizeof(T) + 4 * p.chunks);
    } else {
      __syncthreads();
    }
    for (int col = first_col; col < kWidth && stays_down && is_here(target); col += col_step)
      at(target - top, col) = exchanged.lowered[i][col];
    return exchanged;
  }

  TRIMAT_INLINE void tell_all(T& slot, T value) const {
    if constexpr (kCluster) {
      for (int other = 0; other < p.chunks; ++other) cluster.send(other, slot, value);
    } else {
      slot = value;
    }
  }

  TRIMAT_INLINE void solve_column(const Exchanged& exchanged, int first, int steps) const {
    const int col = threadIdx.x;
    T x[kWidth];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) x[k] = exchanged.raised[k][col];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      T multipliers[kWidth];
      s.corner[k].read<kWidth>(multipliers);
#pragma unroll
      for (int i = k + 1; i < kWidth; ++i) x[i] = fma(-multipliers[i], x[k], x[i]);
    }
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      s.u[k][col] = x[k];
      if (rank == 0 && k < steps) at(first + k, col) = x[k];
    }
  }

  // The products are added up first, so an entry is rounded at its own size only once for each job.
  TRIMAT_INLINE void subtract_product(const T (&l)[kRows][kWidth], int row) const {
#pragma unroll 1
    for (int col = 0; col < kWidth; col += kPerVector) {
      T sums[kRows][kPerVector];
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        const Vector u = s.u[k].vectors[col / kPerVector];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
#pragma unroll
          for (int c = 0; c < kPerVector; ++c)
            sums[r][c] = k ? fma(l[r][k], u.at[c], sums[r][c]) : l[r][k] * u.at[c];
        }
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int c = 0; c < kPerVector; ++c)
          sums[r][c] = (row + 32 * r < rows ? at(row + 32 * r, col + c) : 0) - sums[r][c];
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int c = 0; c < kPerVector; ++c)
          store_shared_if(row + 32 * r < rows, shared_address(&at(row + 32 * r, col + c)), sums[r][c]);
      }
    }
  }

  // ---- Factoring its own columns

  // The unfinished part of a thread's rows. Each step shifts it by a column, so the loop need not be
  // unrolled.
  struct Active {
    T a[kRows][kWidth];
    int finished[kRows];  // -1, or 0 for a row that may still become a pivot
    int row, threads;
    int pivot = 0, failure = 0;  // thread j keeps column j's pivot
  };

  TRIMAT_INLINE void factor() const {
    Active own;
    own.row = first_row(left);
    own.threads = kCluster ? blockDim.x : 32 * ceil_div(rows - left, kWarpRows);
    if (threadIdx.x >= own.threads) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      own.finished[r] = -(own.row + 32 * r >= rows);
#pragma unroll
      for (int col = 0; col < kWidth; ++col) own.a[r][col] = at(min(own.row + 32 * r, rows - 1), col);
    }
    const int steps = steps_from(left);
    int j = 0;
#pragma unroll 1
    for (; j < min(steps, Config::kPhases > 1 ? kWidth / 2 : kWidth); ++j) eliminate<kWidth>(own, j);
#pragma unroll 1
    for (; Config::kPhases > 1 && j < steps; ++j) eliminate<kWidth / 2>(own, j);
    if (rank == 0 && threadIdx.x < steps) pivots()[left + threadIdx.x] = p.before + own.pivot + 1;
    if (rank == 0 && threadIdx.x == 0) p.report(matrix, left, own.failure);
  }

  // One column. At most kLive columns are unfinished.
  template <int kLive>
  TRIMAT_INLINE void eliminate(Active& own, int j) const {
    const int lane = lane_index(), diagonal = left + j;
    const bool has_diagonal = rank == 0 && threadIdx.x == j;
    Search& of_warps = s.of_warps[j % 2];
    propose<kLive>(own, of_warps);
    if (has_diagonal) of_warps.diagonal.write<kLive>(own.a[0]);
    sm90::sync_threads(1, own.threads);

    Search& search = kCluster ? s.of_blocks[cluster.inbox()] : of_warps;
    if constexpr (kCluster) {
      if constexpr (Config::kPublish == 2) {
        const int row = best_of_warps(of_warps, blockDim.x / 32).row;
        if (uint32(row - (own.row - lane)) < kWarpRows) {
          write_row<kLive>(own, row, of_warps.rows[threadIdx.x / 32]);
          __syncwarp();
          propose_to_cluster(of_warps, search, j, row);
        }
      } else if (threadIdx.x < 32)
        propose_to_cluster(of_warps, search, j, best_of_warps(of_warps, blockDim.x / 32).row);
      cluster.receive(p.chunks * (kWidth * sizeof(T) + 4) + kWidth * sizeof(T));
    }
    const Candidate<T> best = kCluster ? best_of_blocks(search) : best_of_warps(search, own.threads / 32);
    const int winner = kCluster ? best.row >> kRankShift : uint32(best.row - left) / kWarpRows;
    const int row = !kCluster ? best.row : winner == rank ? best.row % (1 << kRankShift) : -kWarpRows;
    if constexpr (!kCluster && Config::kPublish == 2) {
      if (uint32(row - (own.row - lane)) < kWarpRows) write_row<kLive>(own, row, search.rows[winner]);
      sm90::sync_threads(1, own.threads);
    }
    T u[kWidth];
    search.rows[winner].read<kLive>(u);

    // A lane for each column writes the row of U, and interchanges the finished multipliers.
    const bool keeps_column = threadIdx.x < kWidth, is_finished = lane < j;
    const int entry = (lane - j) & (kWidth - 1);
    T raised = 0, lowered = 0;
    if (keeps_column) {
      raised = !kCluster && is_finished ? at(row, lane) : search.rows[winner][entry];
      lowered = kCluster ? search.diagonal[entry] : at(diagonal, lane);
    }

    if (uint32(row - (own.row - lane)) < kWarpRows) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (own.row + 32 * r == row) search.diagonal.read<kLive>(own.a[r]);
      }
    }
    if (has_diagonal)
      own.finished[0] = -1, own.pivot = kCluster ? winner * p.chunk_rows + best.row % (1 << kRankShift) : row;
    if (best.magnitude == 0 && !own.failure) own.failure = j + 1;

    T l[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) l[r] = own.a[r][0];
    Pivot<T>(best.magnitude, u[0]).divide(l);
#pragma unroll
    for (int col = 1; col < kLive; ++col) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) own.a[r][col - 1] = fma(-l[r], u[col], own.a[r][col]);
    }
    const uint32 column = shared_address(&at(own.row, j));
#pragma unroll
    for (int r = 0; r < kRows; ++r) store_shared_if(!own.finished[r], column + 32 * r * sizeof(T), l[r]);
    if (keeps_column && is_finished && row >= 0) at(row, lane) = lowered;
    if (keeps_column && rank == 0) at(diagonal, lane) = raised;
  }

  template <int kLive>
  TRIMAT_INLINE void propose(const Active& own, Search& search) const {
    Magnitude<T> magnitudes[kRows], largest = -1;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      magnitudes[r] = magnitude_of(own.a[r][0]) | own.finished[r], largest = max(largest, magnitudes[r]);
    int slot = kRows - 1;
#pragma unroll
    for (int r = kRows - 2; r >= 0; --r) slot = magnitudes[r] == largest ? r : slot;
    const Candidate<T> best = Candidate<T>{largest, own.row + 32 * slot}.best_in_warp();
    const int warp = threadIdx.x / 32;
    if (lane_index() == 0) search.candidates[warp] = best;
    if constexpr (Config::kPublish == 0) write_row<kLive>(own, best.row, search.rows[warp]);
    if constexpr (Config::kPublish == 1) {
      T chosen[kWidth];
#pragma unroll
      for (int col = 0; col < kLive; ++col) {
        chosen[col] = own.a[0][col];
#pragma unroll
        for (int r = 1; r < kRows; ++r) chosen[col] = slot == r ? own.a[r][col] : chosen[col];
      }
      if (own.row + 32 * slot == best.row) search.rows[warp].write<kLive>(chosen);
    }
  }

  template <int kLive>
  static TRIMAT_INLINE void write_row(const Active& own, int row, Row& to) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (own.row + 32 * r == row) to.write<kLive>(own.a[r]);
    }
  }

  static TRIMAT_INLINE Candidate<T> best_of_warps(const Search& search, int warps) {
    return search.candidates[min(lane_index(), warps - 1)].best_in_warp();
  }

  TRIMAT_INLINE Candidate<T> best_of_blocks(Search& search) const {
    const int other = min(lane_index(), p.chunks - 1);
    return Candidate<T>{magnitude_of(search.rows[other][0]), search.candidates[other].row}.best_in_warp();
  }

  // By one warp. The rows go whole, with their finished multipliers.
  TRIMAT_INLINE void propose_to_cluster(Search& of_warps, Search& of_blocks, int j, int row) const {
    const int lane = lane_index(), entry = lane % kWidth, col = (j + entry) % kWidth;
    const int warp = uint32(row - (rank ? 0 : left)) / kWarpRows;
    const T proposed = col < j ? at(row, col) : of_warps.rows[warp][entry];
    const T displaced = rank ? 0 : col < j ? at(left + j, col) : of_warps.diagonal[entry];
    __syncwarp();
    if (lane < p.chunks) cluster.send(lane, of_blocks.candidates[rank].row, rank << kRankShift | row);
#pragma unroll
    for (int turn = 0; turn < kMostBlocks; turn += 32 / kWidth) {
      const int other = turn + lane / kWidth;
      if (other < p.chunks) cluster.send(other, of_blocks.rows[rank][entry], proposed);
      if (other < p.chunks && rank == 0) cluster.send(other, of_blocks.diagonal[entry], displaced);
    }
  }
};

TRIMAT_INLINE uint32 draw_ticket(const Elimination& p, Shared& s, sm90::AllToAll& cluster, int rank) {
  const Dataflow flow{static_cast<uint32*>(p.signals), &s.slot};
  if constexpr (!kCluster) return flow.ticket();
  const uint32 ticket = !flow.words ? blockIdx.x / p.chunks : rank ? 0 : flow.ticket();
  int (&words)[kMostBlocks] = s.exchanged[cluster.inbox()].words;
  __syncthreads();
  if (threadIdx.x < p.chunks) cluster.send(threadIdx.x, words[rank], int(ticket));
  cluster.receive(4 * p.chunks);
  return words[0];
}

extern "C" __global__ void __launch_bounds__(Config::kMostThreads, Config::kLeastBlocks)
    trimat_solve_lu_panel(const __grid_constant__ Elimination p) {
  extern __shared__ __align__(16) char memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  sm90::AllToAll cluster{};
  if constexpr (kCluster) cluster = sm90::AllToAll::start(s.barriers);
  const int rank = kCluster ? blockIdx.x % p.chunks : 0, top = rank * p.chunk_rows;
  const Dataflow flow{static_cast<uint32*>(p.signals), &s.slot};
  const uint32 jobs = ceil_div(p.cols, kWidth), factoring = ceil_div(min(p.rows, p.cols), kWidth);
  wait_for_previous_kernel();
  let_next_kernel_start();

  do {
    const uint32 ticket = draw_ticket(p, s, cluster, rank);
    if (ticket >= jobs * p.matrices()) break;
    // The matrices of a wave take turns, so that few jobs wait, and what they read is still in L2.
    const uint32 first_matrix = ticket / (p.wave * jobs) * p.wave, turn = ticket - first_matrix * jobs;
    const uint32 wave = min(uint32(p.wave), p.matrices() - first_matrix);
    const uint32 index = turn / wave, matrix = first_matrix + turn % wave;
    const Job job{p,
                  s,
                  cluster,
                  reinterpret_cast<T*>(memory + Config::kFixedBytes),
                  p.chunk_rows + 1,
                  rank,
                  top,
                  min(p.chunk_rows, p.rows - top),
                  BatchIndex::of(matrix, p.batch),
                  int(index) * kWidth};
    const uint32 sequence = matrix * p.chunks;
    job.start_loading();
    for (int earlier = 0, published = 0; earlier < min(index, factoring); ++earlier) {
      if (earlier == published) published = flow.wait_beyond(earlier, sequence, sequence + rank);
      job.apply(earlier * kWidth);
    }
    sm80::commit_copies(), sm80::wait_for_copies<0>();
    __syncthreads();
    int unstored = job.rows;
    if (index < factoring) {
      job.factor();
      __syncthreads();
      unstored = rank ? 0 : job.left;
      job.store(unstored, job.rows);
      if (index + 1 < jobs) flow.publish(index + 1, sequence + rank);
    }
    job.store(0, unstored);
  } while (flow.words);
  if constexpr (kCluster) sm90::sync_cluster();
}

}  // namespace trimat::solves::lu
