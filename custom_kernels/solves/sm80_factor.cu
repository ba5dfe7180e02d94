// A whole Cholesky factorization in one launch, with a job for each tile of the triangle.
// It is left-looking. Jobs start column by column, and subtract what is finished while they wait for the
// rest. That gives look-ahead: the tiles of the next columns are nearly done when their diagonal is reached.
#include "arch/dependent_launch.cuh"
#include "solves/diagonal.cuh"

namespace trimat::solves {

struct Place {
  int row, col;

  // Of the index-th tile of a lower triangle, column by column. A tile on the diagonal comes early in the
  // column before its own, so that it is done by the time that its own column needs it.
  static TRIMAT_INLINE Place of(uint32 index, int tiles) {
    if (index-- == 0) return {};
    int col = 0;
    for (; index >= tiles - col; ++col) index -= tiles - col;
    const uint32 ahead = min(2, tiles - 1 - col);
    return index == ahead ? Place{col + 1, col + 1} : Place{col + int(index) + (index < ahead), col};
  }
};

// Of a tile whose lines are made of whole vectors. Nothing reads it again, so it need not stay in L2.
template <class T>
TRIMAT_INLINE void clear_lines(View<T> lines, int count, int length) {
  constexpr int kVector = kVectorBytes / sizeof(T), kAcross = kTile / kVector;
  constexpr int kAtOnce = Block<T>::kTileThreads / kAcross;
  const int first = threadIdx.x / kAcross, along = threadIdx.x % kAcross * kVector;
#pragma unroll
  for (int line = 0; line < kTile; line += kAtOnce)
    stream_if((first + line < count) & (along < length), &lines(first + line, 0) + along, uint4{});
}

extern "C" __global__ void __launch_bounds__(Block<Config::T>::kTileThreads, Config::kBlocksPerSM)
    trimat_solve_sm80_factor(const __grid_constant__ Factorization p) {
  using T = Config::T;
  using Tile = Panel<Config, true>;
  using OnDiagonal = Diagonal<T, Config::kStreams>;
  static_assert(sizeof(OnDiagonal) <= Config::kDiagonalBytes);
  extern __shared__ __align__(1024) char all_memory[];
  char* const memory = all_memory + Tile::kSplitBytes;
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

  Tile tile{min(p.n - top, kTile), min(p.n - left, kTile), kSame<RealPart<T>, float> && p.before == 0};
  const auto a = View<const T>::of(p.a, p.a_strides, matrix);
  tile.load(a.from(top, left), top == left ? 0 : kTile);
  if (kComplex<T> && p.conjugates_a) tile.transform([](int, int, T value) { return conjugate(value); });
  if (left) tile.load_diagonals(a.from(top, top));  // whose job waits for this one before it stores
  const bool on_diagonal = top == left, is_last = !Config::kMultiTile || left + kTile >= p.n;
  const bool by_pairs = Config::kLeftRowMajor && has_vectors;
  if (!on_diagonal) {
    const View<T> above = l.from(left, top);
    if (!has_vectors) {
      Tile{tile.cols, tile.rows}.store(above, false);
    } else if constexpr (Config::kLeftRowMajor) {
      clear_lines(above, tile.cols, tile.rows);
    } else {
      clear_lines(above.transposed(), tile.rows, tile.cols);
    }
  }

  // The critical path runs through the diagonal and the tiles just below it, so these two are streamed.
  const auto slot = [&](int col) {
    constexpr int kSlotBlocks = Stream<T>::kTriangleBlocks + Stream<T>::kSquareBlocks;
    return static_cast<Block<T>*>(p.handoff) + (col * matrices + ticket % matrices) * kSlotBlocks;
  };
  const auto triangle = [&] { return Stream<T>::of_triangle(slot(place.col)); };
  const auto below = [&](int col) { return Stream<T>::of_square(slot(col) + Stream<T>::kTriangleBlocks); };
  // The first two slots come as zeros. Whoever uses a later one has waited for the first job of this row.
  if (Config::kStreams && place.col == 0 && place.row >= 2) {
    if (place.row < tiles - 1) Stream<T>::of_triangle(slot(place.row)).clear();
    if (place.row > 2) below(place.row - 1).clear();
  }
  const bool ends_by_stream = Config::kStreams && on_diagonal && left;
  if constexpr (Config::kMultiTile)
    tile.subtract(ring, {known.from(top, 0), has_vectors, own},
                  {known.from(left, 0), has_vectors, of_diagonal}, on_diagonal, 0, place.col - ends_by_stream,
                  flow);
  int failure = 0;
  if (on_diagonal) {
    if (ends_by_stream) tile.subtract_square(OnDiagonal::Factor{ring}, below(place.col - 1), place.col == 1);
    tile.exact_start &= left == 0;
    failure = reinterpret_cast<OnDiagonal*>(ring)->factor_in(tile, triangle().only_if(!is_last));
  } else if constexpr (Config::kStreams) {
    tile.solve({ring}, triangle(), below(place.col).only_if(top - left == kTile), left == 0);
  } else {
    flow.wait_beyond(0, diagonal, diagonal);
    tile.stage({ring}, known.from(left, left), has_vectors, false);
    tile.solve({ring}, [](int, const Block<T>&) {}, left == 0);
  }
  tile.store(l.from(top, left), by_pairs);
  if (!on_diagonal) {
    flow.publish(place.col + 1, own);
    return;
  }
  if (!Config::kStreams && !is_last) flow.publish(kStored, diagonal);
  if (place.col) flow.wait_beyond(kStored, diagonal - 1, diagonal - 1);
  if (threadIdx.x == 0) p.report(matrix, left, failure);
  if (!is_last) flow.publish(kReported, diagonal);
}

}  // namespace trimat::solves
