// What runtime.cpp does for a kernel. Every kernel includes this, so it includes nothing: the standard
// library's headers would take longer to compile than the kernel.
#pragma once

namespace host {

struct Index {
  unsigned x, y;
};

enum Element { kHalf, kBFloat16, kTf32, kDouble };

struct Launch {
  void (*kernel)(void** parameters);
  void** parameters;
  char* arena;  // holds the blocks' dynamic shared memory, within 32 bits of the kernel's static one
  unsigned blocks, threads, shared_bytes, cluster_blocks, resident;  // the last counts clusters
};
constexpr int kArenaBytes = 1 << 24;
int run(const Launch& launch);

// The running block's dynamic shared memory, and its address there.
extern char* memory;
constexpr int kFirstAddress = 1024;
#define HOST_SHARED(address) (host::memory + (int(address) - host::kFirstAddress))

// Fails the launch, and does not return.
void refuse();

// `line` is 0 where threads may come from any.
void sync_block(int line);
int count_in_block(bool vote);
void sync_warp();
void join_named_barrier(int index, int threads, bool waits);
unsigned long long shuffle(unsigned long long offer, int lane);
unsigned ballot(bool vote);
long long largest_in_warp(long long offer);
void sync_cluster();
void arrive_in_block(unsigned rank, unsigned barrier);
void store_in_block(unsigned rank, unsigned address, const void* from, int bytes, unsigned barrier);

// Words by which blocks signal to each other.
void poll();
void poll_sometimes();
void signal(bool releases);

// `from` is null for zeros.
void copy_async(void* to, const void* from, int bytes);
void commit_copies();
void wait_for_copies(int pending);

void move_matrices(unsigned address, unsigned* words, bool transposed, bool stores);
// `depth` is the instruction's k.
void mma(Element element, int depth, void* d, const void* a, const void* b);

void init_barrier(unsigned address, int arrivals);
void count_at_barrier(unsigned address, int arrivals, int bytes);
bool is_complete(unsigned address, unsigned parity);
void wait_at_barrier(unsigned address, unsigned parity);

struct Box {
  const void* map;
  unsigned shared;
  long long corner[5];
};
void load_box(const Box& box, unsigned barrier);
void multicast_box(const Box& box, unsigned barrier, unsigned ranks);
void store_box(const Box& box);
void commit_stores();
void wait_for_stores(int pending);

struct SharedOperand {
  unsigned address, panel_bytes;
  bool is_k_major;
};
struct Wgmma {
  Element element;
  int cols, sign;
  bool accumulates;
  float* d;
  const unsigned* fragment;  // of a, or null if `a` is in shared memory
  SharedOperand a, b;
};
void wgmma(const Wgmma& product);
void commit_wgmma();
void wait_for_wgmma(int pending);

float widen_half(unsigned short bits);
unsigned short round_half(float x);
unsigned short round_bfloat16(float x);
unsigned round_tf32(float x);
float truncate(double x);

}  // namespace host

extern host::Index threadIdx, blockIdx, blockDim, gridDim;
