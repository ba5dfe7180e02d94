// Threads, warps and blocks, and the order in which they run.
//
// The order is as unkind as the card's may be. A warp runs alone from one barrier to the next, and so does a
// lane within it. Of blocks that run together, the newest goes first. Memory is always in order, so a missing
// fence does not show.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "runtime.h"

host::Index threadIdx, blockIdx, blockDim, gridDim;

namespace host {

char* memory;

namespace {

enum Outcome { kFinished, kDeadlock, kSharedMemoryOverrun, kDivergentBarrier, kRefused };
constexpr int kGuardBytes = 4096, kStackBytes = 1 << 17, kPoison = 0xff;

bool progressed;  // whether anything happened that a waiting thread might notice
bool released;    // whether a block has told others to go on, so that they get the next turn
bool refused;
bool diverged;  // whether threads have come to one barrier from lines that must be the same

struct Barrier {
  int members = 0, arrived = 0, line = 0;
  unsigned openings = 0;

  void open_if_full() {
    if (arrived == members) arrived = 0, ++openings, progressed = true;
  }
};

// Asynchronous work, in groups. It is done as late as it may be.
template <class Work>
struct Queue {
  std::vector<Work> waiting;
  std::vector<unsigned> group_sizes;
  unsigned uncommitted = 0;

  void add(const Work& work) { waiting.push_back(work), ++uncommitted; }
  void commit() { group_sizes.push_back(std::exchange(uncommitted, 0)); }
  void clear() { waiting.clear(), group_sizes.clear(), uncommitted = 0; }
  void finish_all_but(unsigned pending, void (*finish)(const Work&)) {
    unsigned count = 0;
    for (; group_sizes.size() > pending; group_sizes.erase(group_sizes.begin())) count += group_sizes[0];
    for (unsigned i = 0; i < count; ++i) finish(waiting[i]);
    waiting.erase(waiting.begin(), waiting.begin() + count);
  }
};

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

// A warp's 16 rows of a wgmma.
struct WarpProduct {
  Wgmma product;
  float* d[32];
  float rows[16][16];  // of a, if it is in registers
};

// A thread serves one kernel after another, since making its stack costs more than most kernels' work.
struct Thread {
  void* resume[5];
  bool started = false, done;
  const Barrier* awaited;
  unsigned openings, exchanges, looks, cluster_syncs;
  Queue<Copy> copies;
  Queue<Box> stores;
};

struct Warp {
  Barrier barrier;
  unsigned long long offers[2][32];  // two sets, so that an exchange takes one barrier
  const void* operands[32];
  Queue<WarpProduct> products;
};

struct Block {
  unsigned index;
  char* shared;
  Barrier barrier, named_barriers[16];
  int votes;
  unsigned cluster_arrivals;  // of its running threads, at any of its cluster's barriers so far
  Thread threads[1024];
  Warp warps[32];
};

const Launch* launch;
Block* block;
std::vector<Block*> running;
void* scheduler[5];

Thread& self() { return block->threads[threadIdx.x]; }
Warp& own_warp() { return block->warps[threadIdx.x / 32]; }

// Null once it has ended.
Block* block_of_cluster(unsigned rank) {
  const unsigned index = block->index / launch->cluster_blocks * launch->cluster_blocks + rank;
  const auto found = std::ranges::find(running, index, &Block::index);
  return rank < launch->cluster_blocks && found != running.end() ? *found : nullptr;
}

// swapcontext would make a system call.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void yield() {
  if (!__builtin_setjmp(self().resume)) jump(scheduler);
}

void wait_at(Barrier& barrier, int line = 0) {
  diverged |= std::exchange(barrier.line, line) != line && barrier.arrived;
  self().awaited = &barrier, self().openings = barrier.openings;
  ++barrier.arrived, barrier.open_if_full();
  yield();
}

// An instruction of the whole warp. The last lane to come carries it out, on the operands of all.
template <class Operands, class Instruction>
void as_warp(const Operands& own, Instruction instruction) {
  Warp& warp = own_warp();
  warp.operands[threadIdx.x % 32] = &own;
  if (warp.barrier.arrived == 31) instruction(reinterpret_cast<const Operands* const*>(warp.operands));
  wait_at(warp.barrier);
}

const unsigned long long* exchange(unsigned long long offer) {
  auto& offers = own_warp().offers[self().exchanges++ % 2];
  offers[threadIdx.x % 32] = offer;
  wait_at(own_warp().barrier);
  return offers;
}

void serve() {
  while (true) {
    launch->kernel(launch->parameters);
    self().done = progressed = true, block->cluster_arrivals -= self().cluster_syncs;
    for (Barrier* barrier : {&block->barrier, &own_warp().barrier})
      --barrier->members, barrier->open_if_full();
    yield();
  }
}

[[gnu::noipa]] void start(Thread& thread) {
  thread.started = true;
  static unsigned count;  // stacks at equal offsets would fight for the same sets of the cache
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {new char[kStackBytes], 0, kStackBytes - ++count % 64 * 64};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

// Runs a warp up to a barrier of the block, or until it waits for a word.
[[gnu::noipa]] void advance(int warp) {
  static unsigned before, end;  // which no jump disturbs
  end = std::min(32u * warp + 32, blockDim.x);
  do {
    before = block->warps[(end - 1) / 32].barrier.openings;
    for (threadIdx.x = (end - 1) / 32 * 32; threadIdx.x < end; ++threadIdx.x) {
      Thread& thread = self();
      if (thread.done || (thread.awaited && thread.awaited->openings == thread.openings)) continue;
      if (!__builtin_setjmp(scheduler)) self().started ? jump(self().resume) : start(self());
    }
  } while (before != block->warps[(end - 1) / 32].barrier.openings);
}

// Says whether any warp got further.
bool sweep(Block* chosen) {
  block = chosen, blockIdx.x = chosen->index, memory = chosen->shared, progressed = released = false;
  const int warps = (blockDim.x + 31) / 32;
  for (int turn = 0; turn < warps && !std::exchange(released, false); ++turn)
    advance(chosen->index % 2 ? turn : warps - 1 - turn);
  return progressed;
}

void prepare(Block& fresh, unsigned index) {
  fresh.index = index, fresh.barrier = {int(blockDim.x)}, fresh.cluster_arrivals = 0;
  std::memset(fresh.shared, kPoison, launch->shared_bytes + kGuardBytes);
  for (Barrier& barrier : fresh.named_barriers) barrier = {};
  for (Warp& warp : fresh.warps) warp.barrier = {}, warp.products.clear();
  for (unsigned i = 0; i < blockDim.x; ++i) {
    Thread& thread = fresh.threads[i];
    thread.done = false, thread.awaited = nullptr, thread.exchanges = thread.looks = thread.cluster_syncs = 0;
    thread.copies.clear(), thread.stores.clear();
    ++fresh.warps[i / 32].barrier.members;
  }
}

bool has_overrun(const Block& ended) {
  const char* guard = ended.shared + launch->shared_bytes;
  return guard[0] != char(kPoison) || std::memcmp(guard, guard + 1, kGuardBytes - 1);
}

}  // namespace

int run(const Launch& given) {
  static std::vector<Block*>
      spare;  // a launch that fails leaves its blocks out: their threads are not at rest
  running.clear();
  launch = &given, gridDim.x = given.blocks, blockDim.x = given.threads, diverged = refused = false;
  const unsigned room = (given.shared_bytes + kGuardBytes + 1023) / 1024 * 1024;
  const unsigned resident = given.resident * given.cluster_blocks;
  if (resident * room > kArenaBytes) __builtin_trap();
  std::vector<char*> places;
  for (unsigned i = resident; i--;) places.push_back(given.arena + i * room);
  for (unsigned unstarted = given.blocks, idle = 0; unstarted || !running.empty();) {
    if (unstarted && places.size() >= given.cluster_blocks) {
      for (unsigned i = 0; i < given.cluster_blocks; ++i) {
        if (spare.empty()) spare.push_back(new Block);
        running.push_back(spare.back()), spare.pop_back();
        running.back()->shared = places.back(), places.pop_back();
        prepare(*running.back(), --unstarted);
      }
      sweep(running.back()), idle = 0;
      continue;
    }
    bool moved = false;
    for (int i = running.size(); i-- && !moved;) moved = sweep(running[i]);
    idle = moved ? 0 : idle + 1;
    if (idle > 80) return refused ? kRefused : kDeadlock;  // a thread takes many sweeps to poll all its words
    for (int i = running.size(); i--;) {
      if (running[i]->barrier.members) continue;
      if (has_overrun(*running[i])) return kSharedMemoryOverrun;
      spare.push_back(running[i]), places.push_back(running[i]->shared), running.erase(running.begin() + i);
    }
  }
  return diverged ? kDivergentBarrier : kFinished;
}

void refuse() { refused = self().done = true, yield(); }

void sync_block(int line) { wait_at(block->barrier, line); }
void sync_warp() { wait_at(own_warp().barrier); }

int count_in_block(bool vote) {
  sync_block(-1), block->votes = 0;
  sync_block(-2), block->votes += vote;
  sync_block(-3);
  return block->votes;
}

void join_named_barrier(int index, int threads, bool waits) {
  Barrier& barrier = block->named_barriers[index];
  barrier.members = threads;
  waits ? wait_at(barrier) : (++barrier.arrived, barrier.open_if_full());
}

unsigned long long shuffle(unsigned long long offer, int lane) { return exchange(offer)[lane]; }

unsigned ballot(bool vote) {
  const auto* of_lanes = exchange(vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= (of_lanes[lane] & 1) << lane;
  return votes;
}

long long largest_in_warp(long long offer) {
  const auto* of_lanes = reinterpret_cast<const long long*>(exchange(offer));
  return *std::max_element(of_lanes, of_lanes + 32);
}

// Threads that have ended do not count.
void sync_cluster() {
  ++block->cluster_arrivals, ++self().cluster_syncs, progressed = true;
  for (unsigned rank = 0; rank < launch->cluster_blocks;) {
    const Block* other = block_of_cluster(rank);
    other && other->cluster_arrivals < self().cluster_syncs * other->barrier.members ? poll() : void(++rank);
  }
  progressed = true;
}

void poll() { self().awaited = nullptr, yield(); }
void poll_sometimes() {
  if (++self().looks % 8 == 0) poll();
}
void signal(bool releases) { progressed = true, released |= releases; }

}  // namespace host
