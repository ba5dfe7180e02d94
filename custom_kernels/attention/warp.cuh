// What the tensor-core attention kernels of all architectures share: a warp owns 16 queries, masks their
// scores and stores their results. Operand tiles are panels of 64 columns, and each piece has its own panels.
#pragma once
#include "attention/softmax_carry.cuh"
#include "attention/recompute.cuh"
#include "tile/pieces.cuh"
#include "tile/row_writer.cuh"

namespace trimat {

// Hides from the 16 queries at `top` the keys that they do not see.
template <int kKeyTile, int kOptions>
struct KeyMask {
  using Visible = Visibility<kSlabRows, kKeyTile, kOptions>;
  static constexpr int kWords = ceil_div(kKeyTile, 32), kPerWord = kKeyTile / 2 / kWords;
  static_assert(kKeyTile == 16 || kKeyTile % 32 == 0);

  Visible visible;
  const bool* key_mask;
  int top;
  Range plain;  // these keys are seen by all of the queries, with scores that need no change of sign

  TRIMAT_INLINE KeyMask(const Attention& p, BatchIndex batch, int top, float sign)
      : visible{p, batch},
        key_mask(p.key_mask + p.key_mask_strides.start(batch)),
        top(top),
        plain(p.key_mask || sign != 1 ? Range{0, 0} : visible.keys_of_all(top, kSlabRows)) {}

  // Multiplies the visible entries by `sign`, and replaces the others.
  TRIMAT_INLINE void apply(Fragment<kKeyTile>& tile, int first_key, float sign, float hidden) const {
    if ((!Visible::kIsLocal || first_key >= plain.begin) && first_key + kKeyTile <= plain.end) return;
    const Attention& p = visible.p;
    const int lane = late_lane_index(), row = top + lane / 4;
    bool counts[kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word) counts[word] = first_key + 32 * word + lane < p.keys;
    if (p.key_mask) {  // one branch for all words, which the compiler would not find
#pragma unroll
      for (int word = 0; word < kWords; ++word)
        counts[word] &= key_mask[min(first_key + 32 * word + lane, p.keys - 1) * p.key_mask_strides.col];
    }
    const typename Visible::Bits bits[2] = {visible.bits_from(row, first_key),
                                            visible.bits_from(row + 8, first_key)};
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const uint32 counting = __ballot_sync(kAllLanes, counts[word]);
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) {
        const uint32 seen = (counting & bits[tile.row(i)].word(32 * word)) >> lane % 4 * 2;
        float& x = tile.x[16 * word + i];
        x = seen >> fragment_column(i) & 1 ? sign * x : hidden;
      }
    }
  }
};

// Turns the raw scores of the 16 queries at `top` into weights, a tile at a time.
template <class In, int kKeyTile, int kOptions, int kKind = kAttention>
struct SlabSoftmax : OnlineSoftmax<float, 2> {
  // Weights are rounded for their product with the values. Millions of small ones must not underflow float16.
  static constexpr int kGain = kSame<In, Half> && kKind == kAttention ? 15 : 0;
  static constexpr float kWithoutGain = 1.f / (1 << kGain);

  const Attention& p;
  KeyMask<kKeyTile, kOptions> mask;
  uint32 seeds[2];

  // Where several warps share the keys of a row, only one takes its sink.
  TRIMAT_INLINE SlabSoftmax(const Attention& p, BatchIndex batch, int top, bool takes_sink = true)
      : OnlineSoftmax(p.scale), p(p), mask(p, batch, top, sign) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = top + lane_index() / 4 + 8 * r;
      if (kOptions & kSinks && takes_sink) {
        start_with_sink<In>(*this, r, lane_index() % 4 == 0, p, batch, row);
        sum[r] *= 1 << kGain;
      }
      if (kOptions & kDropout) seeds[r] = Dropout::seed(p, batch, row);
    }
  }

  TRIMAT_INLINE void cap(Fragment<kKeyTile>& tile) const {
    if constexpr (kOptions & kCapped) cap_scores<In>(tile, float(p.inner_scale));
  }

  TRIMAT_INLINE void weigh(Fragment<kKeyTile>& tile, int first_key) {
    cap(tile);
    mask.apply(tile, first_key, sign, minus_infinity<float>());
    absorb<kGain>(tile, fragment_lanes());
    if constexpr (kOptions & kDropout) {
      const Dropout dropout(p);
      const uint32 key = first_key + late_lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kKeyTile / 2; ++i)
        tile.x[i] = dropout.keeps(seeds[tile.row(i)], key + fragment_column(i)) ? tile.x[i] : 0;
    }
  }

  // Once the sums are joined, turns the weighted values into results.
  template <class Values>
  TRIMAT_INLINE void finish(Values& total, BatchIndex batch) {
    divide_by_sum(total, sum);
    if (kOptions & kDropout) scale_rows(total, {float(p.kept_factor), float(p.kept_factor)});
    if constexpr (kOptions & kStatistics) {
      const int lane = late_lane_index();
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        sum[r] *= kWithoutGain;
        if (lane % 4 == 0) store_statistics<In>(*this, r, p, batch, mask.top + lane / 4 + 8 * r);
      }
    }
  }
};

template <class Config>
struct AttentionWarp {
  using Out = typename Config::Out;
  using Piece = Either<sizeof(typename Config::In) == 2, typename Config::In, BFloat16>;

  static constexpr int kPieces = Config::kPieces;
  static constexpr int kQueryTile = Config::kQueryTile, kKeyTile = Config::kKeyTile;
  // The sizes of q and v, padded to whole panels.
  static constexpr int kHead = Config::kHead, kValue = Config::kValue;
  static constexpr int kPanel = kLineBytes / sizeof(Piece), kHeadPanels = kHead / kPanel,
                       kValuePanels = kValue / kPanel;
  static constexpr int kStagingBytes = LineWriter<Out>::kStagingBytes;
  static_assert(kHead % kPanel == 0 && kValue % kPanel == 0);

  using Visible = Visibility<kQueryTile, kKeyTile, Config::kOptions>;
  using Softmax = SlabSoftmax<typename Config::In, kKeyTile, Config::kOptions, Config::kKind>;
  using Scores = Fragment<kKeyTile>;
  using Queries = LeftOperand<Piece, kPieces, kHead>;
  using Weights = LeftOperand<Piece, kPieces, kKeyTile>;

  static TRIMAT_INLINE int first_query(int query_tile, int warp) {
    return query_tile * kQueryTile + warp * kSlabRows;
  }

  static TRIMAT_INLINE LineWriter<Out> result_rows(const Attention& p, BatchIndex batch, int top) {
    return {static_cast<Out*>(p.out) + p.out_strides.start(batch) + top * p.out_strides.row, p.out_strides,
            min(p.queries - top, kSlabRows), Config::kKind == kAttention ? p.value_size : p.keys,
            p.vector_out};
  }

  // The epilogue, once the sums are joined.
  template <class Values>
  static TRIMAT_INLINE void store_results(const Attention& p, BatchIndex batch, int top, Softmax& softmax,
                                          Values& total, uint32 staging, FiniteCheck<float>& check) {
    softmax.finish(total, batch);
    check.add(total.x);
    result_rows(p, batch, top).store(total, 0, staging);
  }

  // For a warp whose check has failed.
  static TRIMAT_INLINE void repair(const Attention& p, BatchIndex batch, int query_tile, int warp) {
    Recompute<Config> again(p, batch, first_query(query_tile, warp), kSlabRows);
    if constexpr (Config::kKind == kAttention) {
      again.results();
    } else {
      again.probabilities();
    }
  }

  // The probabilities of a warp's queries, in two passes over the keys: one for the sums, one to store.
  // scores_of(tile, key tile, meanwhile) computes raw scores, and calls meanwhile() while it would otherwise
  // wait.
  template <class ScoresOf>
  static TRIMAT_INLINE void store_probabilities(const Attention& p, BatchIndex batch, int query_tile,
                                                int warp, uint32 staging, FiniteCheck<float>& check,
                                                ScoresOf scores_of) {
    const Visible visible{p, batch};
    const int top = first_query(query_tile, warp);
    const Range tiles = visible.key_tiles(query_tile);
    Softmax softmax(p, batch, top);

    // The first pass has nothing of its own to store. It writes the zeros of the queries at the other end of
    // the matrix, which have about as many hidden tiles as these have visible ones, and so memory is always
    // busy.
    const int opposite = visible.opposite(query_tile);
    const auto opposite_rows = result_rows(p, batch, first_query(opposite, warp));
    int zeros_from = visible.key_tiles(opposite).end * kKeyTile;
    for (int j = tiles.begin; j < tiles.end; ++j, zeros_from += kKeyTile) {
      Scores tile;
      scores_of(tile, j, [&] { opposite_rows.store_zeros(zeros_from, min(zeros_from + kKeyTile, p.keys)); });
      softmax.weigh(tile, j * kKeyTile);
    }
    opposite_rows.store_zeros(zeros_from, p.keys);
    join_row_sums(softmax.sum, fragment_lanes());
    check.add(softmax.sum);

    const auto rows = result_rows(p, batch, top);
    if (Visible::kIsLocal) rows.store_zeros(0, tiles.begin * kKeyTile);
    for (int j = tiles.begin; j < tiles.end; ++j) {
      Scores tile;
      scores_of(tile, j, [] {});
      softmax.cap(tile);
      if (softmax.sign != 1) scale_rows(tile, {softmax.sign, softmax.sign});
      softmax.normalise(tile);
      softmax.mask.apply(tile, j * kKeyTile, 1, 0);
      rows.store(tile, j * kKeyTile, staging);
    }
  }
};

}  // namespace trimat
