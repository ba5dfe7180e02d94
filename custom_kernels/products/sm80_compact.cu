// Small matrices that each fill one short stretch of memory. A stretch moves as aligned vectors, whatever the
// length of its rows, and fragments are picked out of its copy in shared memory. A warp takes 16 rows.
#include "arch/dependent_launch.cuh"
#include "products/epilogue.cuh"
#include "products/recompute.cuh"
#include "tile/lines.cuh"
#include "tile/step.cuh"

namespace trimat::sm80 {

struct CompactArguments {
  Product product;
  int a_bytes, b_bytes, d_bytes;         // of one matrix
  int b_offset, d_offset, matrix_bytes;  // in shared memory
};

using In = Config::In;
using Out = Config::Out;
using Sum = Accumulator<In>;
constexpr int kCols = Config::kCols, kStepK = 32 / sizeof(In), kPerRegister = sizeof(In) == 2 ? 2 : 1;
// Left to itself (0), ptxas would spill the widest tiles to fit one more block on an SM.
constexpr int kLeastBlocks = kCols < 64 || sizeof(In) == 2 ? 0 : sizeof(In) == 4 ? 5 : 3;
using Operands = Step<In, Config::k3xTF32, 16, kCols>;

// A matrix in shared memory. It keeps its strides, and its place within a vector.
template <class T>
struct Stretch {
  char* global;  // the vector that holds the first element
  uint32 shared;
  int first, row_bytes, col_bytes;

  TRIMAT_INLINE Stretch(const void* tensor, const Strides& strides, BatchIndex batch, uint32 shared)
      : shared(shared), row_bytes(strides.row * sizeof(T)), col_bytes(strides.col * sizeof(T)) {
    const uint64 address = uint64(static_cast<const T*>(tensor) + strides.start(batch));
    first = address % kVectorBytes;
    global = reinterpret_cast<char*>(address - first);
  }

  TRIMAT_INLINE uint32 at(int row, int col) const {
    return shared + first + row * row_bytes + col * col_bytes;
  }

  // Calls vector(offset) for each whole vector, and element(wanted, offset) for what lies before and after
  // them.
  template <class Vector, class Element>
  TRIMAT_INLINE void for_each_piece(int bytes, Team team, Vector vector, Element element) const {
    const int end = first + bytes, body = min(first ? kVectorBytes : 0, end),
              tail = max(end / kVectorBytes * kVectorBytes, body);
    for (int i = body + team.thread * kVectorBytes; i < tail; i += team.size * kVectorBytes) vector(i);
    const bool of_head = team.thread < 16;
    const int single = (of_head ? first : tail) + (team.thread - 16 * !of_head) * sizeof(T);
    element(single < (of_head ? body : end), single);
  }

  // An element that has yet to be put in its place, so that other loads need not wait for it.
  struct Single {
    bool wanted;
    uint32 at;
    T value;

    TRIMAT_INLINE void put() const { store_shared_if(wanted, at, value); }
  };

  TRIMAT_INLINE Single load(int bytes, Team team) const {
    Single single{};
    for_each_piece(
        bytes, team, [&](int i) { copy_async(shared + i, global + i, kVectorBytes); },
        [&](bool wanted, int i) {
          single = {wanted, shared + i};
          load_if(wanted, reinterpret_cast<const T*>(global + i), single.value);
        });
    return single;
  }

  TRIMAT_INLINE void store(int bytes, Team team) const {
    for_each_piece(
        bytes, team, [&](int i) { store_if(true, global + i, load_shared<uint4>(shared + i)); },
        [&](bool wanted, int i) {
          if (wanted) store_if(true, global + i, load_shared<T>(shared + i));
        });
  }
};

// One register of a fragment: the elements from k on, read at address(k), or zero where counts(k) is false.
template <class Address, class Counts>
TRIMAT_INLINE Operands::Register gather(int k, Address address, Counts counts) {
  const auto first = load_shared<In>(address(k));
  if constexpr (sizeof(In) == 2) {
    const uint32 both = __byte_perm(first.bits, load_shared<In>(address(k + 1)).bits, 0x5410);
    return both & ((counts(k) ? 0xffff : 0) | (counts(k + 1) ? 0xffff0000 : 0));
  } else if constexpr (sizeof(In) == 4) {
    return counts(k) ? __float_as_uint(first) : 0;
  } else {
    return counts(k) ? first : 0;
  }
}

// Rows and columns beyond the matrix repeat its last, so that no read needs a predicate.
TRIMAT_INLINE void accumulate(Sum (&sums)[1][kCols / 2], const Product& p, const Stretch<In>& a,
                              const Stretch<In>& b, int top) {
  const int group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
  uint32 rows[2], cols[kCols / 8], count[2];
  int begin[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(top + group + 8 * half, p.m - 1);
    rows[half] = opaque(a.at(row, 0));
    begin[half] = p.triangular_a() ? max(p.a_band().begin(row), 0) : 0;
    count[half] = max((p.triangular_a() ? min(p.a_band().end(row), p.k) : p.k) - begin[half], 0);
  }
#pragma unroll
  for (int j = 0; j < kCols / 8; ++j) cols[j] = opaque(b.at(0, min(8 * j + group, p.n - 1)));

  const Range steps = blocks_of_rows<kStepK>(p, top, 16);
#pragma unroll 1
  for (int step = steps.begin; step < steps.end; ++step) {
    Operands operands;
#pragma unroll
    for (int i = 0; i < Operands::kRegisters / 2; ++i) {
      const int first = step * kStepK + (place + 4 * i) * kPerRegister;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        operands.a[0][2 * i + half] = gather(
            first, [&](int k) { return rows[half] + min(k, p.k - 1) * a.col_bytes; },
            [&](int k) { return uint32(k - begin[half]) < count[half]; });
      }
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) {
        operands.b[j][i] = gather(
            first, [&](int k) { return cols[j] + min(k, p.k - 1) * b.row_bytes; },
            [&](int k) { return k < p.k; });
      }
    }
    operands.add_to(sums);
  }
}

}  // namespace trimat::sm80

extern "C" __global__ void __launch_bounds__(128, trimat::sm80::kLeastBlocks)
    trimat_sm80_compact(const __grid_constant__ trimat::sm80::CompactArguments args) {
  using namespace trimat;
  using namespace trimat::sm80;
  extern __shared__ __align__(128) char memory[];
  const Product& p = args.product;
  const int warps = ceil_div(p.m, 16), slot = warp_index() / warps, top = warp_index() % warps * 16;
  const Team team{2 * top + int(threadIdx.x % 32), 32 * warps};
  const uint32 matrix = blockIdx.x * (blockDim.x / team.size) + slot,
               shared = shared_address(memory) + slot * args.matrix_bytes;
  const bool exists = matrix < p.batch_count();
  const BatchIndex batch = BatchIndex::of(matrix, p.batch);
  const Stretch<In> a(p.a, p.a_strides, batch, shared), b(p.b, p.b_strides, batch, shared + args.b_offset);
  const Stretch<Out> d(p.d, p.d_strides, batch, shared + args.d_offset);

  wait_for_previous_kernel();
  if (exists) {
    const auto of_a = a.load(args.a_bytes, team), of_b = b.load(args.b_bytes, team);
    of_a.put(), of_b.put();
  }
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
  if (p.unit) {
    if (team.thread < min(p.m, p.k)) store_shared_if(true, a.at(team.thread, team.thread), convert<In>(1.0f));
    __syncthreads();
  }
  if (exists) {
    Sum sums[1][kCols / 2] = {};
    accumulate(sums, p, a, b, top);
    if (has_suspects<kSame<In, float>, false>(sums, p)) {
      Parked<Sum, kCols / 2> parked;
      recompute_suspects<In, false>(sums, p, batch, top, 0, {0, ceil_div(p.k, 16)}, parked);
    }
    Sum x[kCols / 2];
    take_scaled(x, sums[0], 0, Sum(p.alpha));
    finish_slab<In, Out>(x, p, batch, top, 0);
    for_each_in_slab<kCols / 2>(top, 0, [&](int i, int row, int col) {
      store_shared_if(row < p.m && col < p.n, d.at(row, col), convert<Out>(x[i]));
    });
  }
  __syncthreads();
  if (exists) d.store(args.d_bytes, team);
}
