// Which keys each query sees: a tile's range of keys or queries, the mask, and the order of tiles.
// No kernel reads the diagonal itself. Integer arithmetic only, so the tests also run it on the CPU.
#pragma once
#include "attention/attention.cuh"

namespace trimat {

// A tile of queries or keys, in one matrix of the batch.
struct BatchTile {
  BatchIndex batch;
  int index;
};

// Both ends of a query's keys grow with the query, and both ends of a key's queries with the key.
template <int kQueryTile, int kKeyTile, int kOptions = 0>
struct Visibility {
  static constexpr bool kIsLocal = kOptions & kLocal;

  const Attention& p;
  BatchIndex batch;  // the orders of tiles need none

  // ---- Ranges. They ignore the key mask.

  // Rows past the last count as the last.
  TRIMAT_INLINE Range keys_of_query(int64 row) const {
    row = min(row, int64(p.queries) - 1);
    const int end = clamp<int64>(row + p.diagonal + 1, 0, p.keys);
    if (!kIsLocal) return {0, end};
    const int begin = clamp<int64>((p.one_position ? 0 : row) + p.diagonal + 1 - p.window, 0, end);
    return in_document(row, {begin, end});
  }

  TRIMAT_INLINE Range queries_of_key(int64 key) const {
    const int begin = clamp<int64>(key - p.diagonal, 0, p.queries);
    if (!kIsLocal) return {begin, p.queries};
    const int64 end = key - p.diagonal + p.window;
    return in_document(
        min(key, int64(p.keys) - 1),
        {begin, int(clamp<int64>(p.one_position && end > 0 ? p.queries : end, begin, p.queries))});
  }

  // The keys that some, or all, of the queries from `top` on see.
  template <class Index>
  TRIMAT_INLINE Range keys_of_any(Index top, int rows) const {
    return {keys_of_query(top).begin, keys_of_query(top + rows - 1).end};
  }
  TRIMAT_INLINE Range keys_of_all(int top, int rows) const {
    return {keys_of_query(top + rows - 1).begin, keys_of_query(top).end};
  }

  TRIMAT_INLINE int query_tile_count() const { return ceil_div(p.queries, kQueryTile); }
  TRIMAT_INLINE int key_tile_count() const { return ceil_div(p.keys, kKeyTile); }

  // Queries that see no key still take one tile, all of it hidden.
  TRIMAT_INLINE Range key_tiles(int query_tile) const {
    const Range keys = keys_of_any(query_tile * kQueryTile, kQueryTile);
    const int end = max(1, ceil_div(keys.end, kKeyTile));
    return {kIsLocal ? min(keys.begin / kKeyTile, end - 1) : 0, end};
  }

  // A query tile's key tiles in at most `splits` even parts. The parts that are not used are empty.
  TRIMAT_INLINE int used_splits(int query_tile, int splits) const {
    const Range tiles = key_tiles(query_tile);
    return min(splits, tiles.end - tiles.begin);
  }
  TRIMAT_INLINE Range split_of_key_tiles(int query_tile, int split, int splits) const {
    const Range tiles = key_tiles(query_tile);
    const int each = (tiles.end - tiles.begin) / splits, longer = (tiles.end - tiles.begin) % splits;
    const int begin = tiles.begin + split * each + min(split, longer);
    return {begin, begin + each + (split < longer)};
  }

  // Those that see some key of the tile. Keys that no query sees still take one.
  TRIMAT_INLINE Range query_tiles(int key_tile) const {
    const int first = key_tile * kKeyTile;
    const int end = max(1, ceil_div(queries_of_key(first + kKeyTile - 1).end, kQueryTile));
    return {min(queries_of_key(first).begin / kQueryTile, end - 1), end};
  }

  // ---- Masks

  TRIMAT_INLINE bool sees(int64 row, int64 key) const {
    const Range keys = keys_of_query(row);
    return (!kIsLocal || key >= keys.begin) && key < keys.end && p.key_counts(batch, key);
  }

  // Whether a key up to the last query's diagonal is seen by no query. It must not be multiplied: it may be
  // NaN.
  TRIMAT_INLINE bool hides(int64 key) const { return !p.key_counts(batch, key) || passes_over(key); }
  // The same, but for the key mask.
  TRIMAT_INLINE bool passes_over(int64 key) const {
    const Range queries = queries_of_key(key);
    return kIsLocal && queries.begin == queries.end;
  }
  TRIMAT_INLINE bool may_hide() const {
    return p.key_mask || (kIsLocal && (p.window <= p.diagonal || (p.documents && p.diagonal < 0)));
  }

  // Whether the queries from `top` on may need this key.
  template <class Index>
  TRIMAT_INLINE bool needs(Index top, int rows, Index key) const {
    return key < keys_of_any(top, rows).end && !hides(key);
  }

  // The mask of a query, 32 keys at a time. It ignores the key mask and the end of the keys.
  struct Bits {
    int begin, end;

    // Bit i says whether it sees the key `right` + i further.
    TRIMAT_INLINE uint32 word(int right) const {
      const auto below = [&](int edge) { return __funnelshift_lc(~0u, 0, max(edge - right, 0)); };
      return kIsLocal ? below(end) & ~below(begin) : below(end);
    }
  };
  TRIMAT_INLINE Bits bits_from(int row, int first_key) const {
    if (!kIsLocal) return {0, row + p.diagonal + 1 - first_key};
    const Range keys = keys_of_query(row);
    return {keys.begin - first_key, keys.end - first_key};
  }

  // ---- Orders of query tiles

  // The tile as far from the last as this one is from the first. Counted from the end, long rows come first.
  TRIMAT_INLINE int opposite(int query_tile) const { return query_tile_count() - 1 - query_tile; }

  // For a grid with a block for each tile.
  TRIMAT_INLINE BatchTile tile_of_block(uint32 block) const {
    const Ranked job = ranked_job(block, query_tile_count(), p.batch_count());
    return {BatchIndex::of(job.matrix, p.batch), query_tile_count() - 1 - job.longer_tiles};
  }

  // For sizes up to the largest int, where each tile is `across` jobs. Calls work(batch, first query, job of
  // the tile) for this worker's share, matrix by matrix and long rows first.
  template <class Work>
  TRIMAT_INLINE void for_each_job(int64 across, uint32 worker, uint32 workers, Work work) const {
    const int64 down = ceil_div<int64>(p.queries, kQueryTile);
    for (int64 i = worker; i < across * down * p.batch_count(); i += workers) {
      const int64 top = (down - 1 - i / across % down) * kQueryTile;
      work(BatchIndex::of(i / across / down, p.batch), top, i % across);
    }
  }

  // For persistent blocks. Calls work(batch, query tile) for this worker's share.
  template <class Work>
  TRIMAT_INLINE void for_each_query_tile(uint32 worker, uint32 workers, Work work) const {
    deal(query_tile_count(), p.batch_count(), worker, workers,
         [&](uint32 matrix, uint32 tile) { work(BatchIndex::of(matrix, p.batch), int(tile)); });
  }

  // ---- The same orders for key tiles, whose first is the longest. One stands for `heads` neighbours along
  // the inner dimension of the batch, which share their keys.

  TRIMAT_INLINE BatchTile key_tile_of_block(uint32 heads, uint32 block) const {
    const Ranked job = ranked_job(block, key_tile_count(), p.batch_count() / heads);
    return {BatchIndex::of(job.matrix * heads, p.batch), job.longer_tiles};
  }

  template <class Work>
  TRIMAT_INLINE void for_each_key_tile(uint32 heads, uint32 worker, uint32 workers, Work work) const {
    deal(key_tile_count(), p.batch_count() / heads, worker, workers, [&](uint32 matrix, uint32 tile) {
      work(BatchIndex::of(matrix * heads, p.batch), key_tile_count() - 1 - int(tile));
    });
  }

 private:
  TRIMAT_INLINE Range in_document(int64 position, Range range) const {
    return p.documents ? range.within(p.documents[p.documents_strides.start(batch) + position]) : range;
  }

  struct Ranked {
    uint32 matrix;
    int longer_tiles;
  };

  // Long tiles go first, within groups of matrices that are few enough for their operands to stay in L2.
  static TRIMAT_INLINE Ranked ranked_job(uint32 block, uint32 tiles, uint32 all_matrices) {
    constexpr uint32 kGroup = 16;
    const uint32 first = block / (kGroup * tiles) * kGroup;
    const uint32 within = block - first * tiles, matrices = min(kGroup, all_matrices - first);
    return {first + within % matrices, int(within / matrices)};
  }

  // Calls work(matrix, tile), where a higher tile is longer. All workers get about the same length.
  template <class Work>
  static TRIMAT_INLINE void deal(uint32 tiles, uint32 matrices, uint32 worker, uint32 workers, Work work) {
    const uint32 pairs = (tiles + 1) / 2;
    // Up to five tiles a worker, all keys and values fit in L2 at once.
    const bool few = tiles * matrices <= 5 * workers;
    for (uint32 turn = 0;; ++turn) {
      uint32 matrix, tile;
      if (few) {  // dealt out from the longest to the shortest, back and forth
        const uint32 rank = turn * workers + (turn % 2 ? workers - 1 - worker : worker);
        if (rank >= tiles * matrices) return;
        matrix = rank % matrices, tile = tiles - 1 - rank / matrices;
      } else {  // matrix by matrix, a long tile and then the short one opposite
        const uint32 pair = turn / 2 * workers + worker, low = pair % pairs, high = tiles - 1 - low;
        if (pair >= pairs * matrices) return;
        if (turn % 2 && low == high) continue;
        matrix = pair / pairs, tile = turn % 2 ? low : high;
      }
      work(matrix, tile);
    }
  }
};

}  // namespace trimat
