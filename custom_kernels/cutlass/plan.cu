// Runs the main loop and the epilogue of `Plan`, an emitted GEMM, TRMM or rank-k kernel, on one tile of a
// Product. CUTLASS's own entry point has one batch stride, 65,535 batches, the main diagonal only, and short
// tiles first.
#include "arch/dependent_launch.cuh"
#include "products/schedule.cuh"
#include "products/split_k.cuh"
#include "tile/carry.cuh"

namespace trimat {

using Mma = Plan::Mma;
using Epilogue = Plan::Epilogue;
using OutputTiles = Epilogue::OutputTileIterator;
using In = Config::In;
using Out = Config::Out;

// CUTLASS writes only row-major results. It computes a column-major one as d.mT = b.mT @ a.mT.
constexpr bool kTransposed = Config::kColumnMajorResult;
constexpr int kTileRows = kTransposed ? Mma::Shape::kN : Mma::Shape::kM;
constexpr int kTileCols = kTransposed ? Mma::Shape::kM : Mma::Shape::kN;
constexpr int kTileDepth = Mma::Shape::kK;

static_assert(sizeof(Plan::SharedStorage) == Config::kSharedBytes);
static_assert(Plan::kThreadCount == Config::kThreads);

// A plan conjugates one operand or none. Conjugating its sums gives the other two cases.
constexpr bool kConjugatesA =
    (kTransposed ? Mma::kTransformB : Mma::kTransformA) != cutlass::ComplexTransform::kNone;
static_assert((Mma::kTransformA != Mma::kTransformB) == Config::kConjugates);
// Whether there may be tiles that do not suit its epilogue. Other plans have no registers to spare for them.
constexpr bool kStoresElements = kComplex<In> || Config::kRankK;

using Real = RealPart<In>;
constexpr bool kChecks = Config::kTriangular || kSame<Real, float>;
constexpr int kParts = sizeof(Mma::FragmentC) / sizeof(Accumulator<Real>);
using Parts = Accumulator<Real>[kParts];

// The real numbers of a thread's sums. Imaginary parts come after all real parts.
TRIMAT_INLINE Parts& parts_of(Mma::FragmentC& sums) { return reinterpret_cast<Parts&>(sums); }

TRIMAT_INLINE cutlass::MatrixCoord oriented(int row, int col) {
  return kTransposed ? cutlass::MatrixCoord(col, row) : cutlass::MatrixCoord(row, col);
}

struct Tile {
  BatchIndex batch;
  int top, left;

  // Bands of a few tile rows, the longest first. Going down a band before going across shares b in L2.
  // Idle blocks would leave the SMs unevenly loaded, so a smaller grid folds a triangular result: each of its
  // first rows goes on with one of the last.
  static TRIMAT_INLINE Tile of_block(const Product& p, uint32 block, uint32 blocks) {
    constexpr uint32 kBand = Config::kTriangular ? 4 : 8;
    const uint32 rows = ceil_div(p.m, kTileRows);
    const bool folds = kStoresElements && blocks < uint64(rows) * ceil_div(p.n, kTileCols) * p.batch_count();
    const uint32 down = folds ? ceil_div(rows, 2u) : rows;
    const uint32 across = folds ? blocks / down / p.batch_count() : ceil_div(p.n, kTileCols);
    const uint32 columns = across * p.batch_count();
    const uint32 first = block / columns / kBand * kBand, height = min(kBand, down - first);
    const uint32 in_band = block - first * columns;
    const uint32 rank = first + in_band % height, column = in_band / height;
    const uint32 row = Config::kTriangular && !Config::kUpper ? down - 1 - rank : rank;
    const BatchIndex batch = BatchIndex::of(column / across, p.batch);
    if (!folds) return {batch, int(row * kTileRows), int(column % across * kTileCols)};
    const int partner = rows - 1 - row;
    const Range own = in_triangle(p, row);
    const int col = own.begin + column % across;
    if (col < own.end) return {batch, int(row * kTileRows), col * kTileCols};
    const int left = partner == row ? p.n : (in_triangle(p, partner).begin + col - own.end) * kTileCols;
    return {batch, partner * kTileRows, left};
  }

  // The tiles of a row that reach into a triangular result.
  static TRIMAT_INLINE Range in_triangle(const Product& p, int row) {
    return reached_blocks<kTileCols>(p.result_band(), row * kTileRows, min((row + 1) * kTileRows, p.m), p.n);
  }
};

// The iterator over tiles of a or b. Its parameters must outlive it.
template <class Iterator>
struct Operand {
  typename Iterator::Layout layout;
  typename Iterator::Params params;
  typename Iterator::Element* data;

  TRIMAT_INLINE Operand(const void* base, const Strides& strides, BatchIndex batch)
      : layout(kSame<typename Iterator::Layout, cutlass::layout::RowMajor> != kTransposed ? strides.row
                                                                                          : strides.col),
        params(layout),
        data(static_cast<typename Iterator::Element*>(const_cast<void*>(base)) + strides.start(batch)) {}

  TRIMAT_INLINE Iterator tiles(int row, int col, int row_end, int col_end) const {
    return Iterator(params, data, oriented(row_end, col_end), threadIdx.x, oriented(row, col));
  }
};

// The tile's sums over [k_begin, k_end).
TRIMAT_INLINE Mma::FragmentC multiply(const Product& p, Tile tile, int k_begin, int k_end,
                                      Mma::SharedStorage& shared) {
  Operand<Either<kTransposed, Mma::IteratorB, Mma::IteratorA>> a(p.a, p.a_strides, tile.batch);
  Operand<Either<kTransposed, Mma::IteratorA, Mma::IteratorB>> b(p.b, p.b_strides, tile.batch);
  // CUTLASS masks along row == column. Renumbering the rows of a moves any diagonal there.
  const int shift = !Config::kTriangular ? 0 : Config::kUpper ? p.a_band().low : p.a_band().high;
  a.data -= a.layout(oriented(shift, 0));

  Mma::FragmentC sums;
  sums.clear();
  if (k_begin == k_end) return sums;  // CUTLASS's main loop reads ahead even when it has no steps
  const auto run = [&](auto a_tiles, auto b_tiles) {
    Mma mma(shared, threadIdx.x, cutlass::canonical_warp_idx_sync(), threadIdx.x % 32);
    const int steps = ceil_div(k_end - k_begin, kTileDepth);
    if constexpr (kSame<decltype(a_tiles), Mma::IteratorA>) {
      mma(steps, sums, a_tiles, b_tiles, sums);
    } else {
      mma(steps, sums, b_tiles, a_tiles, sums);
    }
  };
  run(a.tiles(tile.top + shift, k_begin, p.m + shift, k_end), b.tiles(k_begin, tile.left, k_end, p.n));
  return sums;
}

TRIMAT_INLINE Mma::FragmentC multiply(const Product& p, Tile tile, Range own, Mma::SharedStorage& shared) {
  if constexpr (Config::kTriangularB) {
    const Range steps = blocks_of_cols<kTileDepth>(p, tile.left, kTileCols);
    own = Range{steps.begin * kTileDepth, steps.end * kTileDepth}.within(own);
  }
  // Whole steps, which keeps vector loads aligned. The range is empty for a tile outside the triangle.
  const int end =
      min(ceil_div(int(max(p.k_end(tile.top + kTileRows - 1), 0LL)), kTileDepth) * kTileDepth, own.end);
  const int begin = min(max(int(p.k_begin(tile.top)) / kTileDepth * kTileDepth, own.begin), end);
  Mma::FragmentC sums;
  if constexpr (Config::k3xTF32 && !kComplex<In>) {
    // One long float32 sum would be less accurate than cuBLAS, which splits it.
    constexpr int kPart = 128;
    sums.clear();
    for (int k = begin; k < end; k += kPart) {
      sums = cutlass::plus<Mma::FragmentC>()(sums, multiply(p, tile, k, min(k + kPart, end), shared));
    }
  } else if constexpr (!Config::k3xTF32 && !kSame<Real, double>) {
    Parked<Accumulator<Real>, kParts> carried;
    sum_in_runs<1, 16>(parts_of(sums), carried, {begin, end},
                       [&](Range run) { sums = multiply(p, tile, run.begin, run.end, shared); });
  } else {
    sums = multiply(p, tile, begin, end, shared);
  }
  if constexpr (Config::k3xTF32) {
#pragma unroll
    for (auto& x : parts_of(sums)) x *= kUnscale;
  }
  if (kComplex<In> && p.has(kConjA) != kConjugatesA) {
#pragma unroll
    for (int i = kParts / 2; i < kParts; ++i) parts_of(sums)[i] = -parts_of(sums)[i];
  }
  return sums;
}

// The main loop does not load the rows and columns beyond the matrix. What an earlier kernel left in their
// place must not count as a suspect, or the result's last bits would depend on it.
TRIMAT_INLINE void clear_if_ragged(const Product& p, Tile tile, char* memory) {
  if (tile.top + kTileRows <= p.m && tile.left + kTileCols <= p.n) return;
  for (int i = threadIdx.x; i < Config::kSharedBytes / 16; i += Config::kThreads)
    reinterpret_cast<uint4*>(memory)[i] = {};
  __syncthreads();
}

// Whether a masked zero may have met NaN or Inf, or a TF32 piece have overflowed. See recompute.cuh.
TRIMAT_INLINE bool has_suspects(Mma::FragmentC& sums) {
  bool finite = true;
#pragma unroll
  for (const auto x : parts_of(sums)) finite &= is_finite(x);
  return __syncthreads_or(!finite);
}

// Stores the tile without the plan.
TRIMAT_INLINE void recompute(const SplitProduct& args, Tile tile) {
  const Product& p = args.product;
  const Elements<In, Out, Widest<In>, Config::kTriangularB> matrix{p, tile.batch};
#pragma unroll 1
  for (int i = threadIdx.x; i < kTileRows * kTileCols; i += Config::kThreads) {
    const int row = tile.top + i / kTileCols, col = tile.left + i % kTileCols;
    if (row < p.m && col < p.n)
      matrix.store(row, col, convert<Accumulator<In>>(matrix.plain_sum(row, col, args.own_k())),
                   args.own_offset());
  }
}

// The plan's epilogue stores whole tiles, each once. It conjugates nothing, and that of a TRMM adds no c.
TRIMAT_INLINE bool suits_epilogue(const Product& p, Tile tile) {
  if (p.has(kHermitian) && Band{0, 0}.touches(tile.top, tile.left, kTileRows, kTileCols)) return false;
  return !p.mirrors() && !(Config::kTriangular && p.c) && !p.has(kConjC) && !p.has(kConjD) &&
         p.computed().band().covers(tile.top, tile.left, kTileRows, kTileCols);
}

// Stores the tile without that epilogue.
template <class Sum>
TRIMAT_INLINE void store_elements(const Product& p, Tile tile, int64 offset, const Parts& sums) {
  using Warp = Mma::Operator::Shape;
  constexpr int kRows = Mma::Operator::InstructionShape::kM, kPerMma = kRows / 4, kDown = Warp::kM / kRows;
  constexpr int kCount = sizeof(Parts) / sizeof(Sum), kAtOnce = 4;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto place = [&](int i) {
    const int row = warp % Mma::WarpCount::kM * Warp::kM + i / kPerMma % kDown * kRows + i % kPerMma / 2 * 8;
    const int col = warp / Mma::WarpCount::kM * Warp::kN + i / kPerMma / kDown * 8 + i % 2;
    return oriented(row + lane / 4, col + lane % 4 * 2) + cutlass::MatrixCoord(tile.top, tile.left);
  };
  const auto exists = [&](cutlass::MatrixCoord at) { return at.row() < p.m && at.column() < p.n; };
  const Elements<In, Out, Sum> matrix{p, tile.batch};
  Parked<Accumulator<Real>, kParts> parked;
  parked.put(sums);
  const auto sum = [&](int i) {
    if constexpr (kComplex<Sum>)
      return Sum{parked[i], parked[kCount + i]};
    else
      return parked[i];
  };
#pragma unroll 1
  for (int first = 0; first < kCount; first += kAtOnce) {
    // The loads of c go together, since each would wait for the store before it.
    Out results[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto at = place(first + i);
      if (exists(at) && p.computes(at.row(), at.column()))
        results[i] = matrix.finished(at.row(), at.column(), sum(first + i));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto at = place(first + i);
      if (!exists(at)) continue;
      if (p.computes(at.row(), at.column()))
        matrix.put(at.row(), at.column(), results[i], offset);
      else if (p.fills)
        matrix.result(offset)[p.d_strides.at(at.row(), at.column())] = convert<Out>(p.fill);
    }
  }
}

TRIMAT_INLINE void fill_tile(const Product& p, Tile tile) {
  Out* d = Elements<In, Out, In>{p, tile.batch}.result(0);
  for (int i = threadIdx.x; i < kTileRows * kTileCols; i += Config::kThreads) {
    const int row = tile.top + i / kTileCols, col = tile.left + i % kTileCols;
    if (row < p.m && col < p.n) d[p.d_strides.at(row, col)] = convert<Out>(p.fill);
  }
}

// The epilogue reads c only if it has the type and the alignment of d, and contiguous rows.
TRIMAT_INLINE bool epilogue_can_read(const Product& p, const Out* c) {
  constexpr int kVector = OutputTiles::kElementsPerAccess;
  return p.c_has_result_type && p.c_strides.col == 1 && p.c_strides.row % kVector == 0 &&
         reinterpret_cast<uint64>(c) % (kVector * sizeof(Out)) == 0;
}

// Any other c reaches it through this tile of d.
TRIMAT_INLINE void copy_addend(const Product& p, Tile tile, Out* d) {
  for (int i = threadIdx.x; i < kTileRows * kTileCols; i += Config::kThreads) {
    const int row = tile.top + i / kTileCols, col = tile.left + i % kTileCols;
    if (row >= p.m || col >= p.n) continue;
    const int64 at = p.c_strides.start(tile.batch) + p.c_strides.at(row, col);
    d[p.d_strides.at(row, col)] = p.c_has_result_type ? static_cast<const Out*>(p.c)[at]
                                                      : convert<Out>(static_cast<const In*>(p.c)[at]);
  }
  __syncthreads();
}

template <class Scalar>
TRIMAT_INLINE Scalar scalar(double re, double im) {
  if constexpr (cutlass::is_complex<Scalar>::value) {
    return Scalar(typename Scalar::value_type(re), typename Scalar::value_type(im));
  } else {
    return Scalar(re);
  }
}

// A rank-k plan's iterator could mask along the main diagonal, but gets only whole tiles.
template <class Tiles, class... Arguments>
TRIMAT_INLINE Tiles unmasked(Arguments... arguments) {
  if constexpr (Config::kRankK)
    return Tiles(arguments..., cutlass::FillMode::kNone);
  else
    return Tiles(arguments...);
}

TRIMAT_INLINE void store(const Product& p, Tile tile, int64 offset, const Mma::FragmentC& sums,
                         Epilogue::SharedStorage& shared) {
  const auto tiles = [&](const Out* data, const Strides& strides) {
    return unmasked<OutputTiles>(
        OutputTiles::Params(cutlass::layout::RowMajor(kTransposed ? strides.col : strides.row)),
        reinterpret_cast<OutputTiles::Element*>(const_cast<Out*>(data)), oriented(p.m, p.n), threadIdx.x,
        oriented(tile.top, tile.left));
  };
  Out* d = static_cast<Out*>(p.d) + p.d_strides.start(tile.batch) + offset;
  const Out* c = static_cast<const Out*>(p.c) + p.c_strides.start(tile.batch);
  const bool adds = !Config::kTriangular && p.c, reads_c = adds && epilogue_can_read(p, c);
  if (adds && !reads_c) copy_addend(p, tile, d);

  using Scalar = Epilogue::OutputOp::ElementCompute;
  const Epilogue::OutputOp::Params scalars(scalar<Scalar>(p.alpha, p.alpha_imag),
                                           adds ? scalar<Scalar>(p.beta, p.beta_imag) : Scalar(0));
  Epilogue epilogue(shared, threadIdx.x, cutlass::canonical_warp_idx_sync(), threadIdx.x % 32);
  epilogue(Epilogue::OutputOp(scalars), tiles(d, p.d_strides), sums,
           tiles(reads_c ? c : d, reads_c ? p.c_strides : p.d_strides));
}

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSM)
    trimat_cutlass(const __grid_constant__ trimat::SplitProduct args) {
  using namespace trimat;
  const Product& p = args.product;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Plan::SharedStorage*>(memory);
  const Tile tile = Tile::of_block(p, args.block(), args.blocks());
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (kStoresElements && !p.computed().touches(tile.top, tile.left, kTileRows, kTileCols)) {
    if (p.fills) fill_tile(p, tile);
    return;
  }
  if (kChecks) clear_if_ragged(p, tile, memory);
  auto sums = multiply(p, tile, args.own_k(), shared.main_loop);
  if (kChecks && has_suspects(sums)) return recompute(args, tile);
  if (kStoresElements && !suits_epilogue(p, tile))
    return store_elements<Accumulator<In>>(p, tile, args.own_offset(), parts_of(sums));
  store(p, tile, args.own_offset(), sums, shared.epilogue);
}
