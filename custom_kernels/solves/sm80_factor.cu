// A whole Cholesky factorization in one launch, with a job for each tile of the triangle.
// It is left-looking. Jobs start column by column, and subtract what is finished while they wait for the
// rest. That gives look-ahead: the tiles of the next columns are nearly done when their diagonal is reached.
#include "arch/dependent_launch.cuh"
#include "solves/diagonal.cuh"

namespace trimat::solves {

struct Place {
  int row, col;

  // Of the index-th tile of a lower triangle, column by column.
  static TRIMAT_INLINE Place of(uint32 index, int tiles) {
    int col = 0;
    for (; index >= tiles - col; ++col) index -= tiles - col;
    return {col + int(index), col};
  }
};

extern "C" __global__ void __launch_bounds__(kTileThreads, Config::kBlocksPerSM)
    trimat_solve_sm80_factor(const __grid_constant__ Factorization p) {
  using T = Config::T;
  using Tile = Panel<Config, true>;
  using OnDiagonal = Diagonal<T, Config::kMultiTile>;
  static_assert(sizeof(OnDiagonal) <= Config::kDiagonalBytes);
  extern __shared__ __align__(16) char memory[];
  const Dataflow flow{static_cast<uint32*>(p.signals), reinterpret_cast<uint32*>(memory)};
  T* const ring = reinterpret_cast<T*>(memory + Dataflow::kSharedBytes);  // and then the job's last step
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Each row of tiles is a sequence up to the diagonal. The tile there is another, with these steps.
  constexpr int kStored = 1, kReported = 2;
  const uint32 matrices = p.batch[0] * p.batch[1] * p.batch[2], ticket = flow.ticket();
  const int tiles = ceil_div<uint32>(p.n, kTile);
  const Place place = Config::kMultiTile ? Place::of(ticket / matrices, tiles) : Place{};
  const BatchIndex matrix = BatchIndex::of(ticket % matrices, p.batch);
  const uint32 own = ticket % matrices * tiles + place.row, of_diagonal = own - place.row + place.col;
  const uint32 diagonal = matrices * tiles + of_diagonal;
  const int top = place.row * kTile, left = place.col * kTile;
  const auto l = View<T>::of(p.l, p.l_strides, matrix);
  const auto known = l.read_only();
  const bool has_vectors = p.l_vectors;

  Tile tile{min(p.n - top, kTile), min(p.n - left, kTile), kSame<T, float> && p.before == 0};
  const auto a = View<const T>::of(p.a, p.a_strides, matrix);
  tile.load(a.from(top, left), top == left ? 0 : kTile);
  if (left) tile.load_diagonals(a.from(top, top));  // whose job waits for this one before it stores
  // The critical path runs through the diagonal and the tiles just below it.
  const bool on_diagonal = top == left, is_last = !Config::kMultiTile || left + kTile >= p.n;
  const auto handoff = [&](int ahead) {
    return Handoff<T>::of(p.handoff, ticket % matrices, place.row + place.col + ahead)
        .only_if(top - left <= kTile);
  };
  if constexpr (Config::kMultiTile)
    tile.subtract<1>(ring, {known.from(top, 0), has_vectors, own},
                     {known.from(left, 0), has_vectors, of_diagonal}, on_diagonal, 0, place.col, flow,
                     handoff(0).only_if(on_diagonal));
  int failure = 0;
  if (on_diagonal) {
    tile.exact_start &= left == 0;
    failure = reinterpret_cast<OnDiagonal*>(ring)->factor_in(tile);
#pragma unroll
    for (int j = 0; Config::kMultiTile && j < 8; ++j) handoff(1).only_if(!is_last).send(j, tile.blocks[j]);
  } else {
    if (handoff(0)) {
      tile.stage({ring}, handoff(0));
    } else {
      flow.wait_beyond(0, diagonal, diagonal);
      tile.stage({ring}, known.from(left, left), has_vectors, false);
    }
    tile.solve({ring}, handoff(1), left == 0);
  }
  tile.store(l.from(top, left), Config::kLeftRowMajor && has_vectors);
  if (!on_diagonal) {
    flow.publish(place.col + 1, own);
    Tile{tile.cols, tile.rows}.store(l.from(left, top), Config::kLeftRowMajor && has_vectors);
    return;
  }
  if (!is_last) flow.publish(kStored, diagonal);
  if (place.col) flow.wait_beyond(kStored, diagonal - 1, diagonal - 1);
  if (threadIdx.x == 0) p.report(matrix, left, failure);
  if (!is_last) flow.publish(kReported, diagonal);
}

}  // namespace trimat::solves
