// Where rows come from after a run of interchanges, with no serial walk through them.
#pragma once
#include "arch/numeric.cuh"

namespace trimat::solves::lu {

// Step k interchanges rows k and targets[k] >= k. The steps with one target are on one list of a hash table.
struct Interchanges {
  int *targets, *next, *heads;
  int buckets;  // a power of two

  // All threads of the block call it, and each brings the target of its own step. It takes three words of
  // shared memory for each bucket, and there are at least as many buckets as threads.
  static TRIMAT_INLINE Interchanges of(int* words, int buckets, int target) {
    const Interchanges made{words, words + buckets, words + 2 * buckets, buckets};
    const int step = threadIdx.x;
    for (int i = step; i < buckets; i += blockDim.x) made.heads[i] = -1;
    made.targets[step] = target;
    __syncthreads();
    if (target != step) made.next[step] = atomicExch(made.heads + (target & (buckets - 1)), step);
    __syncthreads();
    return made;
  }

  // The last step before `end` that displaces this row, or -1.
  TRIMAT_INLINE int last_to(int row, int end) const {
    int last = -1;
    for (int step = heads[row & (buckets - 1)]; step >= 0; step = next[step]) {
      if (targets[step] == row && step < end) last = max(last, step);
    }
    return last;
  }

  // Where the content of a row just before step `end` was just before step `first`. The row is at least
  // `end`.
  TRIMAT_INLINE int source(int row, int first, int end) const {
    for (int step; (step = last_to(row, end)) >= first;) row = end = step;
    return row;
  }
};

}  // namespace trimat::solves::lu
