// The arguments of every product kernel: d = alpha * a @ b + beta * c, with a triangle somewhere.
#pragma once
#include "arch/compensated.cuh"
#include "tile/band.cuh"
#include "tile/batch.cuh"

namespace trimat {

enum Structure : int {
  kDense,
  kOperand,    // only a triangle of a counts
  kResult,     // only a triangle of d is computed
  kSymmetric,  // b is a.mT: the lower triangle of d is computed, and stored to both
  kMirrored,   // the same for any b
};

// Bits of Product::conjugates. The first four say that memory holds the conjugate of that matrix.
enum Conjugation : int {
  kConjA = 1,
  kConjB = 2,
  kConjC = 4,
  kConjD = 8,
  kHermitian = 16,  // the diagonal of the result is real, and a mirror image is conjugated
};

struct Product {
  const void *a, *b, *c;  // c may be null
  void* d;
  double alpha, alpha_imag, beta, beta_imag, fill;
  Strides a_strides, b_strides, c_strides, d_strides;
  uint32 batch[3];
  int m, n, k;
  Structure structure;
  int low, high;  // of the triangle; kernels read them through the bands below
  int unit;       // the diagonal of the one triangular operand counts as ones
  int fills;      // the rest of a triangular result gets `fill`; otherwise it is left as it is
  int c_has_result_type;
  // Only kernels that are compiled for these two read them.
  Band b_band;  // of b.mT, so that it gives each column's part of k
  int summed;   // so many products are added up, along the innermost batch stride; batch[2] is then 1
  int conjugates;

  TRIMAT_INLINE uint32 batch_count() const { return batch[0] * batch[1] * batch[2]; }

  TRIMAT_INLINE bool has(Conjugation bit) const { return conjugates & bit; }

  // A band has meaning only where its matrix is triangular.
  TRIMAT_INLINE bool triangular_a() const { return structure == kOperand; }
  TRIMAT_INLINE Band a_band() const { return {low, high}; }
  // For masks inside main loops, which would hold a copy in registers.
  TRIMAT_INLINE const Band& a_band_in_place() const { return reinterpret_cast<const Band&>(low); }
  TRIMAT_INLINE bool triangular_result() const { return structure >= kResult; }
  TRIMAT_INLINE Band result_band() const { return {low, high}; }
  TRIMAT_INLINE bool mirrors() const { return structure >= kSymmetric; }
  TRIMAT_INLINE bool upper() const { return low > -m; }  // of whichever matrix is triangular

  // The part of k that rows [first_row, last_row] of a reach. It may be empty, with end < begin.
  TRIMAT_INLINE int64 k_begin(int64 first_row) const {
    return triangular_a() ? max(a_band().begin(first_row), 0LL) : 0;
  }
  TRIMAT_INLINE int64 k_end(int64 last_row) const {
    return triangular_a() ? min(a_band().end(last_row), int64(k)) : k;
  }

  template <class Index>
  TRIMAT_INLINE bool computes(Index row, Index col) const {
    return !triangular_result() || result_band().contains(row, col);
  }

  // The parts of the result that get a product, and that get either a product or `fill`.
  TRIMAT_INLINE Region computed() const {
    const Region all = whole_result();
    if (!triangular_result()) return all;
    return {m, n, low > -m ? low : all.low, high < n ? high : all.high};
  }
  TRIMAT_INLINE Region stored() const { return fills ? whole_result() : computed(); }

  TRIMAT_INLINE Region whole_result() const {
    constexpr int kMargin = 1024;  // an open side of the band also covers tiles that overhang the matrix
    return {m, n, -m - kMargin, n + kMargin};
  }
};

// One matrix of the batch, an element at a time, computed in type Sum.
template <class In, class Out, class Sum, bool kTriangularB = false>
struct Elements {
  const Product& p;
  BatchIndex batch;

  // Entries outside the triangle are never read: they may be NaN.
  TRIMAT_INLINE Sum a(int64 row, int64 k) const {
    if (p.triangular_a() && !p.a_band().contains(row, k)) return Sum{};
    if (p.unit && p.triangular_a() && row == k) return convert<Sum>(1.0f);
    const In x = static_cast<const In*>(p.a)[p.a_strides.start(batch) + p.a_strides.at(row, k)];
    return convert<Sum>(conjugate(x, p.has(kConjA)));
  }

  TRIMAT_INLINE Sum b(int64 k, int64 col) const {
    if (kTriangularB && !p.b_band.contains(col, k)) return Sum{};
    if (kTriangularB && p.unit && !p.triangular_a() && k == col) return convert<Sum>(1.0f);
    const In x = static_cast<const In*>(p.b)[p.b_strides.start(batch) + p.b_strides.at(k, col)];
    return convert<Sum>(conjugate(x, p.has(kConjB)));
  }

  // Whether a term is part of the sum. One that is not must be left out, since zero times NaN is NaN.
  TRIMAT_INLINE bool counts(int row, int k, int col) const {
    return (!p.triangular_a() || p.a_band().contains(row, k)) && (!kTriangularB || p.b_band.contains(col, k));
  }

  // One element over a range of k, term by term: for what a faster way has left NaN or Inf.
  template <class Total = Sum>
  TRIMAT_INLINE auto plain_sum(int row, int col, Range range) const {
    if (p.triangular_a()) range = p.a_band().row(row).within(range);
    if (kTriangularB) range = p.b_band.row(col).within(range);
    Total total{};
#pragma unroll 1
    for (int k = range.begin; k < range.end && !is_nan(settled(total)); ++k)
      total = total + convert<Total>(a(row, k) * b(k, col));
    return settled(total);
  }

  // Scales, adds c and stores; outside a triangular result it ignores `sum`.
  template <class Total>
  TRIMAT_INLINE void store(int64 row, int64 col, Total sum, int64 offset = 0) const {
    if (p.computes(row, col))
      put(row, col, finished(row, col, sum), offset);
    else if (p.fills)
      result(offset)[p.d_strides.at(row, col)] = convert<Out>(p.fill);
  }

  // The two halves of `store`, for an element that is computed.
  template <class Total>
  TRIMAT_INLINE Out finished(int64 row, int64 col, Total sum) const {
    const bool is_real = p.has(kHermitian) && row == col;
    Total value = scalar<Total>(p.alpha, p.alpha_imag) * drop_imaginary(sum, is_real);
    if (p.c) {
      const int64 at = p.c_strides.start(batch) + p.c_strides.at(row, col);
      const Total c = p.c_has_result_type ? convert<Total>(static_cast<const Out*>(p.c)[at])
                                          : convert<Total>(static_cast<const In*>(p.c)[at]);
      value =
          value + scalar<Total>(p.beta, p.beta_imag) * drop_imaginary(conjugate(c, p.has(kConjC)), is_real);
    }
    return drop_imaginary(conjugate(convert<Out>(value), p.has(kConjD)), is_real);
  }
  TRIMAT_INLINE void put(int64 row, int64 col, Out x, int64 offset) const {
    Out* d = result(offset);
    d[p.d_strides.at(row, col)] = x;
    if (p.mirrors()) d[p.d_strides.at(col, row)] = conjugate(x, p.has(kHermitian) && row != col);
  }

  TRIMAT_INLINE Out* result(int64 offset) const {
    return static_cast<Out*>(p.d) + p.d_strides.start(batch) + offset;
  }

  template <class T>
  static TRIMAT_INLINE T scalar(double re, double im) {
    if constexpr (kComplex<T>) {
      return convert<T>(Complex<double>{re, im});
    } else {
      return T(re);
    }
  }
};

}  // namespace trimat
