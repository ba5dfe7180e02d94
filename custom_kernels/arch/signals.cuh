// How the running warps and blocks of one kernel hand work on to each other.
#pragma once
#include "arch/numeric.cuh"

namespace trimat {

// The block's barrier, for warps that come to it by different instructions. __syncthreads is undefined there.
TRIMAT_INLINE void sync_from_anywhere() { asm volatile("barrier.sync 0;" ::: "memory"); }

// What the writer's block stored before its last barrier is visible after the reader's next barrier.
TRIMAT_INLINE void store_release(uint32* word, uint32 value) {
  asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}
TRIMAT_INLINE void count_release(uint32* word) {
  asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(word) : "memory");
}
TRIMAT_INLINE uint32 load_acquire(const uint32* word) {
  uint32 value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

// Between two looks at a word, for a thread that is in no hurry.
TRIMAT_INLINE void sleep_nanoseconds(uint32 time) { asm volatile("nanosleep.u32 %0;" ::"r"(time)); }

// These order nothing else, but move all eight bytes at once.
TRIMAT_INLINE void store_relaxed(uint64* word, uint64 value) {
  asm volatile("st.relaxed.gpu.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
TRIMAT_INLINE uint64 load_relaxed(const uint64* word) {
  uint64 value;
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

// The same for two neighbours, each of which is moved by itself.
TRIMAT_INLINE void store_two_relaxed_if(bool wanted, uint64* words, uint64 first, uint64 second) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.relaxed.gpu.global.v2.u64 [%1], {%2, %3};\n}" ::"r"(
          int(wanted)),
      "l"(words), "l"(first), "l"(second));
}
TRIMAT_INLINE void load_two_relaxed(const uint64* words, uint64& first, uint64& second) {
  asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second)
               : "l"(words)
               : "memory");
}

// Sixteen bytes, of which each element is moved by itself.
template <class T>
TRIMAT_INLINE void load_vector_relaxed(const T* at, T* x) {
  if constexpr (kSame<T, float>) {
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
                 : "l"(at)
                 : "memory");
  } else {
    asm volatile("ld.relaxed.gpu.global.v2.f64 {%0, %1}, [%2];"
                 : "=d"(x[0]), "=d"(x[1])
                 : "l"(at)
                 : "memory");
  }
}
template <class T>
TRIMAT_INLINE void store_vector_relaxed_if(bool wanted, T* at, const T* x) {
  if constexpr (kSame<T, float>) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.relaxed.gpu.global.v4.f32 [%1], {%2, %3, %4, %5};\n}" ::
            "r"(int(wanted)),
        "l"(at), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  } else {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.relaxed.gpu.global.v2.f64 [%1], {%2, %3};\n}" ::"r"(
            int(wanted)),
        "l"(at), "d"(x[0]), "d"(x[1]));
  }
}

// One word or some pairs, under a predicate. Words that are not wanted stay as they are.
template <int kCount>
TRIMAT_INLINE void store_relaxed_if(bool wanted, uint64* at, const uint64 (&words)[kCount]) {
  if constexpr (kCount % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) store_two_relaxed_if(wanted, at + i, words[i], words[i + 1]);
  } else {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.relaxed.gpu.global.u64 [%1], %2;\n}" ::"r"(
                     int(wanted)),
                 "l"(at), "l"(words[0]));
  }
}
template <int kCount>
TRIMAT_INLINE void load_relaxed_if(bool wanted, const uint64* at, uint64 (&words)[kCount]) {
  if constexpr (kCount % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      asm volatile(
          "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%3];\n}"
          : "+l"(words[i]), "+l"(words[i + 1])
          : "r"(int(wanted)), "l"(at + i));
  } else {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p ld.relaxed.gpu.global.u64 %0, [%2];\n}"
                 : "+l"(words[0])
                 : "r"(int(wanted)), "l"(at));
  }
}

}  // namespace trimat
