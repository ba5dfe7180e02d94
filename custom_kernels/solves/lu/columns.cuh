// The critical path of LU: a job eliminates its own columns in registers, with one barrier for each.
//
// It hands each column's multipliers on through L2 with the flag in the data, as solves/handoff.cuh does.
// The next job applies them as they come, and so is ready to go on a moment after the last.
#pragma once
#include "arch/signals.cuh"
#include "solves/lu/job.cuh"

namespace trimat::solves::lu {

template <class Config>
class Columns {
  using T = typename Config::T;
  static constexpr int kWidth = Config::kWidth, kRows = Config::kRows, kLength = Vector<T>::kLength;
  static constexpr int kWords = sizeof(T) / 4;  // of a handed multiplier
  static constexpr bool kCluster = Config::kCluster;
  // It applies the last kFollowed columns before its own one by one. Only the rows of their diagonal and of
  // its own are ever displaced, and those are a thread's first kTopRows.
  static constexpr int kFollowed = Config::kFollowed, kTopRows = (kFollowed + kWidth + 31) / 32;
  static constexpr int kHandedColumns = kFollowed + kWidth;  // after which no job reads a column's words
  static_assert(kFollowed % kWidth == 0 && kTopRows <= kRows);
  using Row = lu::Row<T, kWidth>;

  // The best row of each warp, or of each block.
  struct Proposals {
    Row rows[kMostWarps];
    Candidate<T> candidates[kMostWarps];
  };
  static_assert(kMostBlocks <= kMostWarps);

 public:
  struct Shared {
    Proposals of_warps[2], of_blocks[1 + kCluster];
  };

  // The rows from `first` on are unfinished. Gives 0, or the first zero pivot of its own, counted from 1.
  static TRIMAT_INLINE int factor(const PanelJob<Config>& job, Shared& s, int first) {
    const int threads = kCluster ? blockDim.x : 32 * ceil_div(job.rows - first, job.kWarpRows);
    if (32 * warp_index() >= threads) {
      // A barrier of only the busy warps would do, but racecheck then loses track of the others.
      for (; first < job.left + job.steps_from(job.left); ++first) sync_from_anywhere();
      return 0;
    }
    Columns own{job, s, first, threads};
#pragma unroll 1
    for (; kFollowed && first < job.left; first += kWidth) own.follow(first);
    return own.eliminate_all();
  }

 private:
  const PanelJob<Config>& job;
  Shared& s;
  int row, threads, warp = warp_index();
  // The unfinished columns. A row stays in its registers, and only its place in the matrix changes.
  T a[kRows][kWidth];
  int places[kRows];  // -1 for a row that does not exist
  // The last warp stores each row of U, a lane for each entry.
  T* u_entry;
  int u_count;  // the steps for which this lane has one

  TRIMAT_INLINE Columns(const PanelJob<Config>& job, Shared& s, int first, int threads)
      : job(job), s(s), row(job.first_row(first)), threads(threads) {
    u_entry = opaque(job.lu(first, job.left + lane_index()));
    u_count = opaque(job.rank == 0 && warp + 1 == threads / 32 ? job.cols() - lane_index() : 0);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      places[r] = row + 32 * r < job.rows ? job.top + row + 32 * r : -1;
#pragma unroll
      for (int col = 0; col < kWidth; ++col) a[r][col] = job.at(job.or_spare(row + 32 * r), col);
    }
  }

  TRIMAT_INLINE void interchange(int k, int pivot) {
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      places[r] = places[r] == pivot ? k : r < kTopRows && places[r] == k ? pivot : places[r];
  }

  // If this thread has the row in that place.
  template <int kLive>
  TRIMAT_INLINE void write(int place, Row& to) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (places[r] == place) to.template write<kLive>(a[r]);
    }
  }

  // By one warp, to every block of the cluster.
  template <int kLive>
  TRIMAT_INLINE void forward(const Row& from, Row& slot) const {
    constexpr int kPieces = kLive / kLength;
    const int piece = lane_index() % kPieces;
    const Vector<T> vector = from.vectors[piece];
#pragma unroll
    for (int turn = 0; turn < kMostBlocks; turn += 32 / kPieces) {
      const int other = turn + lane_index() / kPieces;
      if (other < job.p.chunks) job.cluster.send(other, slot.vectors[piece], vector);
    }
  }

  // The next row of U, from this job's column j on. The one after it begins `step` entries later.
  TRIMAT_INLINE void store_u(Row& u, int j, int64 step) {
    store_if(j < u_count, u_entry, u[lane_index() % kWidth]);
    u_entry += step;
  }

  // ---- The handoff. A word has 32 bits of a multiplier, the place of its pivot, and a flag for the job.

  // Where a thread's rows lie in one column after another. A row is known by the place that it has when the
  // column's job begins its own columns.
  struct Handed {
    uint64* starts[kTopRows + 1];  // the last serves all rows that are never displaced
    int stride;
    uint32 flag;

    TRIMAT_INLINE uint64* at(int r, int ahead = 0) const {
      return starts[min(r, kTopRows)] + (r < kTopRows ? 0 : 32 * r * kWords) + ahead * stride;
    }
    TRIMAT_INLINE void advance() {
#pragma unroll
      for (int r = 0; r <= kTopRows; ++r) starts[r] += stride;
    }
  };

  // For the job that begins at `first`. A top row that is finished, or does not exist, stands for the last.
  TRIMAT_INLINE Handed handed_by(int first) const {
    const int64 column = int64(job.flat_matrix) * kHandedColumns + first % kHandedColumns;
    uint64* const words = static_cast<uint64*>(job.p.handoff) + column * job.p.rows * kWords;
    Handed handed{{}, job.p.rows * kWords, opaque((uint32(job.p.before + first) / 8 | 0x8000) << 16)};
#pragma unroll
    for (int r = 0; r < kTopRows; ++r)
      handed.starts[r] = opaque(words + (places[r] >= first ? places[r] : job.p.rows - 1) * kWords);
    if (kTopRows < kRows) handed.starts[kTopRows] = opaque(words + (job.top + row) * kWords);
    return handed;
  }

  // Applies the columns of the job that begins at `first`.
  TRIMAT_INLINE void follow(int first) {
    using Words = uint64[kRows][kWords];
    Handed handed = handed_by(first);
    const uint32 flag = handed.flag;
    const auto fetch = [&](Words& words, int j, int ahead) {
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        load_relaxed_if(j + ahead < kWidth && (r < kTopRows || places[r] >= 0), handed.at(r, ahead),
                        words[r]);
    };
    const auto take = [&](int j, Words& words, Words& next) {
      for (;; fetch(words, j, 0), fetch(next, j, 1)) {
        uint32 others = 0;
#pragma unroll
        for (int i = 0; i < kRows * kWords; ++i) others |= uint32(words[i / kWords][i % kWords] >> 32) ^ flag;
        if (others >> 16 == 0) break;
      }
      __syncwarp();
      const int k = first + j, pivot = words[0][0] >> 32 & 0xffff;
      T l[kRows], u[kWidth];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        uint32 bits[kWords];
#pragma unroll
        for (int i = 0; i < kWords; ++i) bits[i] = words[r][i];
        memcpy(&l[r], bits, sizeof(T));
      }
      fetch(words, j, 2), handed.advance();
      Row& shared = share(k, pivot);
      shared.template read<kWidth>(u);
      interchange(k, pivot);
#pragma unroll
      for (int i = 0; i < kRows * kWidth; ++i)
        a[i % kRows][i / kRows] = fma(-l[i % kRows], u[i / kRows], a[i % kRows][i / kRows]);
      store_u(shared, 0, 1);
    };
    Words even, odd;
#pragma unroll
    for (int i = 0; i < kRows * kWords; ++i)
      even[i / kWords][i % kWords] = odd[i / kWords][i % kWords] = uint64(flag) << 32;
    fetch(even, 0, 0), fetch(odd, 0, 1);
#pragma unroll 1
    for (int j = 0; j < kWidth; j += 2) take(j, even, odd), take(j + 1, odd, even);
  }

  // Gives every thread the row in this place.
  TRIMAT_INLINE Row& share(int k, int place) const {
    bool has_it = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) has_it |= places[r] == place;
    Proposals& local = s.of_warps[k % 2];
    if (has_it) write<kWidth>(place, local.rows[0]);
    if constexpr (!kCluster) {
      sync_from_anywhere();
      return local.rows[0];
    } else {
      Proposals& inbox = s.of_blocks[job.cluster.inbox()];
      if (__any_sync(kAllLanes, has_it)) __syncwarp(), forward<kWidth>(local.rows[0], inbox.rows[0]);
      sync_from_anywhere();
      if (threadIdx.x < job.p.chunks) job.cluster.send(threadIdx.x, inbox.candidates[job.rank].row, 0);
      job.cluster.receive(kWidth * sizeof(T) + 4 * job.p.chunks);
      return inbox.rows[0];
    }
  }

  // ---- Its own columns. Each step shifts `a` by a column, so that the loop need not be unrolled.

  struct Progress {
    Candidate<T> proposed;  // by one lane of each warp. The others have no row.
    Handed handed;
    bool hands[kRows];
    int pivot = 0;  // thread j keeps that of column j
    int failure = 0;
  };

  TRIMAT_INLINE int eliminate_all() {
    const int steps = job.steps_from(job.left);
    Progress progress{search(job.left), handed_by(job.left)};
#pragma unroll
    for (int r = 0; r < kRows; ++r) progress.hands[r] = places[r] >= job.left;
    int j = 0;
#pragma unroll 1
    for (; j < min(steps, kWidth / 2); ++j) eliminate<kWidth>(j, progress);
#pragma unroll 1
    for (; j < steps; ++j) eliminate<kWidth / 2>(j, progress);
    if (job.rank == 0 && threadIdx.x < steps)
      job.pivots()[job.left + threadIdx.x] = job.p.before + progress.pivot + 1;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      job.store_row(job.or_spare(row + 32 * r), places[r], min(places[r] - job.left, steps));
    return progress.failure;
  }

  TRIMAT_INLINE Candidate<T> search(int k) const {
    Magnitude<T> magnitudes[kRows];
    Candidate<T> own{-1, kNoRow};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      magnitudes[r] = places[r] >= k ? magnitude_of(a[r][0]) : -1;
      own.magnitude = max(own.magnitude, magnitudes[r]);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      own.row = min(own.row, magnitudes[r] == own.magnitude ? places[r] : kNoRow);
    return {own.magnitude, own.best_lane() == lane_index() ? own.row : kNoRow};
  }

  static TRIMAT_INLINE int best_of(const Proposals& proposals, int count) {
    Candidate<T> own = proposals.candidates[lane_index() % kMostWarps];
    if (lane_index() >= count) own.magnitude = -1;
    return own.best_lane();
  }

  // At most kLive columns are unfinished.
  template <int kLive>
  TRIMAT_INLINE void eliminate(int j, Progress& progress) {
    const int k = job.left + j;
    Proposals& local = s.of_warps[j % 2];
    if (progress.proposed.row != kNoRow) local.candidates[warp] = progress.proposed;
    write<kLive>(progress.proposed.magnitude < 0 ? kNoRow : progress.proposed.row, local.rows[warp]);
    sync_from_anywhere();
    Proposals& all = kCluster ? s.of_blocks[job.cluster.inbox()] : local;
    if constexpr (kCluster) {
      if (warp == 0) forward<kLive>(local.rows[best_of(local, threads / 32)], all.rows[job.rank]);
      if (warp == (threads > 32)) {
        const Candidate<T> best = local.candidates[best_of(local, threads / 32)];
        if (lane_index() < job.p.chunks) job.cluster.send(lane_index(), all.candidates[job.rank], best);
      }
      job.cluster.receive(job.p.chunks * (kLive * sizeof(T) + sizeof(Candidate<T>)));
    }
    const int best =
        !kCluster && !kFollowed && threads == 32 ? 0 : best_of(all, kCluster ? job.p.chunks : threads / 32);
    T u[kWidth], l[kRows];
    all.rows[best].template read<kLive>(u);
    const int pivot = all.candidates[best].row;
#pragma unroll
    for (int r = 0; r < kRows; ++r) l[r] = a[r][0];
    divide_by_pivot(l, u[0]);
    if (u[0] == T{} && !progress.failure) progress.failure = j + 1;
    interchange(k, pivot);
#pragma unroll
    for (int i = kRows; i < kRows * kLive; ++i)
      a[i % kRows][i / kRows - 1] = fma(-l[i % kRows], u[i / kRows], a[i % kRows][i / kRows]);
    if (threadIdx.x == j) progress.pivot = pivot;

#pragma unroll
    for (int r = 0; kFollowed && r < kRows; ++r) {
      uint32 bits[kWords];
      uint64 words[kWords];
      memcpy(bits, &l[r], sizeof(T));
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = uint64(progress.handed.flag | pivot) << 32 | bits[i];
      store_relaxed_if(progress.hands[r], progress.handed.at(r), words);
    }
    progress.handed.advance();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (places[r] >= 0) job.at(row + 32 * r, j) = l[r];
    }
    store_u(all.rows[best], j, job.p.lu_strides.col + 1);
    progress.proposed = search(k + 1);
  }
};

}  // namespace trimat::solves::lu
