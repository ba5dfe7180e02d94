// Hands a tile from one job's registers to the next one's, in well under half the time of a store, a fence, a
// flag and a load.
//
// As in NCCL's LL protocol, every word carries a flag beside its data, so it tells by itself that it has
// arrived. Flags count up along a critical path, and a slot holds the last two. A thread sends only once it
// has received the flag before its own, whose sender had by then read what is overwritten.
#pragma once
#include "arch/signals.cuh"
#include "solves/block.cuh"

namespace trimat::solves {

template <class T>
struct Handoff {
  static constexpr int kTileThreads = Block<T>::kTileThreads;
  static constexpr int kPairs = sizeof(Block<T>) / 8;  // of words, with four bytes of a block in each

  uint64* words;  // the thread's first, or null if there is no slot
  uint32 flag;

  static TRIMAT_INLINE Handoff of(void* slots, uint32 path, uint32 flag) {
    const uint32 first = path * 2 * 8 * kPairs * kTileThreads + Block<T>::tile_thread();
    return {slots ? static_cast<uint64*>(slots) + 2 * first : nullptr, flag};
  }
  TRIMAT_INLINE Handoff earlier(int flags) const { return {words, flag - flags}; }
  TRIMAT_INLINE Handoff only_if(bool wanted) const { return {wanted ? words : nullptr, flag}; }
  TRIMAT_INLINE explicit operator bool() const { return words; }

  TRIMAT_INLINE void send(int index, const Block<T>& block) const {
    uint32 bits[kPairs][2];
    memcpy(bits, &block, sizeof(block));
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      store_two_relaxed_if(words, pair(index, i), uint64(flag) << 32 | bits[i][0],
                           uint64(flag) << 32 | bits[i][1]);
  }

  // Waits for kCount blocks from `first` on, and gives each to `take(j, block)`, counting from 0.
  template <int kCount, class Take>
  TRIMAT_INLINE void receive(int first, Take take) const {
    uint64 seen[kCount][kPairs][2];
    for (uint32 others = 1; others;) {
      others = 0;
#pragma unroll
      for (int i = 0; i < kCount * kPairs; ++i) {
        uint64(&two)[2] = seen[i / kPairs][i % kPairs];
        load_two_relaxed(pair(first, i), two[0], two[1]);
        others |= (uint32(two[0] >> 32) ^ flag) | (uint32(two[1] >> 32) ^ flag);
      }
    }
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      uint32 bits[kPairs][2];
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) bits[i / 2][i % 2] = seen[j][i / 2][i % 2];
      Block<T> block;
      memcpy(&block, bits, sizeof(block));
      take(j, block);
    }
  }

 private:
  TRIMAT_INLINE uint64* pair(int block, int i) const {
    return words + ((flag % 2 * 8 + block) * kPairs + i) * 2 * kTileThreads;
  }
};

}  // namespace trimat::solves
