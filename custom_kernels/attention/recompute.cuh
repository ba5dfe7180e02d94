// Kernels multiply whole tiles, so NaN or Inf also reaches rows that do not see it. Their sums may overflow,
// and prepare.cu gives NaN for operands that its pieces cannot hold. So a warp checks the results that it
// has stored, and computes those that are not finite again, in float64 and with exact masks.
//
// Most such results are truly NaN or Inf, and a few of their terms show it. The whole sum comes last.
#pragma once
#include "attention/visibility.cuh"
#include "attention/warp_rows.cuh"
#include "attention/weighing.cuh"

namespace trimat {

enum Attempt : int { kLastTerms, kSuspectTerms, kAllTerms };

// A smaller kLoadedBytes takes fewer registers, and longer.
template <class Config, int kLoadedBytes = 16>
struct Recompute {
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Operand = WarpRows<In, kLoadedBytes>;
  using Softmax = OnlineSoftmax<double, 1>;
  using Number = RegisterTile<double, 1, 1>;
  static constexpr int kOptions = Config::kOptions, kLastKeys = Operand::kAtOnce;
  static constexpr bool kHasValues = Config::kKind == kAttention;

  const Attention& p;
  BatchIndex batch;
  Range rows, keys;  // the keys are those that any of the rows sees
  // The keys are cut into 32 parts of 2 ** shift. A bit for each says whether it holds NaN or Inf.
  int shift = -1;
  uint32 suspects = 0;

  TRIMAT_INLINE Recompute(const Attention& p, BatchIndex batch, int top, int count)
      : p(p), batch(batch), rows{top, top + min(count, p.queries - top)} {
    keys = visible().keys_of_any(int64(rows.begin), count);
  }

  // The whole warp must call, once it can see the stored results.
  TRIMAT_INLINE void results(Range cols) {
    const WarpRows<Out> out(p.out, p.out_strides, batch, cols.end);
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
      for (uint32 left = cols.begin; left < cols.end; left += Columns::kSpan) {
        const uint32 pending = out.read(row, left).not_finite();
        if (!any_lane(pending)) continue;
        // Statistics that are right keep their bits, which the backward kernels reproduce.
        const bool needs_statistics =
            kOptions & kStatistics && left == 0 && any_lane(!is_finite(statistics_of<In>(p, batch, row)[1]));
        Softmax softmax(p.scale);
        Columns total;
        attend(row, softmax, total, left, pending, needs_statistics);
        divide_by_sum(total, softmax.sum);
        scale_rows(total, {p.kept_factor});
        out.write(row, left, total, pending);
        if (needs_statistics && lane_index() == 0) store_statistics<In>(softmax, 0, p, batch, row);
      }
    }
  }
  TRIMAT_INLINE void results() { results({0, p.value_size}); }

  // The same. A row's probabilities are all NaN, or none is.
  TRIMAT_INLINE void probabilities() {
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; ++row) {
      Out* out = static_cast<Out*>(p.out) + p.out_strides.start(batch) + row * p.out_strides.row;
      const Range seen = visible().keys_of_query(row);
      bool is_spoilt = false;
#pragma unroll 1
      for (uint32 first = seen.begin; first < seen.end; first += 32) {
        const uint32 key = first + lane_index();
        const bool sees = key < seen.end && p.key_counts(batch, key);
        is_spoilt = any_lane(sees && !is_finite(convert<Accumulator<Out>>(out[key * p.out_strides.col])));
        if (any_lane(sees)) break;
      }
      if (!is_spoilt) continue;
      Softmax softmax(p.scale);
      Columns none;
      attend(row, softmax, none, 0, 0, true);
      if (any_lane(!is_finite(softmax.sum[0]))) continue;
#pragma unroll 1
      for (uint32 first = seen.begin; first < seen.end; first += 32) {
        const uint32 key = first + lane_index();
        const bool sees = key < seen.end && p.key_counts(batch, key);
        Number weight = score(row, first, __ballot_sync(kAllLanes, sees), softmax.sign);
        softmax.normalise(weight);
        if (sees) out[key * p.out_strides.col] = convert<Out>(weight.x[0]);
      }
    }
  }

 private:
  TRIMAT_INLINE Visibility<1, 1, kOptions> visible() const { return {p, batch}; }
  TRIMAT_INLINE Operand k() const { return {p.k, p.k_strides, batch, p.head_size}; }
  TRIMAT_INLINE Operand v() const { return {p.v, p.v_strides, batch, p.value_size}; }

  // Of this lane's key, as OnlineSoftmax takes it.
  TRIMAT_INLINE Number score(int row, int first, uint32 wanted, double sign) const {
    Number score{k().dots(first, wanted, {p.q, p.q_strides, batch, p.head_size}, row)};
    if constexpr (kOptions & kCapped) cap_scores<double>(score, p.inner_scale);
    return {wanted >> lane_index() & 1 ? sign * score.x[0] : minus_infinity<double>()};
  }

  TRIMAT_INLINE void find_suspects() {
    shift = 32 - __clz((keys.end - keys.begin) / 32);
#pragma unroll 1
    for (int i = 0; i < 32 * (1 + kHasValues); ++i) {
      const int part = i % 32;
      const auto edge = [&](int64 parts) { return int(min(keys.begin + (parts << shift), int64(keys.end))); };
      const Operand operand(i < 32 ? p.k : p.v, i < 32 ? p.k_strides : p.v_strides, batch,
                            i < 32 ? p.head_size : p.value_size);
      if (!(suspects >> part & 1) && !operand.all_finite({edge(part), edge(part + 1)}))
        suspects |= 1u << part;
    }
  }

  // Leaves out terms only where they cannot change the `pending` columns, nor a sum that is needed.
  TRIMAT_INLINE void attend(int row, Softmax& softmax, Columns& total, uint32 left, uint32 pending,
                            bool needs_sum) {
    const Range seen = visible().keys_of_query(row);
    const auto settles = [&](uint32 columns) {
      const double sum = softmax.sum[0];
      return any_lane(is_nan(sum)) || (!needs_sum && any_lane(sum > 0) && !any_lane(pending & ~columns));
    };
#pragma unroll 1
    for (int attempt = kLastTerms; attempt <= kAllTerms; ++attempt) {
      if (attempt == kSuspectTerms && shift < 0) find_suspects();
      softmax = Softmax(p.scale), total = {};
      if (kOptions & kSinks && attempt == kAllTerms)
        start_with_sink<In>(softmax, 0, lane_index() == 0, p, batch, row);
      uint32 first = attempt == kLastTerms ? max(seen.begin, seen.end - kLastKeys) : seen.begin;
#pragma unroll 1
      for (; first < seen.end; first += 32) {
        const uint32 key = first + lane_index();
        const bool takes =
            key < seen.end && (attempt != kSuspectTerms || suspects >> (key - keys.begin >> shift) & 1);
        const uint32 wanted = __ballot_sync(kAllLanes, takes && p.key_counts(batch, key));
        if (!wanted) continue;
        Number weight = score(row, first, wanted, softmax.sign);
        softmax.absorb(weight, Lanes{32});
        if constexpr (kHasValues) {
          if (kOptions & kDropout && !Dropout(p).keeps(Dropout::seed(p, batch, row), key)) weight.x[0] = 0;
          scale_rows(total, softmax.shrink.x);
          v().add_weighted(total, left, first, wanted, weight.x[0]);
        }
        if (settles(total.nan())) break;
      }
      if (settles(attempt == kLastTerms ? total.nan() : total.not_finite())) break;
    }
    join_row_sums(softmax.sum, Lanes{32});
  }
};

}  // namespace trimat
