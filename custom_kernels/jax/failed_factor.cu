// Fills the triangle of each factor that has failed with NaN, as JAX does. The others cost one load a column.
#include "arch/dependent_launch.cuh"
#include "arch/numeric.cuh"

namespace trimat {

struct FailedFactor {
  void* factors;  // contiguous and row-major
  const int* info;
  int64 columns;  // of all matrices
  int n;
  int words;  // of 16 bits, in an entry
  int upper;
};

extern "C" __global__ void __launch_bounds__(256)
    trimat_solve_failed_factor(const __grid_constant__ FailedFactor p) {
  wait_for_previous_kernel();
  const int64 index = int64(blockIdx.x) * blockDim.x + threadIdx.x, matrix = index / p.n;
  if (index >= p.columns || p.info[matrix] == 0) return;
  const int col = index - matrix * p.n, end = p.upper ? col + 1 : p.n;
  for (int row = p.upper ? 0 : col; row < end; ++row) {
    uint16* entry = static_cast<uint16*>(p.factors) + ((matrix * p.n + row) * p.n + col) * p.words;
    for (int word = 0; word < p.words; ++word) entry[word] = 0x7FFF;  // NaN in every type
  }
}

}  // namespace trimat
