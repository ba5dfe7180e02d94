// What the backward kernels of all architectures share.
//
// A block owns a tile of queries or of keys, and steps through the tiles of the other kind. So one block adds
// up each gradient, in a fixed order. A tile is a pair of operands: q and grad_out, or k and v. Each step
// computes
//   scores = own first @ step's first.mT      slopes = own second @ step's second.mT
// and turns them into the probabilities, and the gradient of the unscaled scores. Then it adds
//   slopes @ step's first  to grad_q or grad_k      probabilities @ step's second  to grad_v.
// In FlashAttention's notation, slopes are dP and then dS, and a row's mean is D.
// A warp has 16 of the own rows. With keys, its slabs are transposed, and are left operands as they stand.
#pragma once
#include "attention/recompute_gradients.cuh"
#include "attention/warp.cuh"

namespace trimat {

template <class Config>
struct BackwardWarp {
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Piece = Either<sizeof(In) == 2, In, BFloat16>;

  static constexpr bool kOwnsQueries = Config::kGradQ;
  static constexpr bool kHasSlopes = Config::kGradQ || Config::kGradK, kHasGradV = Config::kGradV;
  // The passes need nothing of each other, so each takes over the SMs that the one before leaves.
  static constexpr bool kIsFirstPass = kOwnsQueries, kIsLastPass = kHasGradV;
  static constexpr int kPieces = Config::kPieces, kOwn = Config::kOwnRows, kStep = Config::kStepRows;
  static constexpr int kOptions = Config::kOptions;
  static constexpr int kWidth = Config::kWidth;  // of all operands, padded to whole panels
  static constexpr int kPanel = kLineBytes / sizeof(Piece), kPanels = kWidth / kPanel;
  static constexpr bool kScalesLoss = kSame<In, Half> && kHasSlopes;
  static_assert(kOwnsQueries != (Config::kGradK || Config::kGradV));

  using Visible = Visibility<kOwnsQueries ? kOwn : kStep, kOwnsQueries ? kStep : kOwn, kOptions>;
  using Scores = Fragment<kStep>;
  using Weights = LeftOperand<Piece, kPieces, kStep>;
  using Gradient = Fragment<kWidth>;

  // The steps of one own tile. There is at least one. Keys meet a tile of each of their query heads in turn.
  struct Walk {
    BatchIndex batch;
    int tile, direction;
    uint32 head = 0, heads;
    int tiles_left;

    TRIMAT_INLINE Walk(const Backward& g, BatchTile own) : batch(own.batch), heads(g.summed_heads) {
      const Visible visible{g.forward, batch};
      const Range tiles = kOwnsQueries ? visible.key_tiles(own.index) : visible.query_tiles(own.index);
      // Long key tiles start together at the last query, and a short one starts where its long one ended. So
      // the blocks of a head read the same queries at the same time, and L2 serves all but the first.
      const bool descends = !kOwnsQueries && 2 * own.index < visible.key_tile_count();
      tile = descends ? tiles.end - 1 : tiles.begin, direction = descends ? -1 : 1;
      tiles_left = tiles.end - tiles.begin - 1;
    }

    TRIMAT_INLINE int first_row() const { return tile * kStep; }
    TRIMAT_INLINE bool is_last() const { return tiles_left == 0 && (kOwnsQueries || head + 1 == heads); }
    TRIMAT_INLINE uint32 later_steps() const {
      return kOwnsQueries ? tiles_left : (tiles_left + 1) * heads - head - 1;
    }
    TRIMAT_INLINE void advance() {
      if (!kOwnsQueries) {
        ++batch.inner;
        if (++head < heads) return;
        batch.inner -= heads, head = 0;
      }
      tile += direction, --tiles_left;
    }
  };

  // Such a row may be NaN, and must not cost a recomputation.
  static TRIMAT_INLINE bool sees_no_key(const RowPair* rows, int row) {
    return rows[row / 2].share[row % 2] == Share<In>::of_no_key();
  }

  const Backward& g;
  BatchIndex batch;
  int top;
  float scale, factor;  // of the products of q and k, and of the exponents
  KeyMask<kStep, kOptions> key_mask;
  Range plain_queries;  // with keys, those that see all 16
  RowPair own;          // with queries, of this lane's two rows
  // For float16, what the gradients of each own row's scores are multiplied by. It only ever falls.
  float loss_scale[2] = {0x1p45f, 0x1p45f};

  // `rows` are those of the own tile, if it is one of queries.
  TRIMAT_INLINE BackwardWarp(const Backward& g, BatchTile tile, int warp, const RowPair* rows)
      : g(g),
        batch(tile.batch),
        top(tile.index * kOwn + warp * kSlabRows),
        scale(opaque(float(g.forward.scale * g.forward.inner_scale))),
        factor(opaque(float(g.forward.scale * kLog2E))),
        key_mask(g.forward, batch, top, 1) {
    const Visible visible{g.forward, batch};
    plain_queries = {visible.queries_of_key(top + kSlabRows - 1).begin, visible.queries_of_key(top).end};
#pragma unroll
    for (int r = 0; r < 2 * kOwnsQueries; ++r) {
      const int row = warp * kSlabRows + lane_index() / 4 + 8 * r;
      const RowPair& pair = rows[row / 2];
      own.top_score[r] = pair.top_score[row % 2], own.share[r] = pair.share[row % 2];
      own.mean[r] = pair.mean[row % 2], own.seed[r] = pair.seed[row % 2];
    }
  }

  // A step is weighed in two halves, of which the first needs no slopes. `first` is its first row, and `rows`
  // are its own, if it is one of queries.
  TRIMAT_INLINE void weigh_scores(Scores& scores, int first, const RowPair* rows) const {
    if constexpr (kOptions & kCapped) {
      cap_scores<In>(scores, float(g.forward.inner_scale));
    } else {
      to_probabilities(scores, first, rows);
    }
  }

  // The scale comes before the rounding to 16 bits, which would otherwise overflow first.
  TRIMAT_INLINE void weigh_slopes(Scores& slopes, Scores& scores, int first, const RowPair* rows) const {
    const Dropout dropout(g.forward);
    const float kept_factor = g.forward.kept_factor;
    const auto kept = [&](int i, uint32 seed) {
      const int lane = lane_index();
      const int key =
          kOwnsQueries ? first + lane % 4 * 2 + fragment_column(i) : top + lane / 4 + fragment_row(i);
      return !(kOptions & kDropout) ? 1 : dropout.keeps(seed, key) ? kept_factor : 0;
    };
    if (kOptions & kCapped) {
      for_each_score(rows, [&](int i, const RowPair& pair, int which) {
        const float slope = fmaf(slopes.x[i] * kept(i, pair.seed[which]), scale, -pair.mean[which]);
        if (kHasSlopes) slopes.x[i] = slope * fmaf(-scores.x[i], scores.x[i], 1);
      });
      to_probabilities(scores, first, rows);
    }
    for_each_score(rows, [&](int i, const RowPair& pair, int which) {
      const float factor = kept(i, pair.seed[which]);
      if (kHasSlopes)
        slopes.x[i] =
            scores.x[i] *
            (kOptions & kCapped ? slopes.x[i] : fmaf(slopes.x[i] * factor, scale, -pair.mean[which]));
      scores.x[i] *= factor != 0;  // `store` applies the rest of it, which could overflow float16 here
    });
  }

  // Keeps the largest slope of each row near the top of float16's range, so that small ones do not underflow.
  // `total` is the sum of the earlier steps, whose product must have ended.
  TRIMAT_INLINE void fit_to_float16(Scores& slopes, Gradient& total) {
    if constexpr (kScalesLoss) {
      scale_rows(slopes, loss_scale);
      float shrink[2] = {};
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i)
        shrink[slopes.row(i)] = fmaxf(shrink[slopes.row(i)], fabsf(slopes.x[i]));
      if (!any_lane(fmaxf(shrink[0], shrink[1]) > 0x1p15f)) return;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float largest =
            fragment_lanes().reduce(shrink[r], [](float a, float b) { return fmaxf(a, b); });
        // The power of two that brings it just above 2 ** 11, which leaves later steps room to grow.
        const uint32 exponent = 2 * 127 + 11 - (__float_as_uint(largest) >> 23);
        shrink[r] = largest > 0x1p15f && is_finite(largest) ? __uint_as_float(exponent << 23) : 1;
        loss_scale[r] *= shrink[r];
      }
      scale_rows(slopes, shrink), scale_rows(total, shrink);
    }
  }

  // The earlier runs of the long sums: see softmax_carry.cuh. They wait without their loss scale.
  static constexpr int kSecond = kHasSlopes * kWidth / 2;
  using Carry = Parked<float, kSecond + kHasGradV * kWidth / 2>;
  static constexpr uint32 kRunOfSteps = kLongestRun / kStep;

  // Runs are counted back from the last step, so that they need no counter.
  static TRIMAT_INLINE bool ends_run(const Walk& walk) {
    return Config::kIsLong ? walk.later_steps() % kRunOfSteps == 0 : walk.is_last();
  }

  TRIMAT_INLINE void add_carry(Carry& carry, Gradient& of_first, Gradient& of_second) const {
    const float* parked = carry.data();
#pragma unroll
    for (int i = 0; i < kHasSlopes * kWidth / 2; ++i)
      of_first.x[i] += parked[i] * (kScalesLoss ? loss_scale[of_first.row(i)] : 1);
#pragma unroll
    for (int i = 0; i < kHasGradV * kWidth / 2; ++i) of_second.x[i] += parked[kSecond + i];
  }

  TRIMAT_INLINE void park(Carry& carry, Gradient& of_first, Gradient& of_second) const {
    float* parked = carry.data();
#pragma unroll
    for (int i = 0; i < kHasSlopes * kWidth / 2; ++i) parked[i] = of_first.x[i] * unscaling(of_first.row(i));
#pragma unroll
    for (int i = 0; i < kHasGradV * kWidth / 2; ++i) parked[kSecond + i] = of_second.x[i];
    of_first = of_second = {};
  }

  // Own rows never mix, so those that do not count are cleared only here.
  TRIMAT_INLINE void store(Gradient& of_first, Gradient& of_second, uint32 staging,
                           FiniteCheck<float>& check) const {
    const Attention& p = g.forward;
    bool counts[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = top + late_lane_index() / 4 + 8 * r;
      counts[r] =
          kOwnsQueries ? own.share[r] != Share<In>::of_no_key() : Visible{p, batch}.needs(0, p.queries, row);
    }
    const auto store_to = [&](void* matrix, const Strides& strides, const int& cols, const int& vectors,
                              Gradient& gradient, const float (&factors)[2]) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i)
        gradient.x[i] = counts[gradient.row(i)] ? factors[gradient.row(i)] * gradient.x[i] : 0;
      check.add(gradient.x);
      const int rows = min((kOwnsQueries ? p.queries : p.keys) - top, kSlabRows);
      const BatchIndex part{batch.outer, batch.middle,
                            kOwnsQueries ? batch.inner : batch.inner / g.summed_heads};
      Out* first = static_cast<Out*>(matrix) + strides.start(part) + top * strides.row;
      LineWriter<Out>{first, strides, rows, cols, vectors}.store(gradient, 0, staging);
    };
    constexpr float kWithoutGain = 1.f / (1 << Share<In>::kGain);
    const float of_slopes[2] = {kWithoutGain * unscaling(0), kWithoutGain * unscaling(1)};
    const float of_values = kOptions & kDropout ? kWithoutGain * float(p.kept_factor) : kWithoutGain;
    if (Config::kGradQ)
      store_to(g.grad_q, g.grad_q_strides, p.head_size, g.vector_heads, of_first, of_slopes);
    if (Config::kGradK)
      store_to(g.grad_k, g.grad_k_strides, p.head_size, g.vector_heads, of_first, of_slopes);
    if (Config::kGradV)
      store_to(g.grad_v, g.grad_v_strides, p.value_size, g.vector_values, of_second, {of_values, of_values});
  }

  // For a warp whose check has failed.
  static TRIMAT_INLINE void repair(const Backward& g, BatchTile tile, int warp) {
    const RecomputeGradients<In, Out, kOptions> again(g, tile.batch, tile.index * kOwn + warp * kSlabRows,
                                                      kSlabRows);
    if constexpr (kOwnsQueries) {
      again.of_queries();
    } else {
#pragma unroll 1
      for (int is_v = !Config::kGradK; is_v <= kHasGradV; ++is_v) again.of_keys(is_v);
    }
  }

 private:
  // The reciprocal of a power of two.
  TRIMAT_INLINE float unscaling(int r) const {
    return kScalesLoss ? __uint_as_float((2 * 127 << 23) - __float_as_uint(loss_scale[r])) : 1;
  }

  TRIMAT_INLINE void to_probabilities(Scores& scores, int first, const RowPair* rows) const {
    for_each_score(rows, [&](int i, const RowPair& pair, int which) {
      scores.x[i] = Share<In>::probability(scores.x[i] - pair.top_score[which], factor, pair.share[which]);
    });
    kOwnsQueries ? key_mask.apply(scores, first, 1, 0) : hide_queries(scores, first);
  }

  // Calls visit(i, pair, which of the pair) with the query of each of a slab's elements.
  template <class Visit>
  TRIMAT_INLINE void for_each_score(const RowPair* rows, Visit visit) const {
#pragma unroll
    for (int first = 0; first < kStep / 2; first += 4) {
      const RowPair pair = kOwnsQueries ? own : rows[first + lane_index() % 4];
#pragma unroll
      for (int i = first; i < first + 4; ++i) visit(i, pair, kOwnsQueries ? Scores::row(i) : i % 2);
    }
  }

  // Queries past the last need no mask: their share gives zeros.
  TRIMAT_INLINE void hide_queries(Scores& tile, int first_query) const {
    constexpr bool kIsLocal = Visible::kIsLocal;
    if (plain_queries.begin <= first_query && (!kIsLocal || first_query + kStep <= plain_queries.end)) return;
    const int lane = late_lane_index(), first = first_query + lane % 4 * 2;
    int begin[2], end[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range queries = Visible{g.forward, batch}.queries_of_key(top + lane / 4 + 8 * r);
      begin[r] = queries.begin - first, end[r] = queries.end - first;
    }
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) {
      const int col = fragment_column(i), r = tile.row(i);
      tile.x[i] = col >= begin[r] && (!kIsLocal || col < end[r]) ? tile.x[i] : 0;
    }
  }
};

}  // namespace trimat
