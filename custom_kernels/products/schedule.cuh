// Which tiles exist, in what order they run, and which part of k each job covers.
// Integer arithmetic only, so the tests also run it on the CPU.
#pragma once
#include "products/product.cuh"

namespace trimat {

struct Job {
  BatchIndex batch;
  int row, col;   // of the tile's first element
  int partial;    // which partial sum it makes, or -1 if it covers all of k
  bool narrow;    // half as wide as a tile, on the diagonal of a symmetric result: its b is its a
  int guest = 0;  // the part of the diagonal that it takes over: see Schedule::packed and cyclic
};

// The blocks of k that rows [first, end) of a band reach.
template <int kBlockK>
TRIMAT_INLINE Range reached_blocks(Band band, int first, int end, int k) {
  const int from = max(band.begin(first), 0), to = min(band.end(end - 1), k);
  return to > from ? Range{from / kBlockK, ceil_div(to, kBlockK)} : Range{0, 0};
}

// The blocks of k that lie wholly within the band in all of those rows.
template <int kBlockK>
TRIMAT_INLINE Range covered_blocks(Band band, int first, int end, int k) {
  const int begin = ceil_div(max(band.begin(end - 1), 0), kBlockK), to = max(band.end(first), 0);
  return {begin, max(to >= k ? ceil_div(k, kBlockK) : to / kBlockK, begin)};
}

// The blocks of k that these rows of a reach.
template <int kBlockK>
TRIMAT_INLINE Range blocks_of_rows(const Product& p, int row, int rows) {
  if (row >= p.m) return {0, 0};
  if (!p.triangular_a()) return {0, ceil_div(p.k, kBlockK)};
  return reached_blocks<kBlockK>(p.a_band(), row, min(row + rows, p.m), p.k);
}

// The blocks of k in which these rows of a hold nothing but entries that are read as they are.
template <int kBlockK>
TRIMAT_INLINE Range unmasked_blocks(const Product& p, int row, int rows) {
  if (!p.triangular_a()) return {0, ceil_div(p.k, kBlockK)};
  return covered_blocks<kBlockK>(p.a_band().narrowed(p.unit), row, min(row + rows, p.m), p.k);
}

// The same two for columns of a triangular b.
template <int kBlockK>
TRIMAT_INLINE Range blocks_of_cols(const Product& p, int col, int cols) {
  return col < p.n ? reached_blocks<kBlockK>(p.b_band, col, min(col + cols, p.n), p.k) : Range{0, 0};
}
template <int kBlockK>
TRIMAT_INLINE Range unmasked_blocks_of_cols(const Product& p, int col, int cols) {
  return covered_blocks<kBlockK>(p.b_band, col, min(col + cols, p.n), p.k);
}

// A tile of a summed batch runs over its blocks of k once for each matrix, and numbers them in one sequence.
struct Place {
  int matrix, block;

  template <int kTileM, int kBlockK, bool kSums>
  static TRIMAT_INLINE Place of(const Product& p, int row, int number) {
    if constexpr (!kSums) return {0, number};
    const Range once = blocks_of_rows<kBlockK>(p, row / kTileM * kTileM, kTileM);
    const uint32 count = max(once.end - once.begin, 1);
    return {int(number / count), once.begin + int(number % count)};
  }
};

// Rows of tiles are taken in bands, and a band column by column, so that the tiles that run together
// share their operands in L2.
struct Schedule {
  uint32 jobs;
  uint32 whole_tiles, splits;  // each tile after the first whole_tiles is `splits` jobs
  uint32 rows, cols, band;     // in tiles
  uint32 reversed;             // the order is that of the matrix turned by 180 degrees
  uint32 per_matrix;           // for a triangular result: its tiles,
  int reach;                   // of which row r has the first r + reach

  // The job of a persistent worker. Waves alternate in direction, so a long tile is followed by a short one.
  static TRIMAT_INLINE uint32 job_index(uint32 wave, uint32 worker, uint32 workers) {
    return wave * workers + (wave % 2 ? workers - 1 - worker : worker);
  }

  template <int kTileM, int kTileN, bool kTriangularB>
  TRIMAT_INLINE Job job(const Product& p, uint32 index) const {
    if constexpr (kTileN == 2 * kTileM) {
      if (p.structure == kSymmetric) return half_of_square<kTileM>(p, index);
    }
    const int partial = index < whole_tiles ? -1 : int(index - whole_tiles);
    const uint32 tile = partial < 0 ? index : whole_tiles + partial / splits;
    if (kTriangularB && !p.triangular_a()) {  // the order is that of d.mT, whose rows differ in length
      const Job turned = job_at<kTileN, kTileM>(p, in_rectangle(tile, p.batch_count()), partial);
      return {turned.batch, turned.col, turned.row, partial, false};
    }
    if (kTriangularB && band == 0)
      return job_at<kTileM, kTileN>(p, longest_first(tile, p.batch_count()), partial);
    return job_at<kTileM, kTileN>(
        p, p.triangular_result() ? in_triangle(tile, band) : in_rectangle(tile, p.batch_count()), partial);
  }

  // The same for a triangular result with no bands and no splits, and far fewer divisions.
  template <int kSide>
  TRIMAT_INLINE Job row_by_row(const Product& p, uint32 index) const {
    const uint32 rest = index % per_matrix;
    return job_at<kSide, kSide>(
        p, reach >= int(cols) ? Tile{index / per_matrix, rest / cols, rest % cols} : in_triangle(index, 1),
        -1);
  }

  struct Tile {
    uint32 matrix, row, col;
  };

  template <int kTileM, int kTileN>
  TRIMAT_INLINE Job job_at(const Product& p, Tile at, int partial) const {
    const uint32 row = reversed ? rows - 1 - at.row : at.row, col = reversed ? cols - 1 - at.col : at.col;
    return {BatchIndex::of(at.matrix, p.batch), int(row * kTileM), int(col * kTileN), partial, false};
  }

  // Wide tiles of a symmetric result. `rows`, `cols` and `per_matrix` count squares of two tiles,
  // those below the diagonal. A square on it is one tile and one narrow tile, and the narrow ones come last.
  template <int kTileM>
  TRIMAT_INLINE Job half_of_square(const Product& p, uint32 index) const {
    const uint32 below = 2 * per_matrix * p.batch_count(), diagonal = rows * p.batch_count();
    const bool narrow = index >= below + diagonal;
    const uint32 rest = index - below - narrow * diagonal;
    const Tile at =
        index < below ? in_triangle(index / 2, band) : Tile{rest / rows, rest % rows, rest % rows};
    const uint32 row = 2 * at.row + (index < below ? index % 2 : !narrow);
    return {BatchIndex::of(at.matrix, p.batch), int(row * kTileM), int(2 * at.col * kTileM), -1, narrow};
  }

  // Square tiles of a symmetric result. One on the diagonal has three quarters to compute, and needs no b. So
  // every fourth is the guest of the three before it: their `col` is its place, and `guest` says which of its
  // quarters they compute, from 1 to 3, or is 4 for none. `per_matrix` counts the tiles below the diagonal.
  template <int kSide>
  TRIMAT_INLINE Job packed(const Product& p, uint32 index) const {
    const uint32 all = per_matrix + rows - rows / 4, matrix = index / all, rest = index % all;
    if (rest < per_matrix) return job_at<kSide, kSide>(p, in_triangle(matrix * per_matrix + rest, band), -1);
    const uint32 first = (rest - per_matrix) / 3 * 4, place = (rest - per_matrix) % 3;
    const bool has_guest = first + 3 < rows;
    Job job = job_at<kSide, kSide>(p, {matrix, first + place, first + (has_guest ? 3 : place)}, -1);
    job.guest = has_guest ? 1 + place : 4;
    return job;
  }

  // The same with no job on the diagonal. Row r has the tiles of columns r + 1, r + 2 and so on, around the
  // edge, until each pair has met. The first also computes the left half of the diagonal's tile at its `col`,
  // and the second the right half of that at its `row`. `guest` says which.
  template <int kSide>
  TRIMAT_INLINE Job cyclic(const Product& p, uint32 index) const {
    const uint32 rest = index % per_matrix, row = rest % rows, distance = rest / rows + 1;
    const uint32 col = row + distance - (row + distance >= rows) * rows;
    Job job = job_at<kSide, kSide>(p, {index / per_matrix, row, col}, -1);
    job.guest = distance <= 2 ? distance : 0;
    return job;
  }

  template <int kTileM, int kTileN, int kBlockK, bool kTriangularB, bool kSums>
  TRIMAT_INLINE Range blocks(const Product& p, const Job& job) const {
    Range all = blocks_of_rows<kBlockK>(p, job.row, kTileM);
    if constexpr (kTriangularB) all = all.within(blocks_of_cols<kBlockK>(p, job.col, kTileN));
    if constexpr (kSums) all = {0, (all.end - all.begin) * p.summed};
    if (job.partial < 0) return all;
    // count * split / splits, which would overflow.
    const uint32 split = job.partial % splits, count = all.end - all.begin;
    const uint32 each = count / splits, rest = count % splits;
    return {all.begin + int(each * split + rest * split / splits),
            all.begin + int(each * (split + 1) + rest * (split + 1) / splits)};
  }

  // The matrices of a batch stand side by side, so the long rows of all of them come first.
  TRIMAT_INLINE Tile in_rectangle(uint32 tile, uint32 matrices) const {
    const uint32 per_band = band * cols * matrices, top = tile / per_band * band, rest = tile % per_band;
    const uint32 height = min(band, rows - top), column = rest / height;
    return {column / cols, top + rest % height, column % cols};
  }

  // Square tiles of a product of two triangles, where `band` is 0. If both are on one side, which `reach`
  // tells, a diagonal of tiles has one length. Otherwise each hook around the first corner has.
  TRIMAT_INLINE Tile longest_first(uint32 tile, uint32 matrices) const {
    const uint32 matrix = tile % matrices, rank = tile / matrices;
    const bool is_zero = reach && rank >= rows * (rows + 1) / 2;
    const uint32 index = is_zero ? rows * rows - 1 - rank : rank;
    const auto before = [&](uint32 line) { return reach ? line * (line + 1) / 2 : line * line; };
    uint32 line = 0;
    for (uint32 last = rows - 1; line < last;) {
      const uint32 middle = (line + last + 1) / 2;
      before(middle) <= index ? line = middle : last = middle - 1;
    }
    const uint32 along = index - before(line), far = rows - 1 - line + along;
    if (reach) return is_zero ? Tile{matrix, far, along} : Tile{matrix, along, far};
    return along <= line ? Tile{matrix, line, along} : Tile{matrix, along - line - 1, line};
  }

  TRIMAT_INLINE Tile in_triangle(uint32 tile, uint32 band) const {
    const uint32 matrix = tile / per_matrix;
    uint32 rest = tile % per_matrix, first = 0;
    for (uint32 last = (rows - 1) / band; first < last;) {
      const uint32 middle = (first + last + 1) / 2;
      if (tiles_above(middle * band) <= rest)
        first = middle;
      else
        last = middle - 1;
    }
    uint32 row = first * band;
    rest -= tiles_above(row);
    const uint32 height = min(band, rows - row), shared = width(row);
    if (rest < shared * height) return {matrix, row + rest % height, rest / height};
    // The steps at the end of the band.
    for (rest -= shared * height; rest >= width(row) - shared; ++row) rest -= width(row) - shared;
    return {matrix, row, shared + rest};
  }

  TRIMAT_INLINE uint32 width(int row) const { return clamp(row + reach, 0, int(cols)); }
  TRIMAT_INLINE uint32 tiles_above(int row) const { return staircase(row + reach) - staircase(reach); }

  // The sum of min(i, cols) for 0 <= i < steps, modulo 2**32.
  TRIMAT_INLINE uint32 staircase(int steps) const {
    const uint32 all = max(steps, 0), rising = min(all, cols);
    return uint32(uint64(rising) * (rising - 1) / 2) + (all - rising) * cols;
  }
};

// How a matrix of d is written: as lines that are contiguous if any direction is.
struct Output {
  int64 line_stride, along_stride;
  int transposed;  // a line is a column
  int vectors;     // lines are contiguous and start on 16-byte boundaries
};

struct EngineArguments {
  void* partial_sums;
  Product product;
  Output output;
  Schedule schedule;
  int streams_a;     // a is large and read once, so it should not push the rest out of L2
  int early_blocks;  // that each worker asks L2 for before the previous kernel has ended
  int unbiased;      // see DecomposedRows
  int runs_beside;   // it needs nothing of the previous kernel, and waits for that only to end after it
  int is_fallback;   // of 3xFP16: it runs only if the guard has refused

  // For the two kernels of 3xFP16. The guard's verdict lies in front of their partial sums.
  TRIMAT_INLINE bool is_refused() const {
    constexpr int kVerdictBytes = 128;
    return static_cast<const uint32*>(partial_sums)[-kVerdictBytes / 4];
  }
};

}  // namespace trimat
