// Short sums, which are bound by the stores or by reading one long operand. Each thread adds up a few results
// by itself, straight from global memory, so no tile is ever left partly empty. It takes any stride and
// dtype.
#include "arch/complex.cuh"
#include "arch/dependent_launch.cuh"
#include "arch/predicated.cuh"
#include "products/product.cuh"

namespace trimat {

// Neighbouring threads take neighbouring results along the `fast` side, which is the columns unless `turned`.
struct DirectArguments {
  Product product;
  uint32 slow_threads, fast_threads;  // of one matrix; also the distance between a thread's results
  int turned;
};

using In = Config::In;
using Out = Config::Out;
using Sum = Accumulator<In>;

// A thread's rows of a, or its columns of b.
template <int kCount>
struct Lines {
  const In* data[kCount];
  int64 k_stride;
  int first, step, low;
  uint32 span;
  bool unit, conj;

  TRIMAT_INLINE Lines(const Product& p, BatchIndex batch, bool of_a, int first, int step)
      : first(first), step(step) {
    const Strides& strides = of_a ? p.a_strides : p.b_strides;
    const In* matrix = static_cast<const In*>(of_a ? p.a : p.b) + strides.start(batch);
    const int last = (of_a ? p.m : p.n) - 1;
    k_stride = of_a ? strides.col : strides.row;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      data[i] = matrix + min(index(i), last) * (of_a ? strides.row : strides.col);
    const Band band = of_a ? p.a_band() : p.b_band;
    low = band.low, span = of_a || Config::kTriangularB ? band.high - band.low : ~0u, unit = of_a && p.unit;
    conj = p.has(of_a ? kConjA : kConjB);
  }

  TRIMAT_INLINE void go_to_next_matrix(const Product& p, bool of_a) {
#pragma unroll
    for (const In*& line : data) line += (of_a ? p.a_strides : p.b_strides).batch[2];
  }

  TRIMAT_INLINE int index(int i) const { return first + i * step; }

  TRIMAT_INLINE bool counts(int i, int k) const { return uint32(k - index(i) - low) <= span; }

  TRIMAT_INLINE void read(In (&x)[kCount], int k, bool wanted) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) load_if(wanted, data[i] + k * k_stride, x[i]);
  }

  template <bool kMasks>
  TRIMAT_INLINE Sum factor(In loaded, int i, int k) const {
    return kMasks && unit && k == index(i) ? convert<Sum>(1.0f) : convert<Sum>(conjugate(loaded, conj));
  }
};

constexpr int kSlow = Config::kSlow, kFast = Config::kFast;
using Sums = CommutingSum<Sum>[kSlow][kFast];

template <bool kMasks>
TRIMAT_INLINE void accumulate(Sums& sums, const Lines<kSlow>& slow, const Lines<kFast>& fast, int all_k) {
  constexpr int kInFlight = kSlow * kFast == 1 ? 8 : sizeof(Sum) > 8 ? 2 : 4;
  In of_slow[kInFlight][kSlow] = {}, of_fast[kInFlight][kFast] = {};
#pragma unroll 1
  for (int first = 0; first < all_k; first += kInFlight) {
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      slow.read(of_slow[j], first + j, first + j < all_k),
          fast.read(of_fast[j], first + j, first + j < all_k);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int k = first + j;
      if (k >= all_k) return;
#pragma unroll
      for (int i = 0; i < kSlow * kFast; ++i) {
        const int s = i / kFast, f = i % kFast;
        // A term that does not count is left out, since either factor may be NaN.
        if (!kMasks || (slow.counts(s, k) && fast.counts(f, k)))
          sums[s][f].add(slow.factor<kMasks>(of_slow[j][s], s, k), fast.factor<kMasks>(of_fast[j][f], f, k));
      }
    }
  }
}

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(128)
    trimat_direct(const __grid_constant__ trimat::DirectArguments args) {
  using namespace trimat;
  using Matrix = Elements<In, Out, Sum>;
  const Product& p = args.product;
  const uint32 thread = blockIdx.x * blockDim.x + threadIdx.x, line = thread / args.fast_threads;
  const uint32 matrix = line / args.slow_threads;
  if (matrix >= p.batch_count()) return;
  const BatchIndex batch = BatchIndex::of(matrix, p.batch);
  const bool turned = args.turned;
  Lines<kSlow> slow(p, batch, !turned, line % args.slow_threads, args.slow_threads);
  Lines<kFast> fast(p, batch, turned, thread % args.fast_threads, args.fast_threads);
  wait_for_previous_kernel();
  let_next_kernel_start();

  Sums sums;
#pragma unroll 1
  for (int left = Config::kSums ? p.summed : 1; left > 0; --left) {
    p.triangular_a() ? accumulate<true>(sums, slow, fast, p.k) : accumulate<false>(sums, slow, fast, p.k);
    slow.go_to_next_matrix(p, !turned), fast.go_to_next_matrix(p, turned);
  }

  const Sum alpha = Matrix::scalar<Sum>(p.alpha, p.alpha_imag);
  const int slow_size = turned ? p.n : p.m, fast_size = turned ? p.m : p.n;
  if (p.c || p.structure == kMirrored) {
#pragma unroll
    for (int i = 0; i < kSlow * kFast; ++i) {
      const int s = slow.index(i / kFast), f = fast.index(i % kFast);
      if (s < slow_size && f < fast_size)
        Matrix{p, batch}.store(turned ? f : s, turned ? s : f, sums[i / kFast][i % kFast].total());
    }
    return;
  }
  // Nothing is mirrored here: both halves of a @ a.mT or a @ a.mH are the same products in the same order.
  const int64 slow_stride = turned ? p.d_strides.col : p.d_strides.row,
              fast_stride = turned ? p.d_strides.row : p.d_strides.col;
  Out* d =
      static_cast<Out*>(p.d) + p.d_strides.start(batch) + slow.first * slow_stride + fast.first * fast_stride;
  const Band band = turned ? p.result_band().transposed() : p.result_band();
  const Out fill = convert<Out>(p.fill);
#pragma unroll
  for (int i = 0; i < kSlow; ++i, d += slow.step * slow_stride) {
#pragma unroll
    for (int j = 0; j < kFast; ++j) {
      const bool inside = p.structure != kResult || band.contains(slow.index(i), fast.index(j));
      const bool is_real = p.has(kHermitian) && slow.index(i) == fast.index(j);
      const Sum value = drop_imaginary(
          conjugate(alpha * drop_imaginary(sums[i][j].total(), is_real), p.has(kConjD)), is_real);
      if (slow.index(i) < slow_size && fast.index(j) < fast_size && (inside || p.fills))
        d[j * fast.step * fast_stride] = inside ? convert<Out>(value) : fill;
    }
  }
}
