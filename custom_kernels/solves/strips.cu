// Substitution with a short triangle. A block solves one strip of systems from end to end, so its critical
// path runs through shared memory and no block waits for another.
//
// Entries go in groups of eight, and the warps meet once a turn. In turn u:
// - eight warps, which hold the groups in their accumulators, subtract the terms of group u - 2 from all
//   later ones, and pass on group u;
// - one warp, a system a lane, subtracts those terms from group u - 1 and solves it;
// - three warps store group u - 2, and fetch the triangle's columns for a later one.
#include "arch/dependent_launch.cuh"
#include "arch/signals.cuh"
#include "solves/block.cuh"
#include "solves/divisor.cuh"
#include "solves/fallback.cuh"

namespace trimat::solves {

using T = Config::T;
constexpr int kOrder = Config::kOrder, kSystems = Config::kSystems, kSlabs = kSystems / Block<T>::kRows,
              kHalves = Block<T>::kHalves, kValues = Block<T>::kValues, kStages = Config::kStages;
constexpr int kHolders = 8, kRoundRows = 8 * kHolders, kRounds = kOrder / kRoundRows;
constexpr int kMovers = 96, kThreads = 32 * (kHolders + 1) + kMovers, kGroups = 4;
using Columns = Staged<T, Config::kRowMajor, Config::kReversed, kOrder, 8, kMovers>;
using Group = Staged<T, true, false, 32, 8, kMovers>;
static_assert(sizeof(T) * (kGroups * Group::kElements + kOrder + kStages * Columns::kElements) +
                  sizeof(int) * 32 ==
              Config::kSharedBytes);

TRIMAT_INLINE void begin_turn() { sync_from_anywhere(); }

// An address in shared memory that stays in its register.
TRIMAT_INLINE T* pinned(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(opaque(shared_address(shared))));
}

// What is not wanted stays as it is.
template <int kCount>
TRIMAT_INLINE void copy_if(bool wanted, T* shared, const T* global) {
  if (!wanted) return;
  if constexpr (kCount == 1) {
    sm80::copy_element_async(true, shared, global);
  } else {
    sm80::copy_vector_async(true, shared, global);
  }
}

struct Strip {
  const Substitution& p;
  System<T> system;
  int top, first, end;  // its first system, and its groups that need not be zero
  T* shared;
  int stage = 0;  // in elements

  TRIMAT_INLINE Group group(uint32 index) const { return {shared + index % kGroups * Group::kElements}; }
  TRIMAT_INLINE T* reciprocals() const { return shared + kGroups * Group::kElements; }
  // For each system, how many of its entries came out finite.
  TRIMAT_INLINE int* finite_counts() const {
    return reinterpret_cast<int*>(reciprocals() + kOrder + kStages * Columns::kElements);
  }
  TRIMAT_INLINE Columns first_columns() const { return {reciprocals() + kOrder}; }
  // Those of each group in turn, from the first.
  TRIMAT_INLINE Columns next_columns() { return next_columns(first_columns()); }
  TRIMAT_INLINE Columns next_columns(Columns of_first) {
    const Columns columns{of_first.data + stage};
    stage = stage == (kStages - 1) * Columns::kElements ? 0 : stage + Columns::kElements;
    return columns;
  }
};

// The groups are dealt to these warps in turn, one in each round.
struct Holder : Strip {
  static constexpr int kSlabsAtOnce = kSlabs < 2 || sizeof(T) == 16 ? 1 : 2;

  int warp;
  // From the thread's place on. These warps bound a turn, and would begin each by finding that place again.
  Group own_pairs{pinned(group(0).from(row(0, 0), Block<T>::col()).data)};
  Columns own_factors{pinned(first_columns().from(8 * warp + row(0, 0), Block<T>::col()).data)};
  Block<T> sums[kSlabs][kRounds];

  TRIMAT_INLINE Group pairs(uint32 index, int slab) const {
    return Group{own_pairs.data + index % kGroups * Group::kElements}.from(Block<T>::kRows * slab, 0);
  }

  static TRIMAT_INLINE int row(int slab, int half) {
    return Block<T>::kRows * slab + 8 * half + Block<T>::row_in_eight();
  }

  TRIMAT_INLINE void load() {
#pragma unroll
    for (int i = 0; i < kValues * kSlabs; ++i) {
      const int own = top + row(i / kValues, i / 2 % kHalves), entry = 8 * warp + Block<T>::col() + i % 2;
      const int count = own < p.columns && !system.inverts ? p.n - entry : 0;
      const T* from = &system.b(own, entry);
#pragma unroll
      for (int round = 0; round < kRounds; ++round, from = opaque(from + kRoundRows * system.b.col_stride)) {
        T& value = sums[i / kValues][round].values[i % kValues];
        value = T(own == entry + kRoundRows * round);
        load_if(kRoundRows * round < count, from, value);
      }
    }
#pragma unroll
    for (int i = 0; i < kSlabs * kRounds; ++i) {
#pragma unroll
      for (T& value : sums[i / kRounds][i % kRounds].values) value = system.weighed(value);
    }
  }

  template <int kFirst, int kEnd>
  TRIMAT_INLINE void subtract(const Terms<T, 1, false> (&terms)[kSlabsAtOnce], int first_slab, Columns own) {
    if constexpr (kFirst < kEnd) {
      Pair<T> factors[kEnd - kFirst];
#pragma unroll
      for (int j = kFirst; j < kEnd; ++j) factors[j - kFirst] = own.pair(j * kRoundRows, 0);
#pragma unroll
      for (int i = 0; i < kSlabsAtOnce; ++i)
        terms[i].template subtract_apart<kEnd - kFirst>(sums[first_slab + i] + kFirst,
                                                        [&](int j, int) { return factors[j]; });
    }
  }

  template <int kRound>
  TRIMAT_INLINE void subtract_group(int index) {
    constexpr int kHalf = kRounds / 2;
    const Columns own = next_columns(own_factors);
#pragma unroll
    for (int slab = 0; slab < kSlabs; slab += kSlabsAtOnce) {
      Terms<T, 1, false> terms[kSlabsAtOnce];
#pragma unroll
      for (int i = 0; i < kSlabsAtOnce; ++i)
        terms[i].set(0, Block<T>::of([&](int half) { return pairs(index, slab + i).pair(8 * half, 0); }));
      subtract<kRound, kHalf>(terms, slab, own);
      if (kRound >= kHalf || p.n > kOrder / 2)
        subtract<(kRound > kHalf ? kRound : kHalf), kRounds>(terms, slab, own);
    }
  }

  template <int kRound = 0>
  TRIMAT_INLINE void run() {
#pragma unroll 1
    for (int turn = max(first, kRound * kHolders); turn < min(end, (kRound + 1) * kHolders); ++turn) {
      begin_turn();
      if (turn - 2 >= first) subtract_group<kRound>(turn - 2);
      if (warp != turn % kHolders) continue;
#pragma unroll
      for (int i = 0; i < kHalves * kSlabs; ++i) {
        const T* pair = sums[i / kHalves][kRound].values + i % kHalves * 2;
        pairs(turn, i / kHalves).set_pair(i % kHalves * 8, 0, {pair[0], pair[1]});
      }
    }
    if constexpr (kRound + 1 < kRounds) {
      run<kRound + 1>();
    } else {
      begin_turn(), begin_turn();
    }
  }
};

struct Solver : Strip {
  T before[8];
  Columns of_before;

  // Lanes past the strip work on nothing.
  template <bool kIsFirst>
  TRIMAT_INLINE void solve(int index) {
    const Columns own = next_columns(), corner = own.from(8 * index, 0),
                  beside = of_before.from(8 * index, 0);
    const Group x = group(index).from(lane_index(), 0);
    begin_turn();
    T entries[8];
#pragma unroll
    for (int k = 0; k < 8; ++k) entries[k] = x(0, k);
#pragma unroll
    for (int i = 0; i < 64 * !kIsFirst; ++i)
      entries[i % 8] = fma(-before[i / 8], beside(i % 8, i / 8), entries[i % 8]);
#pragma unroll
    for (int k = 0; k < 8; ++k) {
#pragma unroll
      for (int known = 0; known < k; ++known) entries[k] = fma(-before[known], corner(k, known), entries[k]);
      before[k] = entries[k] * reciprocals()[8 * index + k];
    }
#pragma unroll
    for (int k = 0; k < 8; ++k) x(0, k) = before[k];
    of_before = own;
  }

  TRIMAT_INLINE void run() {
    begin_turn();
    solve<true>(first);
#pragma unroll 1
    for (int index = first + 1; index < end; ++index) solve<false>(index);
    begin_turn();
  }
};

// It moves kRun elements of the triangle at a time.
template <int kRun>
struct Mover : Strip {
  static constexpr int kPasses = ceil_div(8 * kSystems, kMovers);

  // An element of every group.
  struct Place {
    T* of_group_0;
    int in_group, zeros_end, end;  // the ends count entries from that of group 0
  };

  uint32 thread;
  Place places[kPasses];

  // From the corner down. What lies above its diagonal, or past the last row, is never used.
  TRIMAT_INLINE void fetch(int index) {
    constexpr int kAcross = Config::kRowMajor ? 8 / kRun : 8, kDown = kMovers / kAcross;
    constexpr int kRows = Config::kRowMajor ? kDown : kDown * kRun, kLowest = Config::kReversed * (kRun - 1);
    const int col = Config::kRowMajor ? thread % kAcross * kRun + kLowest : thread / kDown;
    const int row = Config::kRowMajor ? thread / kAcross : thread % kDown * kRun + kLowest;
    const int low = 8 * index - row, high = 8 * index + col < p.n ? p.n - row : 0;
    const Columns to = next_columns().from(row, col);
    const T* from = &system.a(row, col) + 8 * index * system.a.col_stride;
#pragma unroll
    for (int down = 0; down < kOrder; down += kRows, from = opaque(from + kRows * system.a.row_stride))
      copy_if<kRun>((low <= down) & (down < high), &to(down, 0), from);
    sm80::commit_copies();
  }

  // Neighbouring lanes take neighbours in memory.
  TRIMAT_INLINE void find_places() {
    const bool by_entries = p.x_strides.row < p.x_strides.col;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32 i = min(thread + pass * kMovers, 8u * kSystems - 1);
      const int own = by_entries ? i / 8 : i % kSystems, col = by_entries ? i % 8 : i / kSystems;
      const bool exists = i == thread + pass * kMovers && top + own < p.columns;
      // An inverse keeps its zeros also where the triangle is singular.
      places[pass] = {opaque(&system.x(top + own, col)), opaque(own * Group::kPitch + col),
                      opaque(system.inverts ? top + own - col : 8 * first),
                      opaque(exists ? p.n - col : -kOrder)};
    }
  }

  // A place ends at its first entry that is not finite, which spares b for the slow path.
  TRIMAT_INLINE void store(int index) {
#pragma unroll
    for (Place& place : places) {
      const T solved = group(index).data[place.in_group], value = 8 * index < place.zeros_end ? T(0) : solved;
      place.end = is_finite(value) ? place.end : min(place.end, 8 * index);
      store_if(8 * index < place.end, place.of_group_0 + 8 * index * system.x.col_stride,
               system.stored(value));
    }
  }

  TRIMAT_INLINE void count_finite_entries() const {
#pragma unroll
    for (const Place& place : places) {
      const int own = place.in_group / Group::kPitch, entry = place.end + place.in_group % Group::kPitch;
      if (entry >= 0 && entry < p.n) atomicMin(finite_counts() + own, entry);
    }
  }

  TRIMAT_INLINE void invert_diagonal() const {
    T diagonal[ceil_div(kOrder, kMovers)];
#pragma unroll
    for (int pass = 0; pass * kMovers < kOrder; ++pass) {
      const int i = thread + pass * kMovers;
      diagonal[pass] = 1;
      load_if(!p.unit & (i < p.n), &system.a(i, i), diagonal[pass]);
    }
#pragma unroll
    for (int pass = 0; pass * kMovers < kOrder; ++pass) {
      if (const int i = thread + pass * kMovers; i < kOrder)
        reciprocals()[i] = reciprocal_or_infinity(diagonal[pass]);
    }
  }

  TRIMAT_INLINE void run() {
#pragma unroll 1
    for (int ahead = 0; ahead < kStages - 3; ++ahead) fetch(first + ahead);
    find_places();
    if (thread < kSystems) finite_counts()[thread] = p.n;
    invert_diagonal();
#pragma unroll 1
    for (int turn = first; turn < end + 2; ++turn) {
      sm80::wait_for_copies<kStages - 3>();
      begin_turn();
      fetch(turn + kStages - 3);
      if (turn - 2 >= first) store(turn - 2);
    }
#pragma unroll 1
    for (int index = 0; index < first; ++index) store(index);
    count_finite_entries();
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    trimat_solve_strips(const __grid_constant__ Substitution p) {
  extern __shared__ __align__(16) char memory[];
  const uint32 strips = ceil_div<uint32>(p.columns, kSystems);
  const int top = blockIdx.x % strips * kSystems, warp = warp_index();
  const System<T> system(p, blockIdx.x / strips, Config::kReversed);
  const Strip strip{
      p, system, top, system.inverts ? top / 8 : 0, ceil_div(p.n, 8), reinterpret_cast<T*>(memory)};
  wait_for_previous_kernel();
  if (warp < kHolders) {
    Holder holder{strip, warp};
    holder.load();
    holder.run();
  } else if (warp == kHolders) {
    Solver{strip}.run();
  } else {
    const uint32 thread = threadIdx.x - (kThreads - kMovers);
    p.a_vectors ? Mover<Columns::kVector>{strip, thread}.run() : Mover<1>{strip, thread}.run();
  }
  let_next_kernel_start();
  sync_from_anywhere();
  if (threadIdx.x < kSystems && strip.finite_counts()[threadIdx.x] < p.n)
    finish_in_plain_arithmetic(system, p.unit, top + threadIdx.x, strip.finite_counts()[threadIdx.x], p.n);
}

}  // namespace trimat::solves
