// A warp's product of kRows x kCols over 32 bytes of k, in any of the four dtypes.
#pragma once
#include "arch/sm80.cuh"

namespace trimat::sm80 {

// k3xTF32 asks for float32 accuracy from TF32 tensor cores.
template <class In, bool k3xTF32, int kRows, int kCols>
struct Step {
  using Sum = Accumulator<In>;
  using Register = Either<sizeof(In) == 8, double, uint32>;
  static constexpr int kRegisters = 16 / sizeof(Register);

  // A fragment as the tensor cores get it. `low` is what `high` leaves out.
  template <int kCount>
  struct Factor {
    Register high[kCount], low[kCount];

    TRIMAT_INLINE void set(const Register (&x)[kCount]) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if constexpr (k3xTF32) {
          decompose_rounded(__uint_as_float(x[i]), high[i], low[i]);
        } else if constexpr (kSame<In, float>) {
          high[i] = round_tf32(__uint_as_float(x[i]));
        } else {
          high[i] = x[i];
        }
      }
    }
  };
  using Slab = Factor<kRegisters>;

  Register a[kRows / 16][kRegisters], b[kCols / 8][kRegisters / 2];

  // `slabs` are those of `a`, where they have been set for several `b`.
  TRIMAT_INLINE void add_to(Sum (&sums)[kRows / 16][kCols / 2], const Slab* slabs = nullptr) const {
    Factor<kRegisters / 2> columns[kCols / 8];
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) columns[j].set(b[j]);
#pragma unroll
    for (int slab = 0; slab < kRows / 16; ++slab) {
      Slab rows;
      slabs ? void(rows = slabs[slab]) : rows.set(a[slab]);
#pragma unroll
      for (int turn = 0; turn < kCols / 8; ++turn) {
        const int j = slab % 2 ? kCols / 8 - 1 - turn : turn;  // back and forth, to reuse a register of b
        auto& sum = reinterpret_cast<Sum(&)[4]>(sums[slab][4 * j]);
        if constexpr (k3xTF32) {
          // Tensor cores truncate as they accumulate, so they get one step, small terms first.
          Sum product[4] = {};
          mma<In>(product, rows.low, columns[j].high);
          mma<In>(product, rows.high, columns[j].low);
          mma<In>(product, rows.high, columns[j].high);
          for (int i = 0; i < 4; ++i) sum[i] = fmaf(product[i], kUnscale, sum[i]);
        } else {
          mma<In>(sum, rows.high, columns[j].high);
        }
      }
    }
  }
};

}  // namespace trimat::sm80
