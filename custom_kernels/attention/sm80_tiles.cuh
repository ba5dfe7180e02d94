// Loading and multiplying the tiles of attention with cp.async and mma.sync. A block takes one tile of
// queries.
#pragma once
#include "arch/dependent_launch.cuh"
#include "attention/warp.cuh"
#include "tile/loader.cuh"

namespace trimat::sm80 {

// Where a lane points ldmatrix: at `row`, in the left or right half of the step-th 16 columns of a piece.
template <int kRows, int kPanels>
TRIMAT_INLINE uint32 matrix_address(uint32 tile, int piece, int step, int row, int half) {
  return tile + (piece * kPanels + step / 4) * kRows * kLineBytes +
         AmpereSwizzle::offset(row, step % 4 * 32 + half * 16);
}

// Adds a product to `sum`, 16 columns and 16 of the inner dimension at a time.
// fetch_left(step) fills that step of `left`, and right_address(piece, step, group of columns) points
// ldmatrix. kSwapped takes the terms in the order of the transposed product, and so gives its bits.
template <bool kTransposed, bool kSwapped, int kSize, class Piece, int kPieces, int kInner, class FetchLeft,
          class RightAddress>
TRIMAT_INLINE void multiply(Tile<float, 2, kSize, 2>& sum, const LeftOperand<Piece, kPieces, kInner>& left,
                            FetchLeft fetch_left, RightAddress right_address) {
  // Tensor cores truncate as they add. So with pieces, the small terms, the large one and `sum` meet only in
  // float32.
  Tile<float, 2, kSize, 2> small{}, large{};
#pragma unroll
  for (int step = 0; step < kInner / kPieceStep; ++step) {
    fetch_left(step);
#pragma unroll
    for (int group = 0; group < kSize / 8; ++group) {
      uint32 right[kPieces][2][2];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        load_matrices<kTransposed>(right_address(i, step, group), right[i][0][0], right[i][0][1],
                                   right[i][1][0], right[i][1][1]);
      }
      for_each_term<kPieces>([&](int one, int other, bool) {
        const int left_piece = kSwapped ? other : one, right_piece = kSwapped ? one : other;
        float* to = (kPieces == 1 ? sum : left_piece || right_piece ? small : large).x + 8 * group;
        mma<Piece>(reinterpret_cast<float (&)[4]>(to[0]), left.x[left_piece][step], right[right_piece][0]);
        mma<Piece>(reinterpret_cast<float (&)[4]>(to[4]), left.x[left_piece][step], right[right_piece][1]);
      });
    }
  }
  if (kPieces > 1) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum.x[i] += small.x[i] + large.x[i];
  }
}

// For Loader::load_rows: which of this thread's rows are wanted. It asks about all at once, since that may
// read memory.
template <int kRows, int kThreads>
struct WantedRows {
  static constexpr uint32 kRowsAtOnce = kThreads / 8;
  int first;
  uint32 bits = ~0u;

  template <class Wanted>
  TRIMAT_INLINE void keep(Wanted wanted) {
    uint32 kept = 0;
#pragma unroll
    for (int i = 0; i < kRows / kRowsAtOnce; ++i)
      kept |= uint32(wanted(first + i * kRowsAtOnce + threadIdx.x / 8)) << i;
    bits &= kept;
  }

  TRIMAT_INLINE bool operator()(int row) const { return bits >> (row - first) / kRowsAtOnce & 1; }
};

// Fills one step of `left` from the 16 rows at `slab`, in a tile of kRows rows.
template <int kRows, class Piece, int kPieces, int kCols>
TRIMAT_INLINE void read_slab(LeftOperand<Piece, kPieces, kCols>& left, uint32 slab, int step) {
  const int lane = lane_index();
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    uint32(&a)[4] = left.x[piece][step];
    load_matrices<false>(matrix_address<kRows, kCols / 64>(slab, piece, step, lane % 16, lane / 16), a[0],
                         a[1], a[2], a[3]);
  }
}

// sum += left @ rows.mT, for some rows of a tile of kRows.
template <int kRows, int kPanels, bool kSwapped = false, int kSize, class Left, class FetchLeft>
TRIMAT_INLINE void multiply_transposed(Tile<float, 2, kSize, 2>& sum, const Left& left, uint32 rows,
                                       FetchLeft fetch_left) {
  const int lane = lane_index(), row = lane % 8 + lane / 16 * 8;
  multiply<false, kSwapped>(sum, left, fetch_left, [&](int piece, int step, int group) {
    return matrix_address<kRows, kPanels>(rows, piece, step, row, lane / 8 % 2) + group * 16 * kLineBytes;
  });
}

// total += weights @ tile, of `size` columns. Pieces need two more sets of accumulators, so they take few
// columns at a time.
template <int kSize, class Piece, int kPieces, int kRows>
TRIMAT_INLINE void add_weighted_rows(Tile<float, 2, kSize, 2>& total,
                                     const LeftOperand<Piece, kPieces, kRows>& weights, uint32 tile,
                                     int size) {
  constexpr int kWidth = 2 * kSize, kCols = kPieces == 1 ? kWidth : 32;
  const int lane = lane_index();
#pragma unroll
  for (int left = 0; left < kWidth; left += kCols) {
    // Besides skipping the padding, the branch keeps ptxas from loading so far ahead that it spills.
    if (left > 0 && left >= size) break;
    auto& columns = reinterpret_cast<Fragment<kCols>&>(total.x[left / 2]);
    multiply<true, false>(
        columns, weights, [](int) {},
        [&](int piece, int step, int group) {
          return matrix_address<kRows, kWidth / 64>(tile, piece, left / 16 + group, lane % 16, lane / 16) +
                 step * kPieceStep * kLineBytes;
        });
  }
}

template <class Config>
struct AttentionBlock {
  using Warp = AttentionWarp<Config>;
  using Piece = typename Warp::Piece;
  static constexpr int kPieces = Warp::kPieces, kQueryTile = Warp::kQueryTile, kKeyTile = Warp::kKeyTile;
  static constexpr int kHead = Warp::kHead, kHeadPanels = Warp::kHeadPanels;
  static constexpr int kThreads = kQueryTile / kSlabRows * 32;
  static constexpr int kQueryBytes = kPieces * kHeadPanels * kQueryTile * kLineBytes;
  static constexpr int kKeyBytes = kPieces * kHeadPanels * kKeyTile * kLineBytes;
  // Probabilities need the queries' shared memory for staging.
  static constexpr bool kKeepsQueries = Config::kKind == kProbs || kPieces * kHead + Warp::kValue <= 256;

  const PackedAttention& a;
  const Attention& p;
  uint32 shared;  // the queries, and then two tiles of keys or values
  int warp, query_tile;
  BatchIndex batch;
  typename Warp::Queries queries;

  TRIMAT_INLINE AttentionBlock(const PackedAttention& a, uint32 shared)
      : a(a), p(a.attention), shared(shared), warp(warp_index()) {
    const BatchTile tile = typename Warp::Visible{p}.tile_of_block(blockIdx.x);
    query_tile = tile.index, batch = tile.batch;
  }

  TRIMAT_INLINE typename Warp::Visible visible() const { return {p, batch}; }
  TRIMAT_INLINE Range key_tiles() const { return visible().key_tiles(query_tile); }

  // The warp's own rows of the queries, which no other warp reads.
  TRIMAT_INLINE uint32 staging() const { return shared + warp * Warp::kStagingBytes; }

  // Rows that are not `wanted` become zeros without being read.
  template <int kRows, int kPanels, class Wanted>
  TRIMAT_INLINE void copy(uint32 tile, Packed operand, int first, int size, Wanted wanted) const {
    const Strides& strides = a.packed_strides[operand];
    const Piece* matrix = static_cast<const Piece*>(a.packed[operand]) + strides.start(batch);
    const int cols = kPieces > 1 ? kPieces * kPanels * Warp::kPanel : size;
    Loader<Piece, true, kRows, kThreads>::template load_rows<kPieces * kPanels>(tile, matrix, strides.row,
                                                                                first, cols, wanted);
    commit_copies();
  }

  TRIMAT_INLINE void copy_keys(uint32 tile, int key_tile) const {
    copy<kKeyTile, kHeadPanels>(tile, kPackedK, key_tile * kKeyTile, p.head_size,
                                [&](int key) { return key < p.keys; });
  }

  // Every copy has landed, and every warp is done with the tile before.
  static TRIMAT_INLINE void wait_for_tile() {
    wait_for_copies<0>();
    __syncthreads();
  }

  // Fetches the queries and the first keys.
  TRIMAT_INLINE void start() {
    wait_for_previous_kernel();
    copy<kQueryTile, kHeadPanels>(shared, kPackedQ, query_tile * kQueryTile, p.head_size,
                                  [&](int row) { return row < p.queries; });
    copy_keys(shared + kQueryBytes, key_tiles().begin);
    if (kKeepsQueries) {
      wait_for_tile();
#pragma unroll
      for (int step = 0; step < kHead / kPieceStep; ++step) read_queries(step);
    }
  }

  TRIMAT_INLINE void read_queries(int step) { read_slab<kQueryTile>(queries, staging(), step); }

  TRIMAT_INLINE void multiply_keys(typename Warp::Scores& scores, uint32 keys) {
    scores = {};
    multiply_transposed<kKeyTile, kHeadPanels>(scores, queries, keys, [&](int step) {
      if (!kKeepsQueries) read_queries(step);
    });
  }
};

}  // namespace trimat::sm80
