// Substitution for one system at a time, which is bound by its chain and by reading the triangle once.
// A warp owns 32 entries. It streams its rows of the triangle, and takes the earlier entries as they appear.
#include "arch/overlap.cuh"
#include "solves/chain.cuh"
#include "solves/corner.cuh"
#include "solves/staged.cuh"

namespace trimat::solves {

constexpr int kWarps = 4;  // that solve, at most

// A value that tells by itself that it has arrived, so that passing it on needs no fence and no flag.
template <class T>
struct Letter {
  static constexpr int kWords = sizeof(T) / 4;
  uint64 words[kWords];  // four bytes of the value each, and a mark above them

  TRIMAT_INLINE void send(T value) {
    uint32 bits[kWords];
    memcpy(bits, &value, sizeof(T));
    for (int i = 0; i < kWords; ++i) store_relaxed(words + i, uint64(1) << 32 | bits[i]);
  }

  TRIMAT_INLINE Letter look() const {
    Letter seen;
    for (int i = 0; i < kWords; ++i) seen.words[i] = load_relaxed(words + i);
    return seen;
  }

  TRIMAT_INLINE bool has_arrived() const { return (words[0] & words[kWords - 1]) >> 32; }

  TRIMAT_INLINE T value() const {
    uint32 bits[kWords];
    for (int i = 0; i < kWords; ++i) bits[i] = words[i];
    T result;
    memcpy(&result, bits, sizeof(T));
    return result;
  }
};

// The lane's entry, from a square on the diagonal that has reciprocals there.
template <class Square, class T>
TRIMAT_INLINE T substitute_across_lanes(Square square, T rest) {
  const int lane = lane_index();
  const T reciprocal = square(lane, lane);
#pragma unroll
  for (int first = 0; first < 32; first += 8) {
    T x[8];
#pragma unroll
    for (int k = 0; k < 8; ++k) x[k] = __shfl_sync(kAllLanes, rest, first + k);
    Corner<T>::read(square, first).substitute(x);
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const T updated = fma(-x[k], square(lane, first + k), rest);
      rest = lane > first + k ? updated : rest;
    }
  }
  return rest * reciprocal;
}

// The work of one more warp in each block: it brings the entries of the `blocks` before, 32 for each barrier.
// It looks for all of a block's at once, since a look takes longer than a warp's substitution.
template <class T>
TRIMAT_INLINE void bring_entries(const Letter<T>* letters, int blocks, T* known) {
  Letter<T> seen[kWarps] = {};
  for (int block = 0; block < blocks; ++block, letters += 32 * kWarps) {
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      while (!seen[i].has_arrived()) {
#pragma unroll
        for (int j = i; j < kWarps; ++j) seen[j] = letters[32 * j].look();
      }
      known[32 * i] = seen[i].value();
      if (block + 1 < blocks) seen[i] = letters[32 * (kWarps + i)].look();
      __syncwarp();
      __syncthreads();
    }
  }
}

}  // namespace trimat::solves

extern "C" __global__ void __launch_bounds__(160)
    trimat_solve_vector(const __grid_constant__ trimat::Substitution p) {
  using namespace trimat;
  using namespace trimat::solves;
  using T = Config::T;
  using Square = Staged<T, Config::kRowMajor, Config::kReversed, 32, 32, 32>;
  constexpr int kStages = Config::kStages;
  static_assert(Square::kElements == Config::kSquareElements);
  extern __shared__ __align__(16) char memory[];
  const int warps = min(int(blockDim.x / 32), kWarps), warp = warp_index(), lane = lane_index();
  const Chain chain{static_cast<uint32*>(p.signals), reinterpret_cast<uint32*>(memory)};
  T* const known = reinterpret_cast<T*>(memory + Chain::kSharedBytes);  // 32 entries from each warp
  const auto square = [&](uint32 chunk) {
    return Square{known + 32 * kWarps + (chunk % kStages * warps + warp) * Square::kElements};
  };
  wait_for_previous_kernel();

  const uint32 steps = ceil_div<uint32>(p.n, 32 * kWarps), sequences = gridDim.x / steps;
  const uint32 ticket = chain.ticket(), sequence = ticket % sequences;
  const int step = ticket / sequences, column = sequence % p.columns;
  const int own = step * warps + warp, top = 32 * own, rows = min(p.n - top, 32);
  const System<T> system(p, sequence / p.columns, Config::kReversed);
  // They follow the ticket's word. The last block of a sequence sends none.
  Letter<T>* const letters =
      static_cast<Letter<T>*>(p.signals) + 1 + uint64(sequence) * (steps - 1) * 32 * kWarps + lane;
  if (warp == kWarps) return bring_entries(letters, step, known + lane);

  T rest = system.given(column, top + lane, lane < rows);
#pragma unroll 1
  for (int chunk = 1 - kStages; chunk < own; ++chunk) {
    __syncwarp();
    if (const int next = chunk + kStages - 1; next <= own)
      square(next).fetch(system.a.from(top, 32 * next), p.a_vectors,
                         [&](int row, int col) { return row < rows && col <= row + 32 * (own - next); });
    sm80::commit_copies();
    // All that can be is done before the wait for the entries, and so off the chain.
    if (chunk + 1 == own) {
      sm80::wait_for_copies<0>();
      __syncwarp();
      T& diagonal = square(own)(lane, lane);
      diagonal = p.unit || lane >= rows ? 1 : 1 / diagonal;
    }
    if (chunk < 0) continue;
    sm80::wait_for_copies<kStages - 1>();
    __syncwarp();
    T factors[32];
#pragma unroll
    for (int k = 0; k < 32; ++k) factors[k] = square(chunk)(lane, k);
    __syncthreads();  // of the warps that have not ended
    T sums[4] = {};
#pragma unroll
    for (int k = 0; k < 32; ++k)
      sums[k % 4] = fma(factors[k], known[uint32(chunk) % kWarps * 32 + k], sums[k % 4]);
    rest -= (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  __syncwarp();
  const T x = known[threadIdx.x] = substitute_across_lanes(square(own), rest);
  if (step + 1 < steps) letters[top].send(x);
  __syncthreads();
  if (lane < rows) system.x(column, top + lane) = system.kept(column, top + lane, x);
}
