// The two problems that the kernels of this folder solve, and views of their matrices.
#pragma once
#include "arch/complex.cuh"
#include "arch/predicated.cuh"
#include "tile/batch.cuh"

namespace trimat {

// tri(a) @ x = alpha * b. Each right-hand side, a column of b, makes one system. x may be b.
struct Substitution {
  const void* a;
  const void* b;  // null for the identity
  void* x;
  void* signals;             // zeros, where blocks wait for each other
  void* handoff;             // more zeros or null: see handoff.cuh
  double alpha, alpha_imag;  // 1 for the identity
  Strides a_strides, b_strides, x_strides;
  uint32 batch[3];
  int n, columns, upper, unit;
  int a_vectors, x_vectors;  // whether its lines are made of whole, aligned vectors
  int twice;                 // whether `batched` goes on with the adjoint of a
  // Kernels take a as it lies in memory. Where that is its conjugate, they solve the conjugate equation.
  int conjugates_alpha, conjugates_b, conjugates_x;

  template <class T>
  TRIMAT_INLINE T scale() const {
    return conjugate(from_parts<T>(alpha, alpha_imag), conjugates_alpha);
  }
};

// l @ l.mH = a, from the lower triangle of a and the real part of its diagonal. l may be a.
struct Factorization {
  const void* a;
  void* l;
  int* info;
  void* signals;
  void* handoff;
  Strides a_strides, l_strides, info_strides;
  uint32 batch[3];
  int n;
  int before;  // the order of the part that earlier launches have factored
  int l_vectors;
  int conjugates_a;

  // Calls for one matrix come in the order of its columns. `failure` counts from 1, and 0 is none.
  TRIMAT_INLINE void report(BatchIndex matrix, int first_column, int failure) const {
    int& word = info[info_strides.start(matrix)];
    const int start = before + first_column;
    if (start == 0 || (failure && word == 0)) word = failure ? start + failure : 0;
  }
};

template <class T>
struct View {
  T* data;
  int64 row_stride, col_stride;

  template <class Void>
  static TRIMAT_INLINE View of(Void* pointer, const Strides& strides, BatchIndex matrix) {
    return {static_cast<T*>(pointer) + strides.start(matrix), strides.row, strides.col};
  }
  TRIMAT_INLINE T& operator()(int row, int col) const { return data[row * row_stride + col * col_stride]; }
  TRIMAT_INLINE View from(int row, int col) const { return {&(*this)(row, col), row_stride, col_stride}; }
  TRIMAT_INLINE View transposed() const { return {data, col_stride, row_stride}; }
  TRIMAT_INLINE View reversed(int rows, int cols) const {
    return {&(*this)(rows - 1, cols - 1), -row_stride, -col_stride};
  }
  TRIMAT_INLINE View<const T> read_only() const { return {data, row_stride, col_stride}; }
};

// One matrix of a substitution as x @ a.mT = alpha * b with a lower triangle: each row of x is a system.
// An upper triangle is a lower one when its indices run backwards.
template <class T>
struct System {
  View<const T> a, b;
  View<T> x;
  T alpha;
  bool inverts, conjugates_b, conjugates_x;

  TRIMAT_INLINE System(const Substitution& p, uint32 flat_matrix, bool upper)
      : alpha(p.scale<T>()), inverts(!p.b), conjugates_b(p.conjugates_b), conjugates_x(p.conjugates_x) {
    const BatchIndex matrix = BatchIndex::of(flat_matrix, p.batch);
    a = View<const T>::of(p.a, p.a_strides, matrix);
    b = View<const T>::of(p.b, p.b_strides, matrix).transposed();
    x = View<T>::of(p.x, p.x_strides, matrix).transposed();
    if (upper) a = a.reversed(p.n, p.n), b = b.reversed(p.columns, p.n), x = x.reversed(p.columns, p.n);
  }

  TRIMAT_INLINE T right_hand_side(int system, int entry, bool exists) const {
    T value = T(system == entry);
    load_if(exists & !inverts, &b(system, entry), value);
    return weighed(value);
  }
  // From an element of b's memory.
  TRIMAT_INLINE T weighed(T given) const { return alpha * conjugate(given, conjugates_b); }
  // To an element of x's memory, and back.
  TRIMAT_INLINE T stored(T value) const { return conjugate(value, conjugates_x); }
  // An inverse keeps its zeros also where a is singular.
  TRIMAT_INLINE T kept(int system, int entry, T value) const {
    return inverts && entry < system ? T(0) : value;
  }
};

}  // namespace trimat
