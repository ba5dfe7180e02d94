// The elements that one 16-byte access moves.
#pragma once
#include "arch/shared_memory.cuh"

namespace trimat {

template <class T>
struct alignas(kVectorBytes) Vector {
  static constexpr int kLength = kVectorBytes / sizeof(T);
  T at[kLength];
};

}  // namespace trimat
