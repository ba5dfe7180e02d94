// The naive reference of QR, in float64: a block for each matrix, one reflector at a time, and a thread for
// each column. It reads the call as it was made, and shares no indexing with the kernels that it checks.
#include "tile/raw_layout.cuh"

namespace trimat {

struct RawQr {
  const void* a;
  const void* b;
  void* x;
  void* q;
  void* tau;
  int* info;
  double* wide;
  RawLayout a_layout, b_layout, x_layout, q_layout, tau_layout, info_layout;
  double least;   // singular value
  int64 entries;  // of `wide`, for each matrix
  int kind;
};

enum QrKind { kGeqrf, kHouseholderProduct, kQr, kLstsq };

struct WideMatrix {
  double* data;
  int64 rows, cols;

  TRIMAT_INLINE double& operator()(int64 i, int64 j) const { return data[i * cols + j]; }
  TRIMAT_INLINE double* end() const { return data + rows * cols; }

  template <class Entry>
  TRIMAT_INLINE void fill(Entry entry) const {
    for (int64 at = threadIdx.x; at < rows * cols; at += blockDim.x) data[at] = entry(at / cols, at % cols);
    __syncthreads();
  }
};

template <class T, class Entry>
TRIMAT_INLINE void store_raw(void* tensor, const RawLayout& layout, int64 matrix, Entry entry) {
  for (int64 at = threadIdx.x; at < layout.rows * layout.cols; at += blockDim.x) {
    const int64 i = at / layout.cols, j = at % layout.cols;
    static_cast<T*>(tensor)[layout.start(matrix) + layout.at(i, j)] = T(entry(i, j));
  }
}

// Kahan's sum. A plain one would leave thousands of epsilons of a repeated constant column, and hide its
// rank.
struct KahanSum {
  double value = 0, excess = 0;

  TRIMAT_INLINE void add(double term) {
    const double before = value, rest = term - excess;
    value += rest;
    excess = (value - before) - rest;
  }
};

// The norm of some rows of a column is `largest * relative`. Both are 0 for zeros.
struct ColumnNorm {
  double largest = 0, relative = 0;

  TRIMAT_INLINE ColumnNorm(WideMatrix x, int64 col, int64 top, int64 bottom) {
    for (int64 i = top; i < bottom; ++i) largest = fmax(largest, fabs(x(i, col)));
    KahanSum squares;
    for (int64 i = top; i < bottom; ++i)
      if (x(i, col) != 0) squares.add((x(i, col) / largest) * (x(i, col) / largest));
    relative = sqrt(squares.value);
  }
};

// As LAPACK's larfg. It gives tau.
TRIMAT_INLINE double make_reflector(WideMatrix w, int64 j) {
  if (ColumnNorm(w, j, j + 1, w.rows).relative == 0) return 0;
  const ColumnNorm norm(w, j, j, w.rows);
  const double alpha = w(j, j) / norm.largest;
  const double beta = alpha < 0 ? norm.relative : -norm.relative;
  for (int64 i = j + 1; i < w.rows; ++i) w(i, j) = w(i, j) / norm.largest / (alpha - beta);
  w(j, j) = beta * norm.largest;
  return (beta - alpha) / beta;
}

// Applies the reflector in column j of w to the columns of c from `first` on.
TRIMAT_INLINE void reflect(WideMatrix w, int64 j, double tau, WideMatrix c, int64 first) {
  for (int64 col = first + threadIdx.x; col < c.cols && tau != 0; col += blockDim.x) {
    KahanSum sum{c(j, col)};
    for (int64 i = j + 1; i < w.rows; ++i) sum.add(w(i, j) * c(i, col));
    c(j, col) -= tau * sum.value;
    for (int64 i = j + 1; i < w.rows; ++i) c(i, col) -= tau * sum.value * w(i, j);
  }
  __syncthreads();
}

// With the upper triangle of w, or its transpose, for one column of c.
TRIMAT_INLINE void substitute_column(WideMatrix w, bool transposed, WideMatrix c, int64 col) {
  for (int64 turn = 0; turn < w.cols; ++turn) {
    const int64 i = transposed ? turn : w.cols - 1 - turn;
    for (int64 k = transposed ? 0 : i + 1; k < (transposed ? i : w.cols); ++k)
      c(i, col) -= (transposed ? w(k, i) : w(i, k)) * c(k, col);
    c(i, col) /= w(i, i);
  }
}

// By inverse iteration on the triangle of w, whose columns it scales to norm 1.
TRIMAT_INLINE bool has_deficient_rank(WideMatrix w, WideMatrix y, double least) {
  for (int64 j = 0; j < w.cols; ++j)
    for (int64 i = 0; i <= j; ++i)
      if (w(i, j) != w(i, j)) return false;
  for (int64 j = 0; j < w.cols; ++j) {
    const ColumnNorm norm(w, j, 0, j + 1);
    for (int64 i = 0; i <= j; ++i) w(i, j) = w(i, j) / norm.largest / norm.relative;
    if (!(fabs(w(j, j)) > least)) return true;
    y(j, 0) = sqrt(j + 2.0) - int64(sqrt(j + 2.0)) - 0.3;
  }
  for (int turn = 0; turn < 8; ++turn) {
    const ColumnNorm before(y, 0, 0, y.rows);
    for (int64 i = 0; i < y.rows; ++i) y(i, 0) /= before.largest * before.relative;
    substitute_column(w, turn % 2 == 0, y, 0);
    const ColumnNorm after(y, 0, 0, y.rows);
    if (!(after.largest * after.relative * least < 1)) return true;
  }
  return false;
}

template <class T>
TRIMAT_INLINE void serve_matrix(const RawQr& p, int64 matrix) {
  const auto load = [&](const void* tensor, const RawLayout& layout, int64 i, int64 j) {
    return double(static_cast<const T*>(tensor)[layout.start(matrix) + layout.at(i, j)]);
  };
  const int64 m = p.a_layout.rows, n = p.a_layout.cols;
  const int64 k = p.kind == kHouseholderProduct ? p.tau_layout.rows : m < n ? m : n;
  const bool is_turned = p.kind == kLstsq && m < n;
  const WideMatrix w{p.wide + matrix * p.entries, is_turned ? n : m, is_turned ? m : n};
  const WideMatrix tau{w.end(), k, 1}, iterate{tau.end(), k, 1};
  const WideMatrix c{iterate.end(), w.rows, p.kind == kLstsq ? p.x_layout.cols : p.q_layout.cols};

  w.fill([&](int64 i, int64 j) { return load(p.a, p.a_layout, is_turned ? j : i, is_turned ? i : j); });
  if (p.kind == kHouseholderProduct) {
    tau.fill([&](int64 i, int64) { return load(p.tau, p.tau_layout, i, 0); });
  } else {
    for (int64 j = 0; j < k; ++j) {
      if (threadIdx.x == 0) tau(j, 0) = make_reflector(w, j);
      __syncthreads();
      reflect(w, j, tau(j, 0), w, j + 1);
    }
  }

  if (p.kind == kGeqrf) {
    store_raw<T>(p.x, p.x_layout, matrix, w);
    store_raw<T>(p.tau, p.tau_layout, matrix, tau);
  } else if (p.kind != kLstsq) {
    store_raw<T>(p.x, p.x_layout, matrix, [&](int64 i, int64 j) { return i <= j ? w(i, j) : 0; });
    c.fill([](int64 i, int64 j) { return i == j; });
    for (int64 j = k - 1; j >= 0; --j) reflect(w, j, tau(j, 0), c, j);
    store_raw<T>(p.q, p.q_layout, matrix, c);
  } else {
    c.fill([&](int64 i, int64 j) { return i < m ? load(p.b, p.b_layout, i, j) : 0; });
    for (int64 j = 0; j < k && !is_turned; ++j) reflect(w, j, tau(j, 0), c, 0);
    for (int64 col = threadIdx.x; col < c.cols; col += blockDim.x) substitute_column(w, is_turned, c, col);
    __syncthreads();
    for (int64 j = k - 1; j >= 0 && is_turned; --j) reflect(w, j, tau(j, 0), c, 0);
    store_raw<T>(p.x, p.x_layout, matrix, c);
    if (threadIdx.x == 0) {
      const int verdict = has_deficient_rank(w, iterate, p.least);
      for (int64 j = 0; j < c.cols; ++j)
        p.info[p.info_layout.start(matrix) + p.info_layout.at(0, j)] = verdict;
    }
  }
}

extern "C" __global__ void trimat_solve_qr_reference(const __grid_constant__ RawQr p) {
  for (int64 matrix = blockIdx.x; matrix < p.a_layout.matrices(); matrix += gridDim.x)
    serve_matrix<Config::T>(p, matrix);
}

}  // namespace trimat
