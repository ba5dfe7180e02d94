// Substitution for one or a few right-hand sides at a time, which is bound by its critical path and by
// reading the triangle. A warp owns 32 entries. It streams its rows of the triangle, and takes the earlier
// entries as they appear.
#include "arch/dependent_launch.cuh"
#include "solves/dataflow.cuh"
#include "solves/corner.cuh"
#include "solves/divisor.cuh"
#include "solves/staged.cuh"
#include "tile/shuffle.cuh"

namespace trimat::solves {

using T = Config::T;
constexpr int kWarps = Config::kWarps;  // that solve, at most
constexpr int kColumns = Config::kColumns;

// One entry of each of a warp's systems.
struct alignas(kColumns > 1 ? 16 : sizeof(T)) Entry {
  T of[kColumns];
};

// An entry with the flag in its data, as in handoff.cuh, so that passing it on needs no fence.
struct FlaggedEntry {
  static constexpr int kWords = sizeof(Entry) / 4;
  uint64 words[kWords];  // four bytes of the entry each, and a flag above them

  // The words of a warp's 32 entries take turns.
  static TRIMAT_INLINE void send(uint64* first, Entry entry) {
    uint32 bits[kWords];
    memcpy(bits, &entry, sizeof(entry));
#pragma unroll
    for (int i = 0; i < kWords; ++i) store_relaxed(first + 32 * i, uint64(1) << 32 | bits[i]);
  }

  TRIMAT_INLINE void look_at(const uint64* first) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = load_relaxed(first + 32 * i);
  }

  TRIMAT_INLINE bool has_arrived() const {
    uint64 common = words[0];
#pragma unroll
    for (int i = 1; i < kWords; ++i) common &= words[i];
    return common >> 32;
  }

  TRIMAT_INLINE Entry entry() const {
    uint32 bits[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) bits[i] = words[i];
    Entry result;
    memcpy(&result, bits, sizeof(result));
    return result;
  }
};
constexpr int kWarpWords = 32 * FlaggedEntry::kWords;

// The lane's entry, from a square on the diagonal that has reciprocals there.
template <class Square>
TRIMAT_INLINE Entry substitute_across_lanes(Square square, Entry rest) {
  const int lane = lane_index();
#pragma unroll(kColumns > 1 || kComplex<T> ? 1 : 4)
  for (int first = 0; first < 32; first += 8) {
    const Corner<T> corner = Corner<T>::read(square.from(first, first), 0);
#pragma unroll
    for (T& own : rest.of) {
      T x[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) x[k] = from_lane(own, first + k);
      corner.substitute(x);
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const T updated = fma(-x[k], square.from(lane, first)(0, k), own);
        own = lane > first + k ? updated : own;
      }
    }
  }
#pragma unroll
  for (T& own : rest.of) own *= square(lane, lane);
  return rest;
}

// The same sums on a longer critical path, from a square whose diagonal has no normal reciprocals.
template <class Square>
TRIMAT_INLINE Entry substitute_with_scales(Square square, Entry rest) {
  const int lane = lane_index();
  const Divisor<T> diagonal(square(lane, lane));
#pragma unroll 1
  for (int k = 0; k < 32; ++k) {
#pragma unroll
    for (T& own : rest.of) {
      const T solved = diagonal.divide(own), x = from_lane(solved, k);
      own = lane > k ? fma(-x, square(lane, k), own) : lane == k ? solved : own;
    }
  }
  return rest;
}

// The work of one more warp in each block: it brings the entries of the `blocks` before, 32 for each barrier.
// It looks for all of a block's at once, since a look takes longer than a warp's substitution.
TRIMAT_INLINE void bring_entries(const uint64* slots, int blocks, Entry* known) {
  FlaggedEntry seen[kWarps] = {};
  for (int block = 0; block < blocks; ++block, slots += kWarps * kWarpWords) {
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      while (!seen[i].has_arrived()) {
#pragma unroll
        for (int j = i; j < kWarps; ++j) seen[j].look_at(slots + j * kWarpWords);
      }
      known[32 * i] = seen[i].entry();
      if (block + 1 < blocks) seen[i].look_at(slots + (kWarps + i) * kWarpWords);
      __syncwarp();
      sync_from_anywhere();
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * (kWarps + 1), sizeof(Entry) == 4 ? 5
                                                                : sizeof(T) < 16   ? 2
                                                                                   : 1)
    trimat_solve_vector(const __grid_constant__ Substitution p) {
  using Square = Staged<T, Config::kRowMajor, Config::kReversed, 32, 32, 32>;
  constexpr int kStages = Config::kStages;
  static_assert(Square::kElements == Config::kSquareElements);
  extern __shared__ __align__(16) char memory[];
  const int warps = min(int(blockDim.x / 32), kWarps), warp = warp_index(), lane = lane_index();
  const Dataflow flow{static_cast<uint32*>(p.signals), reinterpret_cast<uint32*>(memory)};
  Entry* const known =
      reinterpret_cast<Entry*>(memory + Dataflow::kSharedBytes);  // 32 entries from each warp
  const auto square = [&](uint32 chunk) {
    return Square{known[32 * kWarps].of + (chunk % kStages * warps + warp) * Square::kElements};
  };
  wait_for_previous_kernel();
  let_next_kernel_start();

  const uint32 steps = ceil_div<uint32>(p.n, 32 * kWarps), sequences = gridDim.x / steps;
  const uint32 ticket = flow.ticket(), sequence = ticket % sequences;
  const uint32 groups = ceil_div<uint32>(p.columns, kColumns);
  const int step = ticket / sequences, column = sequence % groups * kColumns;
  const int own = step * warps + warp, top = 32 * own, rows = min(p.n - top, 32);
  const System<T> system(p, sequence / groups, Config::kReversed);
  // The last block of a sequence sends none.
  uint64* const slots =
      static_cast<uint64*>(p.handoff) + uint64(sequence) * (steps - 1) * kWarps * kWarpWords + lane;
  if (warp == kWarps) return bring_entries(slots, step, known + lane);

  const auto exists = [&](int j) { return lane < rows && column + j < p.columns; };
  Entry rest;
  bool has_scales = false;
#pragma unroll
  for (int j = 0; j < kColumns; ++j) rest.of[j] = system.right_hand_side(column + j, top + lane, exists(j));
#pragma unroll 1
  for (int chunk = 1 - kStages; chunk < own; ++chunk) {
    __syncwarp();
    if (const int next = chunk + kStages - 1; next <= own)
      square(next).fetch(system.a.from(top, 32 * next), p.a_vectors,
                         [&](int row, int col) { return row < rows && col <= row + 32 * (own - next); });
    sm80::commit_copies();
    // All that can be is done before the wait for the entries, and so off the critical path.
    if (chunk + 1 == own) {
      sm80::wait_for_copies<0>();
      __syncwarp();
      T& diagonal = square(own)(lane, lane);
      const T value = p.unit || lane >= rows ? T(1) : diagonal;
      has_scales = __any_sync(kAllLanes, Divisor<T>::is_tiny(value) | Divisor<T>::is_huge(value));
      const T reciprocal = opaque(reciprocal_of(value));  // so that it does not wait for the vote
      diagonal = has_scales ? value : reciprocal;
    }
    if (chunk < 0) continue;
    sm80::wait_for_copies<kStages - 1>();
    __syncwarp();
    T factors[32];
#pragma unroll
    for (int k = 0; k < 32; ++k) factors[k] = square(chunk)(lane, k);
    sync_from_anywhere();  // of the warps that have not ended
    Entry sums[4] = {};
#pragma unroll
    for (int k = 0; k < 32; ++k) {
      const Entry x = known[uint32(chunk) % kWarps * 32 + k];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums[k % 4].of[j] = fma(factors[k], x.of[j], sums[k % 4].of[j]);
    }
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      rest.of[j] -= (sums[0].of[j] + sums[1].of[j]) + (sums[2].of[j] + sums[3].of[j]);
  }
  __syncwarp();
  // Each path has its own end, so that the addresses are found under the substitution.
  const auto hand_on = [&](Entry x) {
    known[threadIdx.x] = x;
    if (step + 1 < steps) FlaggedEntry::send(slots + int64(own) * kWarpWords, x);
    sync_from_anywhere();
    const View<T> target = system.x.from(opaque(column), opaque(top) + lane);  // found any earlier, it spills
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      store_if(exists(j), &target(j, 0), system.stored(system.kept(column + j, top + lane, x.of[j])));
  };
  if (has_scales) return hand_on(substitute_with_scales(square(own), rest));
  hand_on(substitute_across_lanes(square(own), rest));
}

}  // namespace trimat::solves
