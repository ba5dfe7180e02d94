// A tile of 64 x 64 in the accumulators of four warps, or eight if it is complex. Each solves its rows by
// itself.
#pragma once
#include "arch/predicated.cuh"
#include "solves/dataflow.cuh"
#include "solves/divisor.cuh"
#include "solves/handoff.cuh"
#include "solves/split_product.cuh"
#include "solves/stream.cuh"

namespace trimat::solves {

// Rows of a matrix that a sequence of jobs finishes from left to right.
template <class T>
struct Strip {
  View<const T> view;
  bool has_vectors;
  uint32 sequence;
};

// `Config` has T, kMultiTile, kReversed, kDepth, kWgmma, kBlocksPerSM, and the orientations kLeftRowMajor and
// kRightRowMajor of the factors of `subtract`. The tile's own is that of the left one. With kFactors, the
// tile is one of a Cholesky factor.
template <class Config, bool kFactors>
struct Panel {
  using T = typename Config::T;
  using Real = RealPart<T>;
  static constexpr int kDepth = Config::kDepth, kStages = Config::kStages, kHalves = Block<T>::kHalves,
                       kValues = Block<T>::kValues;
  template <bool kRowMajor, int kCols>
  using Rows = Staged<T, kRowMajor, Config::kReversed, kTile, kCols, Block<T>::kTileThreads>;
  using Left = Rows<Config::kLeftRowMajor, kDepth>;
  using Right = Rows<Config::kRightRowMajor, kDepth>;
  using Triangle = Rows<Config::kRightRowMajor, kTile>;
  static constexpr int kSplitBytes = Config::kWgmma * (1 + kComplex<T>)*SplitProduct::kSharedBytes;
  static constexpr int kStageElements = Left::kElements + Right::kElements;
  static_assert(Triangle::kElements == Config::kTriangleElements && kStageElements == Config::kStageElements);

  int rows, cols;  // that lie within the matrix
  // Whether the factor's first two columns are subtracted by FMA. They hold nearly all of a smooth kernel
  // matrix, so an error at their size would call for more jitter.
  bool exact_start = false;
  bool conjugates_left = false;  // the left factor of `subtract`
  Block<T> blocks[8] = {};
  Real diagonals[kHalves] = {};  // of the matrix that is factored, in the thread's rows

  TRIMAT_INLINE void load_diagonals(View<const T> corner) {
#pragma unroll
    for (int half = 0; half < kHalves * kScalesRows; ++half) {
      const int row = Block<T>::row(half);
      load_if(row < rows, reinterpret_cast<const Real*>(&corner(row, row)), diagonals[half]);
    }
  }

  // Starts to load the elements up to `last_diagonal` right of the tile's own.
  TRIMAT_INLINE void load(View<const T> source, int last_diagonal) {
    if (!warp_has_rows()) return;
    const bool by_pairs = source.col_stride == 1 && (source.row_stride | cols) % 2 == 0 &&
                          uint64(&source(0, 0)) % sizeof(Pair<T>) == 0 && last_diagonal >= cols;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = Block<T>::row(half), left = Block<T>::col();
      const int count = row < rows ? min(cols, row + last_diagonal + 1) - left : 0;
      const T* from = &source(row, left);
      if (kFactors && kSame<T, float> && by_pairs) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          Pair<T> pair{};
          if (8 * j < count) pair = reinterpret_cast<const Pair<T>*>(from)[4 * j];
          blocks[j].values[2 * half] = pair.first, blocks[j].values[2 * half + 1] = pair.second;
        }
        continue;
      }
#pragma unroll
      for (int j = 0; j < 8; ++j, from = opaque(from + 8 * source.col_stride)) {
        load_if(8 * j < count, from, blocks[j].values[2 * half]);
        load_if(8 * j + 1 < count, from + source.col_stride, blocks[j].values[2 * half + 1]);
      }
    }
  }

  // `by_pairs` promises that rows are made of whole, aligned pairs.
  TRIMAT_INLINE void store(View<T> target, bool by_pairs) const {
    if (!warp_has_rows()) return;
    constexpr int kLowest = Config::kReversed;
    const auto each_pair = [&](auto write) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int row = Block<T>::row(half), left = Block<T>::col(), count = row < rows ? cols - left : 0;
        T* const start = &target(row, left);
#pragma unroll
        for (int j = 0; j < 8; ++j) write(start, 8 * j, count, blocks[j].values + 2 * half);
      }
    };
    if (sizeof(T) < kVectorBytes && by_pairs) {
      each_pair([](T* start, int col, int count, const T* pair) {
        store_pair_if(col < count, kLowest ? start - col - 1 : start + col, pair[kLowest], pair[1 - kLowest]);
      });
    } else {
      T* at;
      each_pair([&](T* start, int col, int count, const T* pair) {
        at = col ? opaque(at + 8 * target.col_stride) : start;
        store_if(col < count, at, pair[0]), store_if(col + 1 < count, at + target.col_stride, pair[1]);
      });
    }
  }

  // Each row of a solved tile is finite up to some column. Whether all of the warp's rows are to their end.
  TRIMAT_INLINE bool is_all_finite() const {
    return !__any_sync(kAllLanes,
                       !is_finite(blocks[7].values[1]) | !is_finite(blocks[7].values[kValues - 1]));
  }

  // Stores only those columns, and gives their number for the row `Block<T>::row(lane % kHalves)`.
  TRIMAT_INLINE int store_finite(View<T> target) const {
    int ends[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = opaque(Block<T>::row(half)), left = opaque(Block<T>::col());
      int count = row < rows ? cols - left : 0;
      T* at = &target(row, left);
#pragma unroll
      for (int i = 0; i < 16; at = opaque(at + (i++ % 2 ? 7 : 1) * target.col_stride)) {
        const T value = blocks[i / 2].values[2 * half + i % 2];
        const int col = i / 2 * 8 + i % 2;
        count = is_finite(value) ? count : min(count, col);
        store_if(col < count, at, value);
      }
      ends[half] = count + left;
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2)
        ends[half] = min(ends[half], __shfl_xor_sync(kAllLanes, ends[half], distance));
    }
    return threadIdx.x % 2 ? ends[kHalves - 1] : ends[0];
  }

  // Replaces each element by `change(row, col, value)`.
  template <class Change>
  TRIMAT_INLINE void transform(Change change) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        blocks[j].values[i] =
            change(Block<T>::row(i / 2), 8 * j + Block<T>::col() + i % 2, blocks[j].values[i]);
    }
  }

  TRIMAT_INLINE bool warp_has_rows() const { return Block<T>::first_row_of_warp() < rows; }

  // Subtracts left @ right.mT, or right.mH in a factor, over the tiles [first, last) of their columns, as
  // they are finished. The last two tiles of `left` come from the handoff, if there is one. With `is_square`,
  // `right` is `left`.
  TRIMAT_INLINE void subtract(T* ring, Strip<T> left, Strip<T> right, bool is_square, int first, int last,
                              const Dataflow& flow, Handoff<T> handoff = {}) {
    const int stored = handoff ? last - 2 : last;
    while (first < last) {
      const bool by_handoff = first >= stored;
      const int ready = by_handoff ? last
                                   : min(kFactors ? flow.wait_for_both(first, left.sequence, right.sequence)
                                                  : flow.wait_beyond(first, left.sequence, right.sequence),
                                         stored);
      constexpr int kChunks = kTile / kDepth;
      if constexpr (Config::kWgmma && kComplex<T>) {
        subtract_complex_by_wgmma(ring, left, right, is_square, first * kChunks, ready * kChunks);
      } else if constexpr (Config::kWgmma) {
        subtract_by_wgmma(ring, left, right, is_square, first * kChunks, ready * kChunks);
      } else if constexpr (kFactors && kStages > 2) {
        subtract_deeply(ring, left, right, is_square, first * kChunks, ready * kChunks);
      } else {
        subtract_chunks(ring, left, right, is_square, first * kChunks, ready * kChunks,
                        handoff.only_if(by_handoff));
      }
      first = ready;
    }
  }

  // Subtracts the square of the tile that is streamed, which passes through `shared`.
  template <class Tile>
  TRIMAT_INLINE void subtract_square(Tile shared, Stream<T> stream, bool is_leftmost) {
    Block<T> pending[8] = {};
    auto seen = stream.look(0);
#pragma unroll 1
    for (int step = 0; step < 8; ++step) {
      Block<T> own = stream.receive(step, seen);
      seen = stream.look(step + 1);
      own.write(shared, 8 * step);
      __syncthreads();
      if (exact_start && is_leftmost && step == 0)
        subtract_first_pair(shared, shared), own = own.without_first_pair();
      Terms<T, 1, true> terms;
      terms.set(0, scaled(own));
      terms.template subtract_from<8>(pending,
                                      [&](int j, int) { return Block<T>::factor(shared, 8 * j, 8 * step); });
      if (step == 7 || (is_leftmost && step + 1 == kDepth / 8)) add(pending);
    }
  }

  // Fills shared memory with a lower triangle of order `cols`, as `solve` needs it.
  TRIMAT_INLINE void stage(Triangle triangle, View<const T> source, bool by_vectors, bool unit) const {
    triangle.fetch(source, by_vectors, [&](int row, int col) { return row < cols && col <= row; });
    sm80::commit_copies();
    sm80::wait_for_copies<0>();
    invert_diagonal(triangle, unit);
  }

  // Turns into the x with x @ triangle.mT = this, or triangle.mH in a factor, and sends each block as soon as
  // it is known. Each half is one straight run of instructions, so that later blocks' updates fill the
  // critical path's waits.
  template <class Send>
  TRIMAT_INLINE void solve(Triangle triangle, Send send, bool is_leftmost = false) {
    if (!warp_has_rows()) return;
    solve_blocks<0, 4>(triangle, send, exact_start && is_leftmost);
    if (kFactors || cols > kTile / 2) solve_blocks<4, 8>(triangle, send);
  }

  // The same with a triangle that is still being factored, and comes with reciprocals on its diagonal.
  TRIMAT_INLINE void solve(Triangle triangle, Stream<T> from, Stream<T> to, bool is_leftmost) {
    solve_as_streamed<0>(triangle, from, to, from.look(0), exact_start && is_leftmost);
  }

 private:
  // Tensor cores truncate subnormal sums, which would add up along a row of a tiny matrix. So a row of the
  // left factor is scaled up wherever its diagonal shows that no sum can overflow.
  static constexpr bool kScalesRows = kFactors && kSame<Real, float>;
  TRIMAT_INLINE Real if_scaled(int half, Real factor) const {
    return kScalesRows && diagonals[half] < 0x1p32f ? factor : 1;
  }
  TRIMAT_INLINE Block<T> scaled(Block<T> block) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) block.values[i] *= if_scaled(i / 2, 0x1p46f);
    return block;
  }

  TRIMAT_INLINE void invert_diagonal(Triangle triangle, bool unit) const {
    __syncthreads();
    if (const int i = threadIdx.x; i < kTile) {
      T& diagonal = triangle(i, i);
      diagonal = unit || i >= cols ? T(1)
                 : kFactors        ? T(1 / real_part(diagonal))
                                   : reciprocal_or_infinity(diagonal);
    }
    __syncthreads();
  }

  template <int kStep>
  TRIMAT_INLINE void solve_as_streamed(Triangle triangle, Stream<T> from, Stream<T> to, Block<Real> seen,
                                       bool starts_by_fma = false) {
    const Block<T> arrived = from.receive(kStep, seen);
    if constexpr (kStep < 7) seen = from.look(kStep + 1);
    arrived.write(triangle, 8 * kStep);
    __syncthreads();
    solve_blocks<kStep, kStep + 1>(
        triangle, [&](int j, const Block<T>& block) { to.send(j, block); }, starts_by_fma);
    if constexpr (kStep < 7) solve_as_streamed<kStep + 1>(triangle, from, to, seen);
  }

  template <int kFirst, int kLast, class Send>
  TRIMAT_INLINE void solve_blocks(Triangle triangle, Send send, bool starts_by_fma = false) {
    if constexpr (kSame<T, Complex<double>>) {
      blocks[kFirst] =
          blocks[kFirst].template solved_across_lanes<kFactors>(triangle.from(8 * kFirst, 8 * kFirst));
    } else if constexpr (kSame<T, float> && Config::kBlocksPerSM > 2) {  // other blocks fill its waits
      blocks[kFirst] = blocks[kFirst].solved_by_pairs(triangle.from(8 * kFirst, 8 * kFirst));
    } else {
      blocks[kFirst] = blocks[kFirst].template solved<kFactors>(Corner<T>::read(triangle, 8 * kFirst));
    }
    send(kFirst, blocks[kFirst]);
    if constexpr (kFirst < 7) {
      const Block<T> known = blocks[kFirst];
      if (starts_by_fma)
        Block<T>::template subtract_pairs<7>(
            blocks + 1, [&](int half) { return known.first_pair(half, Block<T>::row_in_eight()); },
            [&](int col) { return triangle.pair(8 + col, 0); });
      Terms<T, 1, kFactors> x;
      x.set(0, starts_by_fma ? known.without_first_pair() : known);
      x.template subtract_from<7 - kFirst>(blocks + kFirst + 1, [&](int j, int) {
        return Block<T>::factor(triangle, 8 * (kFirst + 1 + j), 8 * kFirst);
      });
    }
    if constexpr (kFirst + 1 < kLast) solve_blocks<kFirst + 1, kLast>(triangle, send);
  }

  // The terms of each tile are added up apart, or every one of them would be rounded at the size of the
  // result. So are those of the leading chunk, which has most of the weight of a kernel matrix.
  TRIMAT_INLINE void subtract_chunks(T* ring, Strip<T> left, Strip<T> right, bool is_square, int first,
                                     int last, Handoff<T> handoff) {
    const bool takes_part = warp_has_rows();
    const auto stage = [&](uint32 chunk) { return ring + chunk % kStages * kStageElements; };
    Block<T> pending[8] = {};
#pragma unroll 1
    for (int chunk = first + 1 - kStages; chunk < last; ++chunk) {
      if (const int next = chunk + kStages - 1; next < last)
        fetch_chunk(stage(next), left, right, next, !handoff, !is_square);
      sm80::commit_copies();
      if (chunk < first) continue;
      if (handoff && takes_part && chunk * kDepth % 32 == 0) {
        const Handoff<T> own = handoff.earlier(uint32(last - 1 - chunk) * kDepth / kTile);
        own.template receive<4>(uint32(chunk) * kDepth % kTile / 8, [&](int j, Block<T> block) {
          block.write(Left{stage(chunk + 8 * j / kDepth)}, 8 * j % kDepth);
        });
      }
      sm80::wait_for_copies<kStages - 1>();
      __syncthreads();
      if (takes_part)
        subtract_stage(pending, {stage(chunk)}, {stage(chunk) + (is_square ? 0 : Left::kElements)},
                       exact_start && chunk == 0);
      __syncthreads();
      if (chunk == 0 || (chunk + 1) * kDepth % kTile == 0) add(pending);
    }
  }

  // The same for a block that has its SM to itself. With a stage to spare, one barrier serves each chunk.
  TRIMAT_INLINE void subtract_deeply(T* ring, Strip<T> left, Strip<T> right, bool is_square, int first,
                                     int last) {
    const bool takes_part = warp_has_rows();
    const auto stage = [&](uint32 chunk) { return ring + chunk % kStages * kStageElements; };
    Block<T> pending[8] = {};
#pragma unroll 1
    for (int chunk = first + 1 - kStages; chunk < last; ++chunk) {
      if (chunk >= first) sm80::wait_for_copies<kStages - 2>(), __syncthreads();
      const auto fetch = [&] {
        if (const int next = chunk + kStages - 1; next < last)
          fetch_chunk(stage(next), left, right, next, true, !is_square);
        sm80::commit_copies();
      };
      // The two warps of a scheduler take turns, so that the tensor cores work while one of them fetches.
      const bool fetches_first = warp_index() < 4;
      if (fetches_first) fetch();
      if (takes_part && chunk >= first) {
        subtract_stage(pending, {stage(chunk)}, {stage(chunk) + (is_square ? 0 : Left::kElements)},
                       exact_start && chunk == 0);
        if (chunk == 0 || (chunk + 1) * kDepth % kTile == 0) add(pending);
      }
      if (!fetches_first) fetch();
    }
    __syncthreads();
  }

  // The same. A stage is free as soon as it has been split, so both are in flight beside the tensor cores.
  // The split parts lie at the start of shared memory.
  TRIMAT_INLINE void subtract_by_wgmma(T* ring, Strip<T> left, Strip<T> right, bool is_square, int first,
                                       int last) {
    const auto stage = [&](uint32 chunk) { return ring + chunk % kStages * kStageElements; };
    const auto fetch = [&](int chunk) {
      if (chunk < last) fetch_chunk(stage(chunk), left, right, chunk, true, !is_square);
      sm80::commit_copies();
    };
    const T scales[2] = {if_scaled(0, 0x1p46f), if_scaled(1, 0x1p46f)};
    SplitProduct product{shared_address(ring) - Dataflow::kSharedBytes - kSplitBytes};
    Block<T> pending[8] = {};
#pragma unroll 1
    for (int chunk = first; chunk < first + kStages; ++chunk) fetch(chunk);
#pragma unroll 1
    for (int chunk = first; chunk < last; ++chunk) {
      const Left own{stage(chunk)};
      const Right other{stage(chunk) + (is_square ? 0 : Left::kElements)};
      sm80::wait_for_copies<kStages - 1>();
      __syncthreads();
      Block<T> start = Block<T>::read(own, 0);
      if (exact_start && chunk == 0) subtract_first_pair(own, other), start = start.without_first_pair();
      product.set_right<Config::kRightRowMajor>(other);
#pragma unroll
      for (int step = 0; step < 4; ++step)
        product.set_left(step, step ? Block<T>::read(own, 8 * step) : start, scales);
      __syncthreads();
      constexpr bool kHasRegisters = Config::kBlocksPerSM < 3;  // to fetch while the left factor is in use
      product.subtract_from(pending, [&] {
        if (kHasRegisters) fetch(chunk + kStages);
      });
      if (!kHasRegisters) fetch(chunk + kStages);
      if (chunk == 0 || chunk % 2) add(pending);
    }
  }

  // No other block keeps the tensor cores busy here, so the next chunk is split beside them.
  TRIMAT_INLINE void subtract_complex_by_wgmma(T* ring, Strip<T> left, Strip<T> right, bool is_square,
                                               int first, int last) {
    const auto stage = [&](uint32 chunk) { return ring + chunk % kStages * kStageElements; };
    const auto other = [&](int chunk) { return Right{stage(chunk) + (is_square ? 0 : Left::kElements)}; };
    const auto parts = [&](uint32 chunk) {
      return shared_address(ring) - Dataflow::kSharedBytes - kSplitBytes +
             chunk % 2 * SplitProduct::kSharedBytes;
    };
    const auto fetch = [&](int chunk) {
      if (chunk < last) fetch_chunk(stage(chunk), left, right, chunk, true, !is_square);
      sm80::commit_copies();
    };
    Block<T> own[2], pending[8] = {};
    const auto split = [&](int chunk) {
      own[0] = Block<T>::read(Left{stage(chunk)}, 0), own[1] = Block<T>::read(Left{stage(chunk)}, 8);
      SplitProduct{parts(chunk)}.set_right(
          {Block<T>::read(other(chunk), 0), Block<T>::read(other(chunk), 8)});
    };
#pragma unroll 1
    for (int chunk = first; chunk < first + kStages; ++chunk) fetch(chunk);
    sm80::wait_for_copies<kStages - 1>();
    __syncthreads();
    split(first);
    if (exact_start && first == 0)
      subtract_first_pair(Left{stage(0)}, other(0)), own[0] = own[0].without_first_pair();
    const Real scale = if_scaled(0, 0x1p46f);
#pragma unroll 1
    for (int chunk = first; chunk < last; ++chunk) {
      SplitProduct product{parts(chunk)};
#pragma unroll
      for (int step = 0; step < 4; ++step)
        product.set_left(step, as_real_factor<true>(own[step / 2].values[step % 2]), {scale, scale});
      sm80::wait_for_copies<kStages - 2>();
      __syncthreads();
      as_real_sums<8>(pending, [&](Block<Real>* sums) {
        product.subtract_from(sums, [&] {
          if (chunk + 1 < last) split(chunk + 1);
          fetch(chunk + kStages);
        });
      });
      if (chunk == 0 || (chunk + 1) * kDepth % kTile == 0) add(pending);
    }
  }

  TRIMAT_INLINE void fetch_chunk(T* stage, Strip<T> left, Strip<T> right, int chunk, bool of_left,
                                 bool of_right) const {
    if (of_left)
      Left{stage}.fetch(left.view.from(0, chunk * kDepth), left.has_vectors,
                        [&](int row, int) { return row < rows; });
    if (of_right)
      Right{stage + Left::kElements}.fetch(right.view.from(0, chunk * kDepth), right.has_vectors,
                                           [&](int row, int) { return row < cols; });
  }

  TRIMAT_INLINE void add(Block<T> (&pending)[8]) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        blocks[j].values[i] = fma(pending[j].values[i], if_scaled(i / 2, 0x1p-46f), blocks[j].values[i]);
      pending[j] = {};
    }
  }

  template <class LeftTile, class RightTile>
  TRIMAT_INLINE void subtract_first_pair(LeftTile left, RightTile right) {
    Block<T>::template subtract_pairs<8>(
        blocks, [&](int half) { return left.pair(Block<T>::row(half), 0); },
        [&](int col) { return right.pair(col, 0); });
  }

  TRIMAT_INLINE void subtract_stage(Block<T> (&sums)[8], Left left, Right right, bool starts_by_fma) {
    Block<T> start = Block<T>::read(left, 0);
    if (starts_by_fma) subtract_first_pair(left, right), start = start.without_first_pair();
    constexpr int kSteps = kHalves, kRun = 8 * kSteps;  // 16 real terms
#pragma unroll
    for (int k = 0; k < kDepth; k += kRun, left = left.from(0, kRun), right = right.from(0, kRun)) {
      Terms<T, kSteps, kFactors> terms;
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        terms.set(step,
                  scaled(k || step ? Block<T>::read(left, 8 * step) : start).conjugated(conjugates_left));
      terms.template subtract_from<8>(
          sums, [&](int j, int step) { return Block<T>::factor(right, 8 * j, 8 * step); });
    }
  }
};

}  // namespace trimat::solves
