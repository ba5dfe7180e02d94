// Hopper's barriers, tensor copies and cluster operations. CuTe wraps them too, but including it
// would triple the time of a first call.
#pragma once
#include "arch/shared_memory.cuh"

namespace trimat::sm90 {

[[maybe_unused]] constexpr int kWarpgroup = 128;

// Always of five dimensions: along a line, across lines, then the batch from inner to outer.
struct alignas(64) TensorMap {
  char opaque[128];
};

// The last three coordinates of a box.
struct MapIndex {
  uint32 outer, middle, inner;
};

// An mbarrier in shared memory.
struct Barrier {
  uint32 address;

  TRIMAT_INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  TRIMAT_INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  TRIMAT_INLINE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  TRIMAT_INLINE void arrive_in_block(uint32 cluster_rank) const {
    asm volatile(
        "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(address),
        "r"(cluster_rank)
        : "memory");
  }
  // The phase will not complete before this thread's earlier copy_vector_if have.
  TRIMAT_INLINE void await_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  // Whether `wait` would return at once. The answer takes a while, so ask early.
  TRIMAT_INLINE bool is_complete(uint32 parity) const {
    uint32 done;
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
        : "=r"(done)
        : "r"(address), "r"(parity)
        : "memory");
    return done;
  }
  // Returns once the phase of this parity is complete. A fresh barrier counts parity 1 as complete.
  TRIMAT_INLINE void wait(uint32 parity) const {
    asm volatile(
        "{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

TRIMAT_INLINE void publish_barrier_inits() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders this thread's ordinary shared-memory accesses before later ones by wgmma or TMA.
TRIMAT_INLINE void publish_to_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barrier 0 is __syncthreads's. Warps may come from different instructions, for which bar.sync is undefined.
TRIMAT_INLINE void sync_threads(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts towards the same barrier, and does not wait.
template <int kThreads>
TRIMAT_INLINE void arrive_at(int barrier) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

TRIMAT_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// True in one lane of a converged warp, always the same one.
TRIMAT_INLINE bool elect_one() {
  uint32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

template <int kCount>
TRIMAT_INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
TRIMAT_INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

TRIMAT_INLINE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

TRIMAT_INLINE void load_box(uint32 shared, const TensorMap& map, int along, int line, MapIndex batch,
                            Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared),
      "l"(&map), "r"(done.address), "r"(along), "r"(line), "r"(batch.inner), "r"(batch.middle),
      "r"(batch.outer)
      : "memory");
}

// Contiguous bytes. Both addresses and the count are multiples of 16.
TRIMAT_INLINE void load_bytes(uint32 shared, const void* global, int bytes, Barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared),
      "l"(global), "r"(bytes), "r"(done.address)
      : "memory");
}

TRIMAT_INLINE void prefetch_box(const TensorMap& map, int along, int line, MapIndex batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(along), "r"(line), "r"(batch.inner), "r"(batch.middle), "r"(batch.outer)
               : "memory");
}

// For data that is read once: L2 evicts it first.
TRIMAT_INLINE void stream_box(uint32 shared, const TensorMap& map, int along, int line, MapIndex batch,
                              Barrier done) {
  uint64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared),
      "l"(&map), "r"(done.address), "r"(along), "r"(line), "r"(batch.inner), "r"(batch.middle),
      "r"(batch.outer), "l"(policy)
      : "memory");
}

// The box lands at the same address, and signals the same barrier, in each block whose bit is set in `ranks`.
TRIMAT_INLINE void multicast_box(uint32 shared, const TensorMap& map, int along, int line, MapIndex batch,
                                 Barrier done, uint16 ranks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared),
      "l"(&map), "r"(done.address), "r"(along), "r"(line), "r"(batch.inner), "r"(batch.middle),
      "r"(batch.outer), "h"(ranks)
      : "memory");
}

// Copies `bytes` (0 to 16) and fills the rest of the 16 with zeros. It fetches no neighbouring sectors.
TRIMAT_INLINE void copy_vector_if(bool wanted, uint32 shared, const void* global, int bytes) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\n@p cp.async.cg.shared.global [%0], [%1], 16, %2;\n}" ::"r"(
          shared),
      "l"(global), "r"(bytes), "r"(int(wanted))
      : "memory");
}

TRIMAT_INLINE void store_box(uint32 shared, const TensorMap& map, int along, int line, MapIndex batch) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
      "r"(shared), "r"(along), "r"(line), "r"(batch.inner), "r"(batch.middle), "r"(batch.outer)
      : "memory");
}
// The same. If the box `streams`, L2 evicts it first.
TRIMAT_INLINE void store_box(uint32 shared, const TensorMap& map, int along, int line, MapIndex batch,
                             bool streams) {
  constexpr uint64 kEvictFirst = 0x12f0ULL << 48,
                   kEvictNormal = 0x1000ULL << 48;  // as createpolicy makes them
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%2, %3, %4, %5, %6}], [%1], %7;" ::"l"(&map),
      "r"(shared), "r"(along), "r"(line), "r"(batch.inner), "r"(batch.middle), "r"(batch.outer),
      "l"(streams ? kEvictFirst : kEvictNormal)
      : "memory");
}
TRIMAT_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's last kPending groups of stores have read their shared memory.
template <int kPending>
TRIMAT_INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The inverse of load_matrices.
template <bool kTransposed>
TRIMAT_INLINE void store_matrices(uint32 address, uint32 x, uint32 y, uint32 z, uint32 w) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x),
                 "r"(y), "r"(z), "r"(w)
                 : "memory");
  }
}

// Rounds a lane's share of 16 x 16 results to a 16-bit type, and stores it.
template <class Out, bool kTransposed>
TRIMAT_INLINE void store_eight(uint32 address, const float* x) {
  store_matrices<kTransposed>(address, pack_pair<Out>(x[0], x[1]), pack_pair<Out>(x[2], x[3]),
                              pack_pair<Out>(x[4], x[5]), pack_pair<Out>(x[6], x[7]));
}

// As sm80::mma in float64, over 8 of k.
TRIMAT_INLINE void mma(double* d, const double (&a)[4], const double (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}

// The same over 16. The sums pass through the registers less often, which saves power.
TRIMAT_INLINE void mma(double* d, const double (&a)[8], const double (&b)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7, %8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(a[4]), "d"(a[5]), "d"(a[6]), "d"(a[7]), "d"(b[0]),
        "d"(b[1]), "d"(b[2]), "d"(b[3]));
}

}  // namespace trimat::sm90
