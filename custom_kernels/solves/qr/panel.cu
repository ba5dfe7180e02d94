// Householder QR of a panel or of a whole matrix, and the product of its reflectors, in one launch each.
//
// A job keeps a strip of columns in registers. It applies the reflectors of earlier jobs one by one as they
// are published, and then makes its own, so the look-ahead lies within the launch. One sum over the block
// gives a column's norm and its products with the others. Backward, a job only applies reflectors.
#include "arch/dependent_launch.cuh"
#include "solves/dataflow.cuh"
#include "solves/qr/block_sum.cuh"
#include "solves/qr/reflector.cuh"
#include "solves/qr/reflectors.cuh"

namespace trimat {

// Forward, the source has `rows` and the target `short_rows`. Backward, it is the other way round, and the
// source is an upper triangle. The two may be the same memory.
//
// With several leaves, the long matrix is cut into `short_rows` that are only copied, and then runs of
// `leaf_rows` with reflectors of their own. The short one is a stack, with `short_rows` for each.
struct QrPanel {
  const void* source;  // null for the identity
  const void* more;    // further columns of the source, or null
  void* target;
  void* tau;         // or null
  void* reflectors;  // see reflectors.cuh. Null if no job and no later launch reads them.
  uint32* tickets;   // null if no job waits
  Strides source_strides, more_strides, target_strides, tau_strides;
  uint32 batch[3];
  int rows, short_rows, cols, more_cols;
  int count, pitch;  // of the reflectors
  int leaves, leaf_rows;
  int group;  // so many leaves take their jobs in turn
  int backward;
  int packs;  // whether the target gets the reflectors below its diagonal, or zeros
  int source_vectors, more_vectors, target_vectors;
  int pause;
};

namespace qr {

using T = Config::T;
constexpr int kRows = Config::kRows, kCols = Config::kCols, kLength = Vector<T>::kLength;
using Sum = BlockSum<T, kCols, Config::kWarps>;
using Part = Reflectors<T, kRows>::Part;

struct Job {
  RowMap<T, kRows> map;
  Reflectors<T, kRows> reflectors;
  Sum sum;
  int first, cols;
  Strip<T, kRows, kCols> strip;

  TRIMAT_INLINE void apply(const Part& reflector) {
    T products[kCols];
    strip.multiply(reflector.v, 0, products);
    strip.subtract<kCols>(reflector.v, 0, reflector.tau * sum.add(products));
  }

  // The next reflector is fetched under the work on this one. A job that is not next in line has time to
  // spare, and polls seldom, to leave L2 to the critical path.
  TRIMAT_INLINE void apply_all(int count, bool backward, bool waits, int pause) {
    const auto index = [&](int step) { return backward ? count - 1 - step : step; };
    const auto take = [&](int step, Part& own, Part& next) {
      next = reflectors.fetch(map, index(min(step + 1, count - 1)));
      while (__any_sync(kAllLanes, waits & !own.has_arrived())) {
        if (first - step > kCols) sleep_nanoseconds(min(first - step, 256) * pause);
        own = reflectors.fetch(map, step), next = reflectors.fetch(map, min(step + 1, count - 1));
      }
      apply(own);
    };
    Part even = reflectors.fetch(map, index(0)), odd;
#pragma unroll 1
    for (int step = 0;;) {
      take(step, even, odd);
      if (++step == count) break;
      take(step, odd, even);
      if (++step == count) break;
    }
  }

  // Makes the reflectors of its columns from kCol up to `count`.
  template <int kCol = 0>
  TRIMAT_INLINE void factor(int count, bool packs, View<T> taus) {
    if constexpr (Config::kRolled) {
      if (count <= 0) return;
#pragma unroll 1
      for (int done = 0; done < kCols; ++done) {
        if (done < count) {
          const T tau = reflect<0>(packs, done);
          store_if(taus.data && threadIdx.x == 0, &taus(first + done, 0), tau);
        }
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const T finished = strip.at[0][i];
#pragma unroll
          for (int col = 1; col < kCols; ++col) strip.at[col - 1][i] = strip.at[col][i];
          strip.at[kCols - 1][i] = finished;
        }
      }
    } else if constexpr (kCol < kCols) {
      if (kCol >= count) return;
      const T tau = reflect<kCol>(packs, 0);
      store_if(taus.data && threadIdx.x == 0, &taus(first + kCol, 0), tau);
      factor<kCol + 1>(count, packs, taus);
    }
  }

 private:
  template <int kCol>
  TRIMAT_INLINE T reflect(bool packs, int done) {
    constexpr int kLive = kCols - kCol, kCount = kLive > 8 ? 16 : kLive > 4 ? 8 : kLive > 2 ? 4 : kLive;
    const int diagonal = first + kCol + done, own_col = kCols - kCount + lane_index() % kCount;
    const auto is_head = [&](int i) {
      return (Config::kRolled || i == kCol % kLength) && map[i] == diagonal;
    };
    // Only the first slot can be cut by the diagonal.
    const auto is_below = [&](int i) {
      return i < kLength ? map[i] > diagonal : map.tops[i / kLength] > first;
    };
    T(&column)[kRows] = strip.at[kCol];
    T x[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) x[i] = is_below(i) ? column[i] : 0;

    Reflector<T> reflector;
    T weight, unit = 1;
#pragma unroll 1
    for (bool is_scaled = false;; is_scaled = true) {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
#pragma unroll
        for (int col = kCol; col < kCols; ++col)
          if (Config::kRolled || i == kCol % kLength) sum.send_head(is_head(i), col, strip.at[col][i]);
      }
      T products[kCount];
      strip.multiply(x, kCol + 1, products);
      T& squares = products[kCount - kLive];
#pragma unroll
      for (int i = 0; i < kRows; ++i) squares = fma(x[i], x[i], squares);
      const T product = sum.add(products), alpha = sum.head(kCol);
      reflector = Reflector<T>::of(alpha, __shfl_sync(kAllLanes, product, kCount - kLive));
      weight = reflector.weight(sum.head(own_col), product);
      if (Config::kRolled && own_col + done >= kCols) weight = 0;
      const bool is_lost =
          !can_be_squared(alpha) || (own_col >= kCol && own_col + done < cols && !is_in_range(product));
      if (!rarely(__any_sync(kAllLanes, is_lost) && !is_scaled)) break;

      // Once more, with a column whose magnitudes add up to about 1.
      T magnitudes[1] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) magnitudes[0] += fabs(x[i]);
      const T size = sum.add(magnitudes);
      if (size == 0) {
        reflector = Reflector<T>::of_nothing(alpha), weight = 0;
        break;
      }
      const auto magnitude = Magnitude<T>::of(size + fabs(alpha));
#pragma unroll
      for (int i = 0; i < kRows; ++i) x[i] *= magnitude.reciprocal;
#pragma unroll
      for (int i = 0; i < kLength; ++i) column[i] *= is_head(i) ? magnitude.reciprocal : 1;
      unit = magnitude.unit;
    }

#pragma unroll
    for (int i = 0; i < kRows; ++i) x[i] *= reflector.inverse;
#pragma unroll
    for (int i = 0; i < kLength; ++i)
      x[i] = is_head(i) ? 1 : x[i], column[i] = is_head(i) ? reflector.beta * unit : column[i];
    reflectors.publish(map, diagonal, x, reflector.tau);
    strip.subtract<kCount>(x, kCol + 1, weight);
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      if (is_below(i)) column[i] = packs ? x[i] : 0;
    return reflector.tau;
  }
};

}  // namespace qr

extern "C" __global__ void __launch_bounds__(32 * Config::kWarps, Config::kBlocksPerSM)
    trimat_solve_qr_panel(const __grid_constant__ QrPanel p) {
  using namespace qr;
  extern __shared__ __align__(16) char shared[];
  const Dataflow flow{p.tickets, reinterpret_cast<uint32*>(shared)};
  const Sum sum(shared + Dataflow::kSharedBytes);
  wait_for_previous_kernel();

  const uint32 own_strips = ceil_div<uint32>(p.cols, kCols),
               strips = own_strips + ceil_div<uint32>(p.more_cols, kCols);
  const uint32 ticket = flow.ticket();
  const uint32 earlier = ticket / strips / p.group * p.group, turn = ticket - earlier * strips;
  const uint32 group = min(uint32(p.group), gridDim.x / strips - earlier), flat = earlier + turn % group;
  const uint32 strip = p.backward ? strips - 1 - turn / group : turn / group;  // long jobs start early
  const bool is_more = strip >= own_strips;
  const int left = (is_more ? strip - own_strips : strip) * kCols, first = is_more ? p.cols + left : left;
  const int leaf = flat % p.leaves, cols = min((is_more ? p.more_cols : p.cols) - left, kCols);
  const BatchIndex matrix = BatchIndex::of(flat / p.leaves, p.batch);

  const bool only_copies = p.leaves > 1 && leaf == 0;
  const int top = leaf ? p.short_rows + (leaf - 1) * p.leaf_rows : 0, short_top = leaf * p.short_rows;
  const int rows = only_copies ? p.short_rows : min(p.leaf_rows, p.rows - top),
            count = only_copies ? 0 : p.count;
  const int64 place = p.leaves > 1 ? flat - flat / p.leaves - 1 : flat;
  T* reflectors = p.reflectors ? static_cast<T*>(p.reflectors) + place * p.count * p.pitch : nullptr;
  Job job{RowMap<T, kRows>(first), {reflectors, p.pitch, zeros_row<T>(p.leaf_rows)}, sum, first, cols};

  if (p.source) {
    const auto source =
        View<const T>::of(is_more ? p.more : p.source, is_more ? p.more_strides : p.source_strides, matrix);
    job.strip.load(job.map, source.from(p.backward ? short_top : top, left), p.backward ? p.short_rows : rows,
                   cols, is_more ? p.more_vectors : p.source_vectors);
  } else {
#pragma unroll
    for (int i = 0; i < kCols * kRows; ++i)
      job.strip.at[i / kRows][i % kRows] = i % kRows < kLength && job.map[i % kRows] == first + i / kRows;
  }
  if (const int steps = min(count, p.backward ? first + kCols : first))
    job.apply_all(steps, p.backward, p.tickets, p.pause);
  if (!p.backward) job.factor(count - first, p.packs, View<T>::of(p.tau, p.tau_strides, matrix));
  const auto target = View<T>::of(p.target, p.target_strides, matrix);
  job.strip.store(job.map, target.from(p.backward ? top : short_top, first), p.backward ? rows : p.short_rows,
                  cols, p.target_vectors);
}

}  // namespace trimat
