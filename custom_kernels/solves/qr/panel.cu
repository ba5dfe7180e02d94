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

  // The next reflector is fetched under the work on this one. A job that is not next in line has time to
  // spare, and polls seldom, to leave L2 to the critical path.
  TRIMAT_INLINE void apply(int count, bool backward, bool waits) {
    const int stride = backward ? -reflectors.pitch_bytes : reflectors.pitch_bytes;
    const char* column = reflectors.column(backward ? count - 1 : 0);
    const auto take = [&](int step, Part& own, Part& next) {
      while (true) {
        // The loads depend on the check, which would otherwise be made to wait for them too.
        const bool is_missing = __any_sync(kAllLanes, waits & !own.has_arrived());
        column += is_missing || step + 1 == count ? 0 : stride;
        next = reflectors.fetch(column);
        if (!is_missing) break;
        if (first - step > kCols)
          sleep_nanoseconds(min(first - step, 256) * 8), next = reflectors.fetch(column);
        own = next;
      }
      T products[kCols];
      strip.multiply(own.v, 0, products);
      strip.subtract<kCols>(own.v, 0, own.tau * sum.add(products));
    };
    Part even = reflectors.fetch(column), odd;
#pragma unroll 1
    for (int step = 0;;) {
      take(step, even, odd);
      if (++step == count) break;
      take(step, odd, even);
      if (++step == count) break;
    }
  }

  // Makes the reflectors of its first `count` columns. What the next job does not wait for comes last.
  TRIMAT_INLINE void factor(int count, bool packs, View<T> taus) {
    Reflector<T> of_lane{};
    reflect_from<0>(count, of_lane);
    store_if(taus.data && threadIdx.x < min(count, kCols), &taus(first + threadIdx.x, 0), of_lane.tau);
#pragma unroll
    for (int col = 0; col < kCols; ++col) {
      if (col >= count) break;
      const T inverse = __shfl_sync(kAllLanes, of_lane.inverse, col);
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        if (is_below(i, col)) strip.at[col][i] = packs ? strip.at[col][i] * inverse : 0;
    }
  }

 private:
  // Only the first slot can be cut by the diagonal.
  TRIMAT_INLINE bool is_below(int i, int col) const {
    return i < kLength ? map[i] > first + col : map.tops[i / kLength] > first;
  }

  // Unrolled, each step leaves out the finished columns. That beats a loop that moves the columns along.
  template <int kCol>
  TRIMAT_INLINE void reflect_from(int count, Reflector<T>& of_lane) {
    const Reflector<T> reflector = reflect<kCol>();
    if (lane_index() == kCol) of_lane = reflector;
    if constexpr (kCol + 1 < kCols) {
      if (kCol + 1 < count) reflect_from<kCol + 1>(count, of_lane);
    }
  }

  // Leaves beta on the diagonal, and below it x.
  template <int kCol>
  TRIMAT_INLINE Reflector<T> reflect() {
    constexpr int kLive = kCols - kCol,
                  kCount = kLive > 4   ? 8
                           : kLive > 2 ? 4
                                       : kLive,
                  kHead = kCol % kLength;
    const int own_col = kCols - kCount + lane_index() % kCount;
    const bool has_head = map[kHead] == first + kCol;
    T(&column)[kRows] = strip.at[kCol];
    T x[kRows], weight, unit = 1;
    Reflector<T> reflector;
#pragma unroll 1
    for (bool is_scaled = false;; is_scaled = true) {
#pragma unroll
      for (int col = kCol; col < kCols; ++col) sum.send_head(has_head, col, strip.at[col][kHead]);
      T products[kCount], squares = 0;
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        x[i] = is_below(i, kCol) ? column[i] : 0, squares = fma(x[i], x[i], squares);
      strip.multiply(x, kCol + 1, products);
      products[kCount - kLive] = squares;
      const T product = sum.add(products), alpha = sum.head(kCol);
      reflector = Reflector<T>::of(alpha, __shfl_sync(kAllLanes, product, kCount - kLive));
      weight = reflector.weight(sum.head(own_col), product);
      const bool counts = (own_col >= kCol) & (own_col < cols);
      const bool is_lost = !can_be_squared(alpha) | (counts & !is_in_range(product));
      if (!rarely(__any_sync(kAllLanes, is_lost & !is_scaled))) break;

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
      for (int i = 0; i < kRows; ++i)
        if (is_below(i, kCol) || (i == kHead && has_head)) column[i] *= magnitude.reciprocal;
      unit = magnitude.unit;
    }

#pragma unroll
    for (int i = 0; i < kRows; ++i) x[i] *= reflector.inverse;
    if (has_head) x[kHead] = 1, column[kHead] = reflector.beta * unit;
    reflectors.publish(first + kCol, x, reflector.tau);
    strip.subtract<kCount>(x, kCol + 1, weight);
    return reflector;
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
  const RowMap<T, kRows> map(first);
  Job job{map, {map, reflectors, p.pitch, p.leaf_rows}, sum, first, cols};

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
    job.apply(steps, p.backward, p.tickets);
  if (!p.backward && first < count)
    job.factor(count - first, p.packs, View<T>::of(p.tau, p.tau_strides, matrix));
  const auto target = View<T>::of(p.target, p.target_strides, matrix);
  job.strip.store(job.map, target.from(p.backward ? top : short_top, first), p.backward ? rows : p.short_rows,
                  cols, p.target_vectors);
}

}  // namespace trimat
