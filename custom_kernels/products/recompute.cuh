// Tensor cores can give NaN or Inf where IEEE arithmetic has none: a masked zero meets a value that its row
// does not see, or the TF32 pieces of a float32 overflow. So a warp checks its sums afterwards, and computes
// such ones again from global memory, in float64 and with exact masks.
#pragma once
#include "arch/sm80.cuh"
#include "products/schedule.cuh"
#include "tile/carry.cuh"
#include "tile/fragment.cuh"

namespace trimat {

// Whether any sum of the warp's slabs may be spoiled. Very large sums raise a false alarm.
// kAny is for float32 that threads decompose or round to TF32. Otherwise only a mask spoils.
template <bool kAny, bool kTriangularB, class Sum, int kSlabs, int kPerSlab>
TRIMAT_INLINE bool has_suspects(const Sum (&sums)[kSlabs][kPerSlab], const Product& p) {
  const auto can_spoil = [&] { return kAny || kTriangularB || p.triangular_a(); };
  if (kSlabs * kPerSlab > 64 && !can_spoil())
    return false;  // fewer sums are folded sooner than that is known
  // The high word of a float64 tells as much, and keeps this off the float64 unit.
  const auto word = [](Sum x) {
    if constexpr (kSame<Sum, double>)
      return __int_as_float(__double2hiint(x));
    else
      return x;
  };
  // A hidden value spoils a whole column or row of a slab, so the lower half needs one look.
  constexpr int kChains = kSlabs * kPerSlab < 32 ? 1 : kSlabs * kPerSlab < 64 ? 2 : 4;
  float folded[kChains] = {};
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
    for (int i = 0; i < kPerSlab; i += 2) {
      float& own = folded[i / 4 % kChains];
      if (kAny || i % 4 == 0 || (kTriangularB && i == 2))
        own = fmaf(word(sums[slab][i]), word(sums[slab][i + 1]), own);
    }
  }
#pragma unroll
  for (int i = 1; i < kChains; ++i) folded[0] += folded[i];
  return __any_sync(kAllLanes, !is_finite(folded[0])) && can_spoil();
}

// 16 rows by kCols columns of exact sums, laid out as a slab.
template <class In, bool kTriangularB, int kCols>
struct ExactSlab {
  static constexpr int kSpan = 16, kCount = kCols / 2;
  using Matrix = Elements<In, In, double, kTriangularB>;

  const Product& p;
  int top, left;
  double sums[kCount] = {};

  // The terms from k to k + kSpan.
  TRIMAT_INLINE void add_span(BatchIndex batch, int k) {
    const Band of_a = p.a_band(), of_b = p.b_band;
    if (p.triangular_a() && !of_a.touches(top, k, 16, kSpan)) return;
    if (kTriangularB && !of_b.touches(left, k, kCols, kSpan)) return;
    const bool whole = kSpan <= p.k - k &&
                       (!p.triangular_a() || of_a.narrowed(p.unit).covers(top, k, 16, kSpan)) &&
                       (!kTriangularB || of_b.narrowed(p.unit).covers(left, k, kCols, kSpan));
    whole ? add_whole(batch, k) : add_masked({p, batch}, k);
  }

 private:
  // Rows and columns beyond the matrix repeat its last.
  TRIMAT_INLINE int row(int half) const { return min(top + 8 * half + late_lane_index() / 4, p.m - 1); }
  TRIMAT_INLINE int col(int offset) const { return min(left + offset, p.n - 1); }

  // The float64 tensor cores round as IEEE arithmetic does.
  TRIMAT_INLINE void add_whole(BatchIndex batch, int first_k) {
    const int k = first_k + late_lane_index() % 4 * 4;
    In a[2][4], b[kCols / 8][4];
    const auto read = [](In(&x)[4], const void* matrix, int64 offset, int64 stride) {
      const In* at = opaque(static_cast<const In*>(matrix) + offset);
#pragma unroll
      for (int step = 0; step < 4; ++step, at += stride) x[step] = *at;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half)
      read(a[half], p.a, p.a_strides.start(batch) + p.a_strides.at(row(half), k), p.a_strides.col);
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) {
      const int own = col(8 * j + late_lane_index() / 4);
      read(b[j], p.b, p.b_strides.start(batch) + p.b_strides.at(k, own), p.b_strides.row);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) {
        sm80::mma<double>(reinterpret_cast<double (&)[4]>(sums[4 * j]),
                          {convert<double>(a[0][step]), convert<double>(a[1][step])},
                          {convert<double>(b[j][step])});
      }
    }
  }

  TRIMAT_INLINE void add_masked(const Matrix& matrix, int first_k) {
#pragma unroll 1
    for (int k = first_k; k < min(first_k + kSpan, p.k); ++k) {
      const double a[2] = {matrix.a(opaque(row(0)), k), matrix.a(opaque(row(1)), k)};
#pragma unroll
      for (int i = 0; i < kCount; i += i % 2 ? 3 : 1) {
        const int own = opaque(col(late_lane_index() % 4 * 2 + fragment_column(i)));
        const double b = matrix.b(k, own);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (matrix.counts(row(half), k, own)) sums[i + 2 * half] += a[half] * b;
        }
      }
    }
  }
};

template <class In, class Sum>
TRIMAT_INLINE bool is_suspect(Sum sum, const Product& p, int row, int col) {
  // Some kernels store both halves of a symmetric result as they computed them.
  const bool is_stored = row < p.m && col < p.n && (p.mirrors() || p.computes(row, col));
  return is_stored && (kSame<In, float> ? !is_finite(sum) : is_nan(sum));
}

// Mends the slabs that lie one below the other from (top, left). They are sums over `blocks` of k, which are
// numbered as for `Place`. A sum that has become NaN stays so, which keeps operands full of NaN cheap.
template <class In, bool kTriangularB, int kBlockK = 16, bool kSums = false, int kTileM = 1, class Sum,
          int kSlabs, int kPerSlab>
TRIMAT_INLINE void recompute_suspects(Sum (&sums)[kSlabs][kPerSlab], const Product& p, BatchIndex batch,
                                      int top, int left, Range blocks,
                                      Parked<Sum, kSlabs * kPerSlab>& parked) {
  constexpr int kAll = kSlabs * kPerSlab;
  auto& all = reinterpret_cast<Sum(&)[kAll]>(sums);
  parked.put(all);
  top = opaque(top), left = opaque(left);
  const auto for_block = [&](int number, auto add) {
    const Place place = Place::of<kTileM, kBlockK, kSums>(p, top, number);
    add(opaque(BatchIndex{batch.outer, batch.middle, batch.inner + place.matrix}), place.block * kBlockK);
  };
  if constexpr (kAll <= 16) {  // such kernels have no registers for more than an element at a time
#pragma unroll 1
    for (int i = 0; i < kAll; ++i) {
      const int row = top + i / kPerSlab * 16 + late_lane_index() / 4 + fragment_row(i),
                col = left + late_lane_index() % 4 * 2 + fragment_column(i % kPerSlab);
      if (!is_suspect<In>(parked[i], p, row, col)) continue;
      double sum = 0;
#pragma unroll 1
      for (int number = blocks.begin; number < blocks.end && !is_nan(sum); ++number) {
        for_block(number, [&](BatchIndex matrix, int k) {
          sum += Elements<In, In, double, kTriangularB>{p, matrix}.plain_sum(row, col,
                                                                             {k, min(k + kBlockK, p.k)});
        });
      }
      parked[i] = Sum(sum);
    }
  } else {
    using Exact = ExactSlab<In, kTriangularB, kAll * sizeof(Sum) >= 256 ? 32 : 16>;
    static_assert(kPerSlab % Exact::kCount == 0);
#pragma unroll 1
    for (int first = 0; first < kAll; first += Exact::kCount) {
      Exact exact{p, top + first / kPerSlab * 16, left + first % kPerSlab * 2};
      uint32 suspects = 0;
#pragma unroll 1
      for (int i = 0; i < Exact::kCount; ++i) {
        const int row = exact.top + late_lane_index() / 4 + fragment_row(i),
                  col = exact.left + late_lane_index() % 4 * 2 + fragment_column(i);
        suspects |= is_suspect<In>(parked[first + i], p, row, col) << i;
      }
      const auto is_open = [&] {
        bool open = false;
#pragma unroll
        for (int i = 0; i < Exact::kCount; ++i) open |= suspects >> i & !is_nan(exact.sums[i]);
        return __any_sync(kAllLanes, open);
      };
#pragma unroll 1
      for (int number = blocks.begin, within = 0; number < blocks.end && is_open();) {
        for_block(number, [&](BatchIndex matrix, int k) { exact.add_span(matrix, k + within); });
        within = (within + Exact::kSpan) % kBlockK, number += within == 0;
      }
      Sum* const mended = &parked[first];
#pragma unroll
      for (int i = 0; i < Exact::kCount; ++i) {
        if (suspects >> i & 1) mended[i] = Sum(exact.sums[i]);
      }
    }
  }
  __syncwarp();  // or the compiler takes all that follows for divergent
  parked.take(all);
}

}  // namespace trimat
