// Programmatic dependent launch (PDL): from Hopper on, a kernel may set itself up while the one before it in
// the stream ends.
#pragma once
#include "arch/numeric.cuh"

namespace trimat {

// Must come before the first access to global memory, in every thread that makes one.
TRIMAT_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// This may come before the wait, since L2 sees all that is written later.
TRIMAT_INLINE void prefetch_sector(const void* global) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
#endif
}

// The next kernel still waits, as above, for this one's results. Calling this while the card is partly
// taken makes the next kernel's blocks crowd onto the free SMs.
TRIMAT_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace trimat
