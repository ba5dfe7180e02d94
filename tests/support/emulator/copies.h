// cp.async, ldmatrix, Hopper's barriers and TMA. A box arrives as early as it may, and leaves as late.
#pragma once
#include "threads.h"

namespace host {
namespace {

unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

struct BarrierState {
  int bytes;
  unsigned members : 12, arrived : 12, parity : 1;
};
BarrierState& state_of(unsigned address) { return *reinterpret_cast<BarrierState*>(HOST_SHARED(address)); }

// FakeMap of fake_driver.py.
struct Map {
  char* address;
  long long sizes[5], strides[4];
  unsigned box[5];
  int element;
};
constexpr int kRoundsToTf32 = 11;  // CU_TENSOR_MAP_DATA_TYPE_TFLOAT32

// Visits each 16 bytes of a box: in shared memory, in global memory, and how many of them lie in the tensor.
template <class Visit>
void for_each_vector(const Box& box, Visit visit) {
  const Map& map = *static_cast<const Map*>(box.map);
  const int size = 128 / map.box[0];
  for (unsigned i = 0; i < 8 * map.box[1]; ++i) {
    const long long along = box.corner[0] * size + i % 8 * 16;
    long long bytes = along < 0 ? 0 : std::max(0LL, std::min(16LL, map.sizes[0] * size - along));
    char* global = map.address + along;
    for (int axis = 1; axis < 5; ++axis) {
      const long long at = box.corner[axis] + (axis == 1) * (i / 8);
      bytes *= 0 <= at && at < map.sizes[axis], global += at * map.strides[axis - 1];
    }
    visit(HOST_SHARED(swizzled(box.shared + 16 * i)), global, bytes);
  }
}

template <class Action>
void in_block(unsigned rank, Action action) {
  const Block* other = block_of_cluster(rank);
  if (!other) refuse();
  memory = other->shared, action(), memory = block->shared;
}

}  // namespace

// A copy spoils its target at once.
void copy_async(void* to, const void* from, int bytes) {
  if (bytes) std::memset(to, kPoison, bytes), self().copies.add({to, from, bytes});
}
void commit_copies() { self().copies.commit(); }
void wait_for_copies(int pending) {
  self().copies.finish_all_but(pending, [](const Copy& copy) {
    copy.from ? std::memcpy(copy.to, copy.from, copy.bytes) : std::memset(copy.to, 0, copy.bytes);
  });
}

void move_matrices(unsigned address, unsigned* words, bool transposed, bool stores) {
  struct Lane {
    unsigned short *row, *halves;
  };
  const Lane own{reinterpret_cast<unsigned short*>(HOST_SHARED(address)),
                 reinterpret_cast<unsigned short*>(words)};
  as_warp(own, [=](const Lane* const* lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const int g = lane / 4, t = lane % 4 * 2 + i % 2, first = i / 2 * 8;
        unsigned short& shared = transposed ? lanes[first + t]->row[g] : lanes[first + g]->row[t];
        stores ? shared = lanes[lane]->halves[i] : lanes[lane]->halves[i] = shared;
      }
    }
  });
}

void init_barrier(unsigned address, int arrivals) { state_of(address) = {0, unsigned(arrivals)}; }
void count_at_barrier(unsigned address, int arrivals, int bytes) {
  BarrierState& state = state_of(address);
  state.arrived += arrivals, state.bytes += bytes, progressed = true;
  if (state.arrived == state.members && !state.bytes) state.arrived = 0, state.parity ^= 1;
}
bool is_complete(unsigned address, unsigned parity) { return state_of(address).parity != parity; }
void wait_at_barrier(unsigned address, unsigned parity) {
  while (!is_complete(address, parity)) poll();
  progressed = true;
}

void store_in_block(unsigned rank, unsigned address, const void* from, int bytes, unsigned barrier) {
  in_block(rank,
           [&] { std::memcpy(HOST_SHARED(address), from, bytes), count_at_barrier(barrier, 0, -bytes); });
}
void arrive_in_block(unsigned rank, unsigned barrier) {
  in_block(rank, [&] { count_at_barrier(barrier, 1, 0); });
}

void load_box(const Box& box, unsigned barrier) {
  const Map& map = *static_cast<const Map*>(box.map);
  for_each_vector(box, [&](char* shared, const char* global, int bytes) {
    std::memset(shared, 0, 16), std::memcpy(shared, global, bytes);
    for (int i = 0; i < 4 * (map.element == kRoundsToTf32); ++i)
      reinterpret_cast<unsigned*>(shared)[i] = round_tf32(reinterpret_cast<float*>(shared)[i]);
  });
  count_at_barrier(barrier, 0, -128 * map.box[1]);
}
void multicast_box(const Box& box, unsigned barrier, unsigned ranks) {
  for (; ranks; ranks &= ranks - 1) in_block(__builtin_ctz(ranks), [&] { load_box(box, barrier); });
}

void store_box(const Box& box) { self().stores.add(box); }
void commit_stores() { self().stores.commit(); }
void wait_for_stores(int pending) {
  self().stores.finish_all_but(pending, [](const Box& box) {
    for_each_vector(box,
                    [](const char* shared, char* global, int bytes) { std::memcpy(global, shared, bytes); });
  });
}

}  // namespace host
