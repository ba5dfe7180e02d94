// Dataflow within one kernel: jobs wait for the jobs whose results they need, with no grid-wide barrier.
//
// A job depends only on jobs with lower tickets, and a block draws its ticket once it runs. So whatever it
// waits for has started, and the kernel ends however few blocks the card runs at a time.
#pragma once
#include "arch/signals.cuh"

namespace trimat {

struct Dataflow {
  static constexpr int kSharedBytes = 16;
  uint32* words;  // the next ticket, and then a count of finished jobs for each sequence
  uint32* slot;   // in shared memory

  // All threads of the block call each of these.
  TRIMAT_INLINE uint32 ticket() const {
    return words ? from_first_thread([&] { return atomicAdd(words, 1u); }) : blockIdx.x;
  }

  // Waits until both sequences have got beyond `count` jobs, and says how far the slower one is.
  TRIMAT_INLINE int wait_beyond(int count, uint32 sequence, uint32 other) const {
    return from_first_thread([&] { return wait_alone(count, sequence, other); });
  }

  // The same by two threads, whose loads overlap.
  TRIMAT_INLINE int wait_for_both(int count, uint32 sequence, uint32 other) const {
    const uint32 own = threadIdx.x ? other : sequence;
    if (threadIdx.x % 32 == 0 && threadIdx.x < 64) slot[threadIdx.x / 32] = wait_alone(count, own, own);
    __syncthreads();
    const uint32 reached = min(slot[0], slot[1]);
    __syncthreads();
    return reached;
  }

  TRIMAT_INLINE void publish(int count, uint32 sequence) const {
    __syncthreads();
    if (threadIdx.x == 0) store_release(words + 1 + sequence, count);
  }

  // `wait_beyond` for one thread, which may call it by itself.
  TRIMAT_INLINE uint32 wait_alone(int count, uint32 sequence, uint32 other) const {
    uint32 reached;
    do {
      reached = load_acquire(words + 1 + sequence);
      if (other != sequence) reached = min(reached, load_acquire(words + 1 + other));
    } while (reached <= count);
    return reached;
  }

 private:
  template <class Find>
  TRIMAT_INLINE uint32 from_first_thread(Find find) const {
    if (threadIdx.x == 0) *slot = find();
    __syncthreads();
    const uint32 value = *slot;
    __syncthreads();
    return value;
  }
};

}  // namespace trimat
