// The second launch of split-K: adds the partial sums in a fixed order, and runs the epilogue.
#include "arch/compensated.cuh"
#include "arch/dependent_launch.cuh"
#include "products/epilogue.cuh"

namespace trimat {

using Sum = Accumulator<Config::In>;
using Total = Either<sizeof(Config::In) == 2, float, LongTotal<Sum, Config::kCompensated>>;
constexpr int kThreads = 256;

struct ReduceArguments {
  EngineArguments engine;
  int log_sharers;  // 2**log_sharers threads of a block share the splits of an item
};

// An item of an engine's tile is a lane's share of 16 rows by 8 columns.
template <int kTileM, int kTileN>
struct Summands {
  using Buffer = PartialTiles<Sum, kTileM, kTileN>;
  using Value = typename Buffer::Piece;
  // With few splits the blocks are many, and fewer registers let them all run at once.
  static constexpr int kCount = 4, kInFlight = Config::kFewSplits ? 4 : 32 / sizeof(Sum), kMostSharers = 8;
  const EngineArguments& args;
  const Value* first = nullptr;  // of its partial sums
  bool is_stored = false;
  uint32 stride = Buffer::kPerTile;
  BatchIndex batch;
  int row, col;

  TRIMAT_INLINE Summands(const EngineArguments& args, uint32 item) : args(args) {
    const Schedule& schedule = args.schedule;
    const uint32 first_job = schedule.whole_tiles + item / stride * schedule.splits,
                 piece = item % stride / 32;
    if (first_job >= schedule.jobs) return;
    const Job job = schedule.job<kTileM, kTileN, Config::kTriangularB>(args.product, first_job);
    batch = job.batch, row = job.row + piece / (kTileN / 8) * 16, col = job.col + piece % (kTileN / 8) * 8;
    is_stored = args.product.stored().touches(row, col, 16, 8);
    if (is_stored) first = Buffer::at(args, job.partial, row, col);
  }

  TRIMAT_INLINE void store(const Total (&total)[kCount]) const {
    Sum x[kCount];
    for (int i = 0; i < kCount; ++i)
      x[i] = Sum(decltype(settled(total[i]))(args.product.alpha) * settled(total[i]));
    finish_slab<Config::In, Config::Out>(x, args.product, batch, row, col);
    store_slab<Config::Out>(x, args, batch, row, col);
  }
};

// Without tiles, each split has stored a whole contiguous result, and an item is an element.
template <>
struct Summands<0, 0> {
  struct Value {
    Sum x[1];
  };
  static constexpr int kCount = 1, kInFlight = 8, kMostSharers = 32;
  const Product& p;
  uint32 item, area = p.m * p.n, stride = area * p.batch_count();
  int row = item % area / p.n, col = item % p.n;
  bool is_stored = item < stride;
  const Value* first = nullptr;

  TRIMAT_INLINE Summands(const EngineArguments& args, uint32 item) : p(args.product), item(item) {
    if (is_stored && p.computes(row, col)) first = static_cast<const Value*>(args.partial_sums) + item;
  }

  TRIMAT_INLINE void store(const Total (&total)[kCount]) const {
    const Elements<Config::In, Config::Out, Sum> matrix{p, BatchIndex::of(item / area, p.batch)};
    matrix.store(row, col, settled(total[0]));
  }
};

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(trimat::kThreads)
    trimat_split_k_reduce(const __grid_constant__ trimat::ReduceArguments args) {
  using namespace trimat;
  using Item = Summands<Config::kTileM, Config::kTileN>;
  const int log_sharers = Config::kFewSplits ? 0 : args.log_sharers;
  const uint32 sharers = 1 << log_sharers, width = kThreads >> log_sharers;
  const uint32 splits = args.engine.schedule.splits, sharer = threadIdx.x * sharers / kThreads;
  const Item item(args.engine, blockIdx.x * width + (threadIdx.x & (width - 1)));
  wait_for_previous_kernel();
  let_next_kernel_start();

  Total total[Item::kCount] = {};
#pragma unroll 1
  for (uint32 split = sharer; item.first && split < splits; split += Item::kInFlight * sharers) {
    Item::Value values[Item::kInFlight];
#pragma unroll
    for (int j = 0; j < Item::kInFlight; ++j) {
      if (split + j * sharers < splits) values[j] = item.first[uint64(split + j * sharers) * item.stride];
    }
#pragma unroll
    for (int j = 0; j < Item::kInFlight && split + j * sharers < splits; ++j) {
      for (int i = 0; i < Item::kCount; ++i) total[i] = total[i] + convert<Total>(values[j].x[i]);
    }
  }
  if (sharers > 1) {
    __shared__ Total totals[Item::kCount][kThreads];
    for (int i = 0; i < Item::kCount; ++i) totals[i][threadIdx.x] = total[i];
    __syncthreads();
    if (sharer > 0) return;
#pragma unroll
    for (uint32 other = 1; other < Item::kMostSharers; ++other) {
      for (int i = 0; i < Item::kCount && other < sharers; ++i)
        total[i] = total[i] + totals[i][threadIdx.x + other * width];
    }
  }
  if (item.is_stored) item.store(total);
}
