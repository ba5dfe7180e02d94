// How the blocks of a cluster pass values to each other, through distributed shared memory.
#pragma once
#include "arch/sm90.cuh"

namespace trimat::sm90 {

// Stores at this address in another block of the cluster, or in this one, and counts the bytes at its `done`.
template <class T>
TRIMAT_INLINE void store_in_block(uint32 rank, uint32 address, T x, uint32 done) {
  uint32 there, barrier;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address), "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(barrier) : "r"(done), "r"(rank));
  uint32 words[4];
  static_assert(sizeof(x) == 4 || sizeof(x) == 8 || sizeof(x) == 16);
  memcpy(words, &x, sizeof(x));
#define TRIMAT_STORE(type, values, ...)                                                       \
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes." type " [%0], " values \
               ", [%1];" ::"r"(there),                                                        \
               "r"(barrier), __VA_ARGS__                                                      \
               : "memory")
  if constexpr (sizeof(x) == 4) TRIMAT_STORE("b32", "%2", "r"(words[0]));
  if constexpr (sizeof(x) == 8) TRIMAT_STORE("v2.b32", "{%2, %3}", "r"(words[0]), "r"(words[1]));
  if constexpr (sizeof(x) == 16)
    TRIMAT_STORE("v4.b32", "{%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
#undef TRIMAT_STORE
}

// Rounds of messages, with no fence and no cluster barrier. In each round, every block sends something to
// every block, and does so only after all its threads have read the last round's. No block can then be more
// than one round ahead, so two inboxes, taken in turn, are enough.
struct AllToAll {
  uint32 barriers, round = 0;

  // All threads of the cluster call it. `words` are two in shared memory.
  static TRIMAT_INLINE AllToAll start(uint64* words) {
    const uint32 barriers = shared_address(words);
    if (threadIdx.x < 2) Barrier{barriers + 8 * threadIdx.x}.init(1), publish_barrier_inits();
    __syncthreads();
    sync_cluster();
    return {barriers};
  }

  TRIMAT_INLINE int inbox() const { return round % 2; }

  template <class T>
  TRIMAT_INLINE void send(uint32 rank, T& slot, T value) const {
    store_in_block(rank, shared_address(&slot), value, barriers + 8 * inbox());
  }

  // Ends the round once this block has got so many bytes. All its threads call it.
  TRIMAT_INLINE void receive(int bytes) {
    const Barrier arrived{barriers + 8 * inbox()};
    if (threadIdx.x == 0) arrived.arrive_expecting(bytes);
    arrived.wait(round++ / 2 % 2);
  }
};

}  // namespace trimat::sm90
