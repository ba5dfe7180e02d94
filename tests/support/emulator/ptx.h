// The kernels' functions that are written in PTX. Each one defined here replaces those of its name.
#pragma once
#include "cuda.h"

namespace trimat {
struct Half;
}

namespace host {
template <class In>
constexpr Element kElement = sizeof(In) == 8               ? kDouble
                             : sizeof(In) == 4             ? kTf32
                             : __is_same(In, trimat::Half) ? kHalf
                                                           : kBFloat16;
}

namespace trimat {

template <class T>
HOST_INLINE T opaque(T x) {
  return x;
}
HOST_INLINE int late_lane_index() { return threadIdx.x % 32; }

// These are as far off as the card's may be.
template <class T>
T rough_rsqrt(T x) {
  const bool is_subnormal = x != 0 && !__builtin_isnormal(x) && __builtin_isfinite(x);
  return 1 / sqrt(is_subnormal ? 0 : x) * T(sizeof(T) == 4 ? 1 + 0x1p-22 : 1 + 0x1p-20);
}
template <class T>
T rough_reciprocal(T x) {
  const T y = 1 / (__builtin_isnormal(x) || !__builtin_isfinite(x) ? x : 0 * x);
  return (__builtin_isnormal(y) || !__builtin_isfinite(y) ? y : 0 * y) *
         T(sizeof(T) == 4 ? 1 + 0x1p-23 : 1 + 0x1p-20);
}
inline float rough_tanh(float x) { return tanh(x) * (1 - 0x1p-12f); }

template <class T>
HOST_INLINE T power_of_two(T x) {
  return exp2(x);
}
HOST_INLINE unsigned round_tf32(float x) { return host::round_tf32(x); }
template <class T>
unsigned pack_pair(float first, float second) {
  const auto round = __is_same(T, Half) ? host::round_half : host::round_bfloat16;
  return round(first) | round(second) << 16;
}

template <class T>
void load_if(bool wanted, const T* at, T& x) {
  if (wanted) x = *at;
}
template <class T>
void store_if(bool wanted, void* at, T x) {
  if (wanted && size_t(at) % sizeof(T)) host::refuse();
  if (wanted) *static_cast<T*>(at) = x;
}
inline void stream_if(bool wanted, void* at, uint4 x) { store_if(wanted, at, x); }
template <class T>
void store_pair_if(bool wanted, void* at, T x, T y) {
  struct Pair {
    T x, y;
  };
  store_if(wanted, at, Pair{x, y});
}

template <class T>
HOST_INLINE T load_shared(unsigned address) {
  return *reinterpret_cast<T*>(HOST_SHARED(address));
}
template <class T>
HOST_INLINE void store_shared(unsigned address, T x) {
  *reinterpret_cast<T*>(HOST_SHARED(address)) = x;
}
inline void store_shared(unsigned address, float x, float y) {
  store_shared(address, x), store_shared(address + 4, y);
}
template <class T>
void store_shared_if(bool wanted, unsigned address, T x) {
  if (wanted) store_shared(address, x);
}
template <bool kTransposed>
void load_matrices(unsigned address, unsigned& x, unsigned& y, unsigned& z, unsigned& w) {
  unsigned words[4];
  host::move_matrices(address, words, kTransposed, false);
  x = words[0], y = words[1], z = words[2], w = words[3];
}

inline void sync_from_anywhere() { host::sync_block(0); }
template <class Word>
Word load_relaxed(const Word* word) {
  return host::poll(), *word;
}
template <class Word, class Value>
void store_relaxed(Word* word, Value value) {
  *word = value, host::signal(false);
}
template <class Word, int kCount>
void store_relaxed_if(bool wanted, Word* at, const Word (&words)[kCount]) {
  for (int i = 0; wanted && i < kCount; ++i) store_relaxed(at + i, words[i]);
}
template <class Word, int kCount>
void load_relaxed_if(bool wanted, const Word* at, Word (&words)[kCount]) {
  for (int i = 0; wanted && i < kCount; ++i) host::poll_sometimes(), words[i] = at[i];
}
template <class Word>
void store_two_relaxed_if(bool wanted, Word* words, unsigned long long first, unsigned long long second) {
  if (wanted) store_relaxed(words, first), store_relaxed(words + 1, second);
}
template <class Word>
void load_two_relaxed(const Word* words, Word& first, Word& second) {
  first = words[0], host::poll_sometimes(), second = words[1];
}
template <class T>
void load_vector_relaxed(const T* at, T* x) {
  if (size_t(at) % 16) host::refuse();
  x[0] = at[0], host::poll_sometimes();
  for (int i = 1; i < 16 / sizeof(T); ++i) x[i] = at[i];
}
template <class T>
void store_vector_relaxed_if(bool wanted, T* at, const T* x) {
  for (int i = 0; wanted && i < 16 / sizeof(T); ++i) store_relaxed(at + i, x[i]);
}
inline void sleep_nanoseconds(unsigned) {}
inline unsigned load_acquire(const unsigned* word) { return load_relaxed(word); }
inline void store_release(unsigned* word, unsigned value) { *word = value, host::signal(true); }
inline void count_release(unsigned* word) { store_release(word, *word + 1); }

namespace sm80 {

inline void copy_async(unsigned shared, const void* global, int bytes) {
  if ((shared | (bytes ? size_t(global) : 0)) % 16) host::refuse();
  host::copy_async(HOST_SHARED(shared), global, bytes);
  host::copy_async(HOST_SHARED(shared) + bytes, nullptr, 16 - bytes);
}
template <int kSize>
void copy_word_async(unsigned shared, const void* global, int bytes) {
  if (bytes && (shared | reinterpret_cast<unsigned long>(global)) % kSize) host::refuse();
  host::copy_async(HOST_SHARED(shared), global, bytes);
  host::copy_async(HOST_SHARED(shared) + bytes, nullptr, kSize - bytes);
}
template <int kSize>
void copy_word_async_if(bool wanted, unsigned shared, const void* global) {
  if (wanted) copy_word_async<kSize>(shared, global, kSize);
}
inline void copy_async_if(bool wanted, unsigned shared, const void* global) {
  if (wanted) copy_async(shared, global, 16);
}
template <class T>
void copy_element_async(bool wanted, T* shared, const T* global) {
  host::copy_async(shared, wanted ? global : nullptr, sizeof(T));
}
inline void copy_float_async_if(bool wanted, float* shared, const float* global) {
  if (wanted) copy_element_async(true, shared, global);
}
inline void commit_copies() { host::commit_copies(); }
template <int kPending>
void wait_for_copies() {
  host::wait_for_copies(kPending);
}

template <class In, class Sum, class Register, int kCount>
HOST_INLINE void mma(Sum (&d)[4], const Register (&a)[2 * kCount], const Register (&b)[kCount]) {
  host::mma(host::kElement<In>, 32 / sizeof(In), d, a, b);
}

}  // namespace sm80

namespace sm90 {

struct Barrier {
  unsigned address;

  void init(int arrivals) const { host::init_barrier(address, arrivals); }
  void arrive() const { host::count_at_barrier(address, 1, 0); }
  void arrive_expecting(int bytes) const { host::count_at_barrier(address, 1, bytes); }
  void await_copies() const { host::commit_copies(), host::wait_for_copies(0); }
  bool is_complete(unsigned parity) const { return host::is_complete(address, parity); }
  void wait(unsigned parity) const { host::wait_at_barrier(address, parity); }
  void arrive_in_block(unsigned rank) const { host::arrive_in_block(rank, address); }
};

inline void sync_cluster() { host::sync_cluster(); }
template <class T>
void store_in_block(unsigned rank, unsigned address, T x, unsigned done) {
  host::store_in_block(rank, address, &x, sizeof(x), done);
}

inline void publish_barrier_inits() {}
inline void publish_to_async() {}
template <int>
void take_registers() {}
template <int>
void give_up_registers() {}
void pin(auto&) {}
void prefetch(auto&) {}
void prefetch_box(auto&, auto...) {}
inline bool elect_one() { return threadIdx.x % 32 == 0; }

inline void sync_threads(int barrier, int threads) { host::join_named_barrier(barrier, threads, true); }
template <int kThreads>
void arrive_at(int barrier) {
  host::join_named_barrier(barrier, kThreads, false);
}

inline void load_bytes(unsigned shared, const void* global, int bytes, Barrier done) {
  __builtin_memcpy(HOST_SHARED(shared), global, bytes);
  host::count_at_barrier(done.address, 0, -bytes);
}
inline void copy_vector_if(bool wanted, unsigned shared, const void* global, int bytes) {
  if (wanted) sm80::copy_async(shared, global, bytes);
}

struct TensorMap;
struct BoxBatch {
  unsigned outer, middle, inner;
  BoxBatch(auto index) : outer(index.outer), middle(index.middle), inner(index.inner) {}
};
inline void load_box(unsigned shared, const TensorMap& map, int along, int line, BoxBatch batch,
                     Barrier done) {
  host::load_box({&map, shared, {along, line, batch.inner, batch.middle, batch.outer}}, done.address);
}
inline void stream_box(unsigned shared, const TensorMap& map, int along, int line, BoxBatch batch,
                       Barrier done) {
  load_box(shared, map, along, line, batch, done);
}
inline void multicast_box(unsigned shared, const TensorMap& map, int along, int line, BoxBatch batch,
                          Barrier done, unsigned ranks) {
  host::multicast_box({&map, shared, {along, line, batch.inner, batch.middle, batch.outer}}, done.address,
                      ranks);
}
inline void store_box(unsigned shared, const TensorMap& map, int along, int line, BoxBatch batch,
                      bool = false) {
  host::store_box({&map, shared, {along, line, batch.inner, batch.middle, batch.outer}});
}
inline void commit_stores() { host::commit_stores(); }
template <int kPending>
void wait_for_stores() {
  host::wait_for_stores(kPending);
}

template <bool kTransposed>
void store_matrices(unsigned address, unsigned x, unsigned y, unsigned z, unsigned w) {
  unsigned words[4] = {x, y, z, w};
  host::move_matrices(address, words, kTransposed, true);
}

inline void mma(double* d, const double (&a)[4], const double (&b)[2]) {
  host::mma(host::kDouble, 8, d, a, b);
}
inline void mma(double* d, const double (&a)[8], const double (&b)[4]) {
  host::mma(host::kDouble, 16, d, a, b);
}

template <template <bool, int> class Operand, bool kKMajor, int kPanelBytes>
host::SharedOperand operand_on_host(Operand<kKMajor, kPanelBytes> x) {
  return {(x.low_word & 0x3fff) * 16, kPanelBytes, kKMajor};
}
template <class In, int kSign = 1, int kSize, class A, class B>
void wgmma(float (&d)[kSize], const A& a, B b, bool accumulate) {
  host::Wgmma product{host::kElement<In>, 2 * kSize, kSign, accumulate, d, nullptr, {}, operand_on_host(b)};
  if constexpr (__is_class(A))
    product.a = operand_on_host(a);
  else
    product.fragment = a;
  host::wgmma(product);
}
inline void begin_wgmma() { host::sync_warp(); }
inline void commit_wgmma() { host::commit_wgmma(); }
template <int kPending>
void wait_for_wgmma() {
  host::wait_for_wgmma(kPending);
}

}  // namespace sm90
}  // namespace trimat
