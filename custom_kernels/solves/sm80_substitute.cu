// A whole substitution in one launch. A job solves 64 entries of 64 systems, once the entries before are
// known.
#include "arch/dependent_launch.cuh"
#include "solves/fallback.cuh"
#include "solves/panel.cuh"

namespace trimat::solves {

// Stores a tile that is not all finite. A lane takes each system.
TRIMAT_INLINE void finish_tile(const Substitution& p, const Dataflow& flow, const Panel<Config, false>& tile,
                               uint32 sequence, int step) {
  using T = Config::T;
  const uint32 strips = ceil_div<uint32>(p.columns, kTile);
  const int top = sequence % strips * kTile, own = top + Block<T>::row(threadIdx.x % Block<T>::kHalves),
            left = step * kTile;
  const System<T> system(p, sequence / strips, Config::kReversed);
  const int finite = tile.store_finite(system.x.from(top, left));
  __syncwarp();
  if (threadIdx.x % 4 < Block<T>::kHalves && own < p.columns && finite < tile.cols) {
    if (left > (system.inverts ? own : 0)) flow.wait_alone(step - 1, sequence, sequence);
    finish_in_plain_arithmetic(system, p.unit, own, left + finite, left + tile.cols);
  }
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(Block<Config::T>::kTileThreads, Config::kBlocksPerSM)
    trimat_solve_sm80_substitute(const __grid_constant__ Substitution p) {
  using T = Config::T;
  using Tile = Panel<Config, false>;
  extern __shared__ __align__(16) char memory[];
  const Dataflow flow{static_cast<uint32*>(p.signals), reinterpret_cast<uint32*>(memory)};
  const Tile::Triangle triangle{reinterpret_cast<T*>(memory + Dataflow::kSharedBytes)};
  wait_for_previous_kernel();
  let_next_kernel_start();

  // A sequence is a strip of systems of one matrix. All of them take a step before any takes the next.
  const uint32 strips = ceil_div<uint32>(p.columns, kTile),
               sequences = gridDim.x / ceil_div<uint32>(p.n, kTile);
  const uint32 ticket = flow.ticket(), sequence = ticket % sequences;
  const int step = ticket / sequences, strip = sequence % strips, top = strip * kTile, left = step * kTile;
  const System<T> system(p, sequence / strips, Config::kReversed);
  const int first_step = system.inverts ? strip : 0;

  Tile tile{min(p.columns - top, kTile), min(p.n - left, kTile)};
  const bool by_pairs = Config::kLeftRowMajor && p.x_vectors, is_last = left + kTile >= p.n;
  if (step < first_step) return tile.store(system.x.from(top, left), by_pairs);

  if (!system.inverts) tile.load(system.b.from(top, left), kTile);
  const auto stage = [&] { tile.stage(triangle, system.a.from(left, left), p.a_vectors, p.unit); };
  if (!Config::kSharesRing) stage();
  const bool has_ones = system.inverts && top == left;
  if (has_ones) tile.transform([](int row, int col, T) { return T(row == col); });
  tile.transform([&](int, int, T value) { return opaque(system.weighed(value)); });  // or float64 spills
  tile.conjugates_left = system.conjugates_x;
  if constexpr (Config::kMultiTile)
    tile.subtract(triangle.data + !Config::kSharesRing * Tile::Triangle::kElements,
                  {system.x.from(top, 0).read_only(), bool(p.x_vectors), sequence},
                  {system.a.from(left, 0), bool(p.a_vectors), sequence}, false, first_step, step, flow,
                  Handoff<T>::of(p.handoff, sequence, step));
  if (Config::kSharesRing) stage();
  const auto handoff = Handoff<T>::of(p.handoff, sequence, step + 1).only_if(!is_last);
  tile.solve(triangle, [&](int j, const Block<T>& block) {
    if constexpr (Config::kMultiTile) handoff.send(j, block.conjugated(system.conjugates_x));
  });
  const bool is_done = tile.is_all_finite();
  if (has_ones) tile.transform([&](int row, int col, T value) { return system.kept(row, col, value); });
  tile.transform([&](int, int, T value) { return system.stored(value); });
  if (is_done) {
    tile.store(system.x.from(top, left), by_pairs);
  } else {
    // What was handed off is not finite from the same entry on, so the next job comes here too.
    finish_tile(p, flow, tile, opaque(sequence), opaque(step));
  }
  if (is_last) return;
  if (p.handoff && step > first_step)
    flow.wait_beyond(step - 1, sequence, sequence);  // which a handoff overtakes
  flow.publish(step + 1, sequence);
}

}  // namespace trimat::solves
