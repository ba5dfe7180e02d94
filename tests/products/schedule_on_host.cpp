// Runs products/schedule.cuh on the CPU, for test_schedule.py.
#include <algorithm>
#define __device__
#define __forceinline__ inline
using std::max;
using std::min;
float __uint_as_float(unsigned), __double2float_rz(double), fminf(float, float), fmaxf(float, float);
float fmaf(float, float, float);
unsigned __float_as_uint(float);
#include "products/schedule.cuh"

// Writes each job as: batch (three numbers), row, col, columns, partial, first block, end block.
template <int kTileM, int kTileN, bool kTriangularB>
void list(const trimat::EngineArguments& args, int* out) {
  for (unsigned index = 0; index < args.schedule.jobs; ++index) {
    const trimat::Job job = args.schedule.job<kTileM, kTileN, kTriangularB>(args.product, index);
    const trimat::Range blocks =
        args.schedule.blocks<kTileM, kTileN, 64, kTriangularB, false>(args.product, job);
    for (int field : {int(job.batch.outer), int(job.batch.middle), int(job.batch.inner), job.row, job.col,
                      job.narrow ? kTileN / 2 : kTileN, job.partial, blocks.begin, blocks.end}) {
      *out++ = field;
    }
  }
}

extern "C" void jobs_64x64(const trimat::EngineArguments* args, bool triangular_b, int* out) {
  (triangular_b ? list<64, 64, true> : list<64, 64, false>)(*args, out);
}
extern "C" void jobs_128x256(const trimat::EngineArguments* args, bool triangular_b, int* out) {
  (triangular_b ? list<128, 256, true> : list<128, 256, false>)(*args, out);
}
extern "C" void jobs_256x128(const trimat::EngineArguments* args, bool triangular_b, int* out) {
  (triangular_b ? list<256, 128, true> : list<256, 128, false>)(*args, out);
}

// Writes each job of a packed symmetric result as: matrix, row, col, guest.
extern "C" void packed_128(const trimat::EngineArguments* args, int* out) {
  for (unsigned index = 0; index < args->schedule.jobs; ++index) {
    const trimat::Job job = args->schedule.packed<128>(args->product, index);
    for (int field : {int(job.batch.inner), job.row, job.col, job.guest}) *out++ = field;
  }
}

// Writes each square of a triangular result as: matrix, row, col.
extern "C" void squares_128(const trimat::EngineArguments* args, int* out) {
  for (unsigned index = 0; index < args->schedule.jobs; ++index) {
    const trimat::Job job = args->schedule.row_by_row<128>(args->product, index);
    for (int field : {int(job.batch.inner), job.row, job.col}) *out++ = field;
  }
}

extern "C" bool is_unmasked(const trimat::EngineArguments* args, int row, int block) {
  return trimat::unmasked_blocks<64>(args->product, row, 64).has(block);
}

extern "C" unsigned job_index(unsigned wave, unsigned worker, unsigned workers) {
  return trimat::Schedule::job_index(wave, worker, workers);
}
