// LU of a panel, or of a whole matrix, in one launch.
//
// A job applies the columns of earlier jobs as they are finished, and then eliminates its own. Only the last
// columns before its own are on the critical path: the others are look-ahead.
//
// A job's columns do not get the interchanges of later jobs. swaps.cu applies those.
#include "arch/dependent_launch.cuh"
#include "solves/dataflow.cuh"
#include "solves/lu/columns.cuh"
#include "solves/lu/update.cuh"

namespace trimat::solves::lu {

constexpr int kWidth = Config::kWidth;
constexpr bool kCluster = Config::kCluster;

struct Shared {
  BlockUpdate<Config>::Shared update;
  Columns<Config>::Shared columns;
  uint64 barriers[2];
  uint32 slot;
};
static_assert(sizeof(Shared) <= Config::kFixedBytes);

TRIMAT_INLINE uint32 draw_ticket(const Elimination& p, Shared& s, sm90::AllToAll& cluster, int rank) {
  const Dataflow flow{static_cast<uint32*>(p.signals), &s.slot};
  if constexpr (!kCluster) return flow.ticket();
  const uint32 ticket = !flow.words ? blockIdx.x / p.chunks : rank ? 0 : flow.ticket();
  int (&words)[kMostBlocks] = s.update.exchanged[cluster.inbox()].words;
  __syncthreads();
  if (threadIdx.x < p.chunks) cluster.send(threadIdx.x, words[rank], int(ticket));
  cluster.receive(4 * p.chunks);
  return words[0];
}

// Each block of a finished job counts itself in its matrix's signal, once those of the job before have.
TRIMAT_INLINE void run_job(const PanelJob<Config>& job, Shared& s) {
  const Elimination& p = job.p;
  const Dataflow flow{static_cast<uint32*>(p.signals), &s.slot};
  const uint32 matrix = job.flat_matrix;
  const int steps = min(p.rows, p.cols);
  const bool eliminates = job.left < steps;
  const int applied = eliminates ? max(job.left - Config::kFollowed, 0) : steps;
  job.start_loading();
  for (int index = 0, finished = 0; index * kWidth < applied; ++index) {
    if (index == finished) finished = flow.wait_beyond((index + 1) * p.chunks - 1, matrix, matrix) / p.chunks;
    BlockUpdate<Config>{job, s.update, index * kWidth}.apply();
  }
  sm80::commit_copies(), sm80::wait_for_copies<0>();
  __syncthreads();
  if (eliminates) {
    const int failure = Columns<Config>::factor(job, s.columns, applied);
    if (threadIdx.x == 0 && applied < job.left)
      flow.wait_alone(job.left / kWidth * p.chunks - 1, matrix, matrix);
    if (threadIdx.x == 0 && job.rank == 0) p.report(job.matrix, job.left, failure);
    __syncthreads();
    if (threadIdx.x == 0 && job.left + kWidth < p.cols) count_release(flow.words + 1 + matrix);
  }
#pragma unroll 1
  for (int row = threadIdx.x; row < min(applied - job.top, job.rows); row += blockDim.x)
    job.store_row(row, job.top + row, job.cols());
}

extern "C" __global__ void __launch_bounds__(32 * kMostWarps, Config::kLeastBlocks)
    trimat_solve_lu_panel(const __grid_constant__ Elimination p) {
  extern __shared__ __align__(16) char memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  const auto block = reinterpret_cast<Config::T*>(memory + Config::kFixedBytes);
  sm90::AllToAll cluster{};
  if constexpr (kCluster) cluster = sm90::AllToAll::start(s.barriers);
  const int rank = kCluster ? blockIdx.x % p.chunks : 0;
  const uint32 jobs = ceil_div(p.cols, kWidth);
  wait_for_previous_kernel();
  let_next_kernel_start();
  do {
    const uint32 ticket = draw_ticket(p, s, cluster, rank);
    if (ticket >= jobs * p.matrices()) break;
    // The matrices of a wave take turns, so that few jobs wait, and what they read is still in L2.
    const uint32 first_matrix = ticket / (p.wave * jobs) * p.wave, turn = ticket - first_matrix * jobs;
    const uint32 wave = min(uint32(p.wave), p.matrices() - first_matrix);
    run_job({p, cluster, block, rank, first_matrix + turn % wave, int(turn / wave) * kWidth}, s);
  } while (p.signals);
  if constexpr (kCluster) sm90::sync_cluster();
}

}  // namespace trimat::solves::lu
