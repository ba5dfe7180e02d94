// Householder QR of short matrices, and their Q, in one launch. A thread keeps a column in registers.
//
// Registers can be indexed only by constants, so each step moves the columns up by one, and the diagonal is
// always the first entry. A column that has become a reflector stays: its tau, and then v without its 1.
// Forming Q goes back the same way.
#include "arch/dependent_launch.cuh"
#include "arch/element_copy.cuh"
#include "solves/qr/reflector.cuh"
#include "solves/system.cuh"

namespace trimat {

struct QrSmall {
  const void* a;
  const void* more;  // further columns of a, or null
  void* x;           // gets R. If it is null, a and tau have the reflectors already.
  void* tau;         // if it is null, x gets zeros in place of the reflectors
  void* q;           // or null
  Strides a_strides, more_strides, x_strides, tau_strides, q_strides;
  uint32 batch[3];
  int rows, cols, more_cols, count;  // of a, and of the reflectors
  int x_rows, q_cols;
  int team, teams;  // the threads of a matrix, and the matrices of a block
  // With several, each block factors a again for its own piece of `more`, and x gets only those columns.
  int pieces;
};

namespace qr {

using T = Config::T;
constexpr int kRows = Config::kRows;
constexpr int kStage = kRows / 4;  // as the columns get shorter, so do the loops, by this much at a time

struct alignas(kVectorBytes) Message {
  T at[kRows];
};

struct Team {
  T column[kRows];
  T* tile;            // the matrix on its way in and out, column by column
  Message* messages;  // two, which take turns
  int rows, pitch, col, size;

  // Calls `visit(row, col)` for a share of a matrix. Neighbours take neighbours in memory.
  template <class Visit>
  TRIMAT_INLINE void share(int rows, int cols, bool by_rows, Visit visit) const {
    const int length = by_rows ? cols : rows, lines = by_rows ? rows : cols;
    const int whole = size / length, rest = size % length;
    for (int line = col / length, along = col % length; col < size && line < lines;) {
      visit(by_rows ? line : along, by_rows ? along : line);
      along += rest, line += whole;
      if (along >= length) along -= length, ++line;
    }
  }

  TRIMAT_INLINE void start_fetch(View<const T> from, int left, int cols) const {
    share(rows, cols, cols > 1 && from.col_stride < from.row_stride,
          [&](int i, int j) { sm80::copy_element_async(true, tile + (left + j) * pitch + i, &from(i, j)); });
  }

  // The columns from `first` to `end`. Those before `triangular` get zeros below the diagonal.
  TRIMAT_INLINE void deliver(View<T> to, int rows, int first, int end, int triangular) const {
    __syncthreads();
    share(rows, end - first, false,
          [&](int i, int j) { j += first, to(i, j) = j < triangular && i > j ? 0 : tile[j * pitch + i]; });
    __syncthreads();
  }

  // Between the registers and the tile's rows from `top` on.
  TRIMAT_INLINE void load(bool wanted, int top) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) column[i] = wanted && i < rows - top ? tile[col * pitch + top + i] : 0;
  }
  TRIMAT_INLINE void store(bool wanted, int top) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      if (wanted && i < rows - top) tile[col * pitch + top + i] = column[i];
  }

  // Takes the steps from `k` up to `count` whose columns have at most kLeft entries.
  template <int kLeft = kRows>
  TRIMAT_INLINE void factor(int k, int count, int cols, T& beta) {
#pragma unroll 1
    for (; k < count && rows - k > kLeft - kStage; ++k) {
      if (col == k) beta = reflect<kLeft>(), send<kLeft>(k);
      __syncthreads();
      const bool is_later = col > k && col < cols;
      const T* v = message(k);
      T weight;
      if (is_later) weight = v[0] * (column[0] + dot<kLeft - 1>(v + 1, column + 1));
      if (is_later) {  // apart, so that v is read again and not kept in registers
        const T finished = column[0] - weight;
#pragma unroll
        for (int i = 1; i < kLeft; ++i) column[i - 1] = fma(-v[i], weight, column[i]);
        column[kLeft - 1] = 0, tile[col * pitch + k] = finished;
      }
    }
    if constexpr (kLeft > kStage) factor<kLeft - kStage>(k, count, cols, beta);
  }

  template <int kLeft = kStage>
  TRIMAT_INLINE void form(int k, int cols) {
#pragma unroll 1
    for (; k >= 0 && rows - k <= kLeft; --k) {
      if (col == k) {
        send<kLeft>(k);
#pragma unroll
        for (int i = 0; i < kLeft; ++i) column[i] = 0;
      }
      __syncthreads();
      const bool has_started = col >= k && col < cols;
      const T *v = message(k), head = col == k;
      T weight;
      if (has_started) weight = v[0] * (head + dot<kLeft - 1>(v + 1, column));
      if (has_started) {
#pragma unroll
        for (int i = kLeft - 1; i > 0; --i) column[i] = fma(-v[i], weight, column[i - 1]);
        column[0] = head - weight;
      }
    }
    if constexpr (kLeft < kRows) form<kLeft + kStage>(k, cols);
  }

 private:
  template <int kCount>
  static TRIMAT_INLINE T dot(const T* x, const T* y) {
    T sums[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i % 4] = fma(x[i], y[i], sums[i % 4]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // Turns the column into its reflector, and gives the diagonal of R.
  template <int kLeft>
  TRIMAT_INLINE T reflect() {
    T squares = dot<kLeft - 1>(column + 1, column + 1), unit = 1;
    if (rarely(!is_in_range(squares) || !can_be_squared(column[0]))) {
      T size = 0;
#pragma unroll
      for (int i = 1; i < kLeft; ++i) size += fabs(column[i]);
      if (size == 0) {
        const T alpha = column[0];
        return column[0] = 0, alpha;
      }
      const auto magnitude = Magnitude<T>::of(size + fabs(column[0]));
#pragma unroll
      for (int i = 0; i < kLeft; ++i) column[i] *= magnitude.reciprocal;
      squares = dot<kLeft - 1>(column + 1, column + 1), unit = magnitude.unit;
    }
    const auto reflector = Reflector<T>::of(column[0], squares);
    column[0] = reflector.tau;
#pragma unroll
    for (int i = 1; i < kLeft; ++i) column[i] *= reflector.inverse;
    return reflector.beta * unit;
  }

  TRIMAT_INLINE T* message(int k) const { return messages[k & 1].at; }

  template <int kLeft>
  TRIMAT_INLINE void send(int k) const {
#pragma unroll
    for (int i = 0; i < kLeft; ++i) message(k)[i] = column[i];
  }
};

}  // namespace qr

extern "C" __global__ void __launch_bounds__(128) trimat_solve_qr_small(const __grid_constant__ QrSmall p) {
  using namespace qr;
  extern __shared__ __align__(16) char shared[];
  constexpr int kMessageBytes = 2 * sizeof(Message) + kVectorBytes;  // padded against bank conflicts
  const uint32 place = threadIdx.x / p.team, flat = blockIdx.x / p.pieces * p.teams + place;
  const bool has_matrix = place < p.teams && flat < p.batch[0] * p.batch[1] * p.batch[2];
  const BatchIndex matrix = BatchIndex::of(has_matrix ? flat : 0, p.batch);
  Team team;
  team.rows = p.rows, team.pitch = p.rows | 1, team.size = p.team;
  team.col = has_matrix ? threadIdx.x % p.team : p.team;  // which takes part only in the barriers
  team.messages = reinterpret_cast<Message*>(shared + place * kMessageBytes);
  team.tile = reinterpret_cast<T*>(shared + p.teams * kMessageBytes) + place * p.team * team.pitch;
  const int left = blockIdx.x % p.pieces * (p.team - p.cols);
  const int col = team.col, cols = p.cols + min(p.more_cols - left, p.team - p.cols);
  const auto tau = View<T>::of(p.tau, p.tau_strides, matrix);
  wait_for_previous_kernel();

  team.start_fetch(View<const T>::of(p.a, p.a_strides, matrix), 0, p.cols);
  if (p.more)
    team.start_fetch(View<const T>::of(p.more, p.more_strides, matrix).from(0, left), p.cols, cols - p.cols);
  sm80::commit_copies(), sm80::wait_for_copies<0>();
  __syncthreads();
  team.load(col < cols, p.x ? 0 : col);
  if (p.x) {
    T beta;
    team.factor(0, p.count, cols, beta);
    team.store(col < cols, min(col, p.count));
    if (col < p.count) team.tile[col * team.pitch + col] = beta;
    if (col < p.count && p.tau) tau(col, 0) = team.column[0];
    const auto x = View<T>::of(p.x, p.x_strides, matrix).from(0, left);
    team.deliver(x, p.x_rows, p.pieces > 1 ? p.cols : 0, cols, p.tau ? 0 : p.count);
  } else if (col < p.count) {
    team.column[0] = tau(col, 0);
  }
  if (!p.q) return;
  if (col >= p.count) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) team.column[i] = i == col - p.count;
  }
  team.form(p.count - 1, p.q_cols);
  team.store(col < p.q_cols, 0);
  team.deliver(View<T>::of(p.q, p.q_strides, matrix), p.rows, 0, p.q_cols, 0);
}

}  // namespace trimat
