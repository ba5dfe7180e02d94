// Products of rows in global memory, by a warp, in float64. They read only the rows that are wanted, so a
// hidden NaN stays hidden. They are for the rare results that must be computed again: see recompute.cuh.
#pragma once
#include "arch/predicated.cuh"
#include "arch/shared_memory.cuh"
#include "tile/band.cuh"
#include "tile/batch.cuh"
#include "tile/row_ops.cuh"

namespace trimat {

TRIMAT_INLINE bool any_lane(bool vote) { return __any_sync(kAllLanes, vote); }

// Finds NaN and Inf in the tiles that it is given. Two entries share an instruction, so huge ones count too.
template <class T>
struct FiniteCheck {
  T fold = 0;

  template <int kCount>
  TRIMAT_INLINE void add(const T (&x)[kCount]) {
    T other = 0;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) (i % 4 ? other : fold) += x[i] * x[i + 1];
    if (kCount > 2) fold += other;
  }

  // The whole warp must call.
  TRIMAT_INLINE bool fails() const { return __builtin_expect(any_lane(!is_finite(fold)), 0); }
};

// A lane's share of kSpan columns of a row: every 32nd.
struct Columns : RegisterTile<double, 1, 4> {
  static constexpr int kCount = 4, kSpan = 32 * kCount;

  // A bit for each of them.
  template <class Test>
  TRIMAT_INLINE uint32 where(Test test) const {
    uint32 bits = 0;
#pragma unroll
    for (int j = 0; j < kCount; ++j) bits |= uint32(test(x[j])) << j;
    return bits;
  }
  TRIMAT_INLINE uint32 not_finite() const {
    return where([](double value) { return !is_finite(value); });
  }
  TRIMAT_INLINE uint32 nan() const {
    return where([](double value) { return is_nan(value); });
  }
};

// One matrix of a batch, up to column `cols`. In its products, bit i of `wanted` and lane i stand for the row
// `first` + i.
template <class T, int kLoadedBytes = 16>
struct WarpRows {
  static constexpr int kAtOnce = kLoadedBytes / sizeof(Accumulator<T>);  // rows whose loads travel together

  T* matrix;
  const Strides& strides;
  int cols;

  TRIMAT_INLINE WarpRows(const void* base, const Strides& strides, BatchIndex batch, int cols)
      : matrix(static_cast<T*>(const_cast<void*>(base)) + strides.start(batch)),
        strides(strides),
        cols(cols) {}

  // Columns past the last are zeros. No branch keeps the loads apart.
  TRIMAT_INLINE Columns read(int row, uint32 left) const {
    Columns values;
#pragma unroll
    for (int j = 0; j < Columns::kCount; ++j) {
      const uint32 col = left + 32 * j + lane_index();
      const auto value = convert<Accumulator<T>>(matrix[strides.at(row, min(col, cols - 1u))]);
      values.x[j] = col < cols ? value : 0;
    }
    return values;
  }

  TRIMAT_INLINE void write(int row, uint32 left, const Columns& values, uint32 which) const {
#pragma unroll
    for (int j = 0; j < Columns::kCount; ++j) {
      if (which >> j & 1) matrix[strides.at(row, left + 32 * j + lane_index())] = convert<T>(values.x[j]);
    }
  }

  // Each wanted row times one row of `other`.
  TRIMAT_INLINE double dots(int first, uint32 wanted, const WarpRows& other, int other_row) const {
    double mine = 0;
    while (wanted) {
      const Group group(wanted);
      double sums[kAtOnce] = {};
#pragma unroll 1
      for (uint32 left = 0; left < cols; left += Columns::kSpan) {
        const Columns a = other.read(other_row, left);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const Columns b = read(first + group.lanes[i], left);
#pragma unroll
          for (int j = 0; j < Columns::kCount; ++j) sums[i] += a.x[j] * b.x[j];
        }
      }
      join_row_sums(sums, Lanes{32});
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) mine = lane_index() == group.lanes[i] ? sums[i] : mine;
    }
    return mine;
  }

  // Adds each wanted row times its `weight`. With `finite_only`, its NaN and Inf count as 0.
  TRIMAT_INLINE void add_weighted(Columns& total, uint32 left, int first, uint32 wanted, double weight,
                                  bool finite_only = false) const {
    while (wanted) {
      const Group group(wanted);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Columns row = read(first + group.lanes[i], left);
        const double factor = __shfl_sync(kAllLanes, weight, group.lanes[i]);
        const bool is_new = i == 0 || group.lanes[i] != group.lanes[i - 1];
#pragma unroll
        for (int j = 0; j < Columns::kCount; ++j) {
          const double sum = total.x[j] + factor * (finite_only && !is_finite(row.x[j]) ? 0 : row.x[j]);
          total.x[j] = is_new ? sum : total.x[j];
        }
      }
    }
  }

  TRIMAT_INLINE bool all_finite(Range rows) const {
#pragma unroll 1
    for (uint32 first = rows.begin; first < rows.end; first += kAtOnce) {
      uint32 bits = 0;
#pragma unroll 1
      for (uint32 left = 0; left < cols; left += Columns::kSpan) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) bits |= read(min(first + i, rows.end - 1u), left).not_finite();
      }
      if (any_lane(bits)) return false;
    }
    return true;
  }

  // The same for the results that a whole launch must look at, which may be narrow or column-major.
  TRIMAT_INLINE bool scan_finite(Range rows) const {
    const uint32 count = rows.end - rows.begin, all = count * cols;
    const bool is_down = strides.row < strides.col;
    const uint32 length = is_down ? count : cols;
    constexpr int kScanned = 8;
    bool finite = true;
#pragma unroll 1
    for (uint32 first = 0; first < all; first += 32 * kScanned) {
      T held[kScanned] = {};
#pragma unroll
      for (int j = 0; j < kScanned; ++j) {
        const uint32 i = first + 32 * j + lane_index(), line = i / length, along = i - line * length;
        const int64 at = strides.at(rows.begin + (is_down ? along : line), is_down ? line : along);
        load_if(i < all, matrix + at, held[j]);
      }
#pragma unroll
      for (T x : held) finite &= is_finite(convert<Accumulator<T>>(x));
    }
    return !any_lane(!finite);
  }

 private:
  // Takes the lowest bits out of `wanted`. Where they run out, the last repeats.
  struct Group {
    int lanes[kAtOnce];

    TRIMAT_INLINE explicit Group(uint32& wanted) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, wanted &= wanted - 1)
        lanes[i] = i == 0 || wanted ? __ffs(wanted) - 1 : lanes[i - 1];
    }
  };
};

}  // namespace trimat
