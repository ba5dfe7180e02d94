// Adds the results of the parts of a long sum, in a fixed order, and finishes the product. See parts.cuh.
#include "arch/dependent_launch.cuh"
#include "products/product.cuh"
#include "tile/shuffle.cuh"

namespace trimat {

struct AddPartsArguments {
  const void* sums;  // contiguous: part, matrix, row, column
  Product product;
  int parts;
  int log_lanes;  // 2**log_lanes threads of a warp share an element
};

}  // namespace trimat

extern "C" __global__ void __launch_bounds__(256)
    trimat_add_parts(const __grid_constant__ trimat::AddPartsArguments args) {
  using namespace trimat;
  using Sum = Accumulator<Config::In>;
  using Total = Either<sizeof(Config::In) == 2, float, LongTotal<Sum, Config::kCompensated>>;
  const Product& p = args.product;
  const uint32 thread = blockIdx.x * blockDim.x + threadIdx.x, lanes = 1 << args.log_lanes;
  const uint32 element = thread >> args.log_lanes, lane = thread % lanes;
  const uint32 area = p.m * p.n, count = area * p.batch_count();
  const int row = element % area / p.n, col = element % p.n;
  wait_for_previous_kernel();
  let_next_kernel_start();

  Total total{};
  if (element < count && p.computes(row, col)) {
    const Sum* sums = static_cast<const Sum*>(args.sums) + element;
#pragma unroll 8
    for (int part = lane; part < args.parts; part += lanes)
      total = total + convert<Total>(sums[int64(part) * count]);
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    total = total + from_partner_lane(total, distance);
  if (element < count && lane == 0)
    Elements<Config::In, Config::Out, Sum>{p, BatchIndex::of(element / area, p.batch)}.store(row, col,
                                                                                             settled(total));
}
