// Ampere's asynchronous copy, for single elements at any stride.
#pragma once
#include "arch/sm80.cuh"

namespace trimat::sm80 {

// An element that is not wanted is not read, and arrives as zero.
template <class T>
TRIMAT_INLINE void copy_element_async(bool wanted, T* shared, const T* global) {
  if constexpr (sizeof(T) == kVectorBytes)
    return copy_async(shared_address(shared), global, wanted ? kVectorBytes : 0);
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared)), "l"(global),
                 "n"(int(sizeof(T))), "r"(wanted ? int(sizeof(T)) : 0)
                 : "memory");
}

// The same for 16 aligned bytes.
template <class T>
TRIMAT_INLINE void copy_vector_async(bool wanted, T* shared, const T* global) {
  copy_async(shared_address(shared), global, wanted ? kVectorBytes : 0);
}

}  // namespace trimat::sm80
