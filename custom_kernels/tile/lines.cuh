// Lines of any alignment, on their way between global and shared memory. A line has the same place within a
// vector in both, so all but its ends move as whole vectors.
#pragma once
#include "arch/predicated.cuh"
#include "arch/sm80.cuh"

namespace trimat::sm80 {

// The threads that share the lines.
struct Team {
  int thread, size;
};

// The pitches are whole vectors, so all the lines have the same ends.
template <class T>
struct Lines {
  char* global;
  uint32 shared;
  int bytes, count = 1;
  int64 global_pitch = 0;
  int shared_pitch = 0;

  // One line, in a `room` that starts on a vector.
  static TRIMAT_INLINE Lines of(const T* global, uint32 room, int bytes) {
    return {(char*)global, room + uint32(uint64(global) % kVectorBytes), bytes};
  }

  // Starts to copy every vector that holds a part of a line, but nothing from `end` on.
  TRIMAT_INLINE void fetch(Team team, const char* end) const {
    const int64 room = end - global - (count - 1) * global_pitch;
#pragma unroll 1
    for (int i = team.thread * kVectorBytes - shared % kVectorBytes; i < bytes;
         i += team.size * kVectorBytes) {
      if (rarely(i + kVectorBytes > room)) {
        for_each_line<1>(i, [&](const char* from, uint32 to) {
          for (int j = 0; j < kVectorBytes; j += sizeof(T)) {
            if (from + j < end) store_shared_if(true, to + j, *reinterpret_cast<const T*>(from + j));
          }
        });
      } else {
        for_each_line<2>(i, [](const char* from, uint32 to) { copy_async(to, from, kVectorBytes); });
      }
    }
  }

  TRIMAT_INLINE void store(Team team) const {
    const int head = min(int(-shared % kVectorBytes), bytes), body = bytes - head & -kVectorBytes;
#pragma unroll 1
    for (int i = head + team.thread * kVectorBytes; i < head + body; i += team.size * kVectorBytes)
      store_at<uint4>(i);
#pragma unroll 1
    for (int i = team.thread * sizeof(T); i < bytes - body; i += team.size * sizeof(T))
      store_at<T>(i < head ? i : i + body);
  }

 private:
  template <int kUnroll, class Visit>
  TRIMAT_INLINE void for_each_line(int offset, Visit visit) const {
    char* at = global + offset;
#pragma unroll kUnroll
    for (int line = 0; line < count; ++line, at += global_pitch)
      visit(at, shared + offset + line * shared_pitch);
  }

  template <class Piece>
  TRIMAT_INLINE void store_at(int offset) const {
    for_each_line<2>(offset, [](char* to, uint32 from) { store_if(true, to, load_shared<Piece>(from)); });
  }
};

}  // namespace trimat::sm80
