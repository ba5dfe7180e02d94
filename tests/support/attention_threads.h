// What attention's kernels need beyond host_threads.cpp: 16-bit mma.sync, and Hopper's barriers, TMA and wgmma.
// A box arrives as early as it may, and a wgmma reads its operands as late as it may.
#include <functional>
#include <map>

unsigned __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const char*>(pointer) - trimat::memory + 128;
}
float __fdividef(float a, float b) { return a / b; }
unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) << min(shift, 32u) >> 32;
}
unsigned __funnelshift_r(unsigned, unsigned, unsigned);
using std::fabs;
using std::fmax;
using std::tanh;
int __clz(unsigned x) { return std::countl_zero(x); }

namespace trimat {
struct Half;
}

namespace host {

void** parameters;

template <class T>
T& shared(unsigned address) {
  return *reinterpret_cast<T*>(trimat::memory + address - 128);
}

template <class In>
float widen(unsigned short bits) {
  return std::is_same_v<In, trimat::Half> ? widen_half(bits) : __uint_as_float(bits << 16);
}

struct Slab {
  unsigned x[4];
};

// The two rows of a 16 x 16 left operand that this lane's results are in.
template <class In>
std::array<float, 32> own_rows(const unsigned (&a)[4]) {
  const auto of_lane = exchange(Slab{a[0], a[1], a[2], a[3]});
  std::array<float, 32> rows;
  for (int i = 0, k = 0; i < 32; k = ++i % 16)
    rows[i] = widen<In>(of_lane(threadIdx.x % 32 / 4 * 4 + k % 8 / 2).x[k / 8 * 2 + i / 16] >> k % 2 * 16);
  return rows;
}

float truncated(double sum) { return std::abs(sum) < 0x1p128 ? __double2float_rz(sum) : sum; }

template <class Condition>
void wait_until(Condition holds) {
  while (!holds()) self().awaited = nullptr, yield();
  progressed = true;
}

unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

// One block runs at a time.
Barrier named_barriers[16];
std::map<unsigned, std::deque<std::vector<std::function<void()>>>> products;

}  // namespace host

namespace trimat {

float rough_tanh(float x) { return std::tanh(x) * (1 - 0x1p-12f); }
int late_lane_index() { return threadIdx.x % 32; }
template <class T>
T power_of_two(T x) {
  return std::exp2(x);
}

template <class T>
unsigned pack_pair(float first, float second) {
  const auto round = std::is_same_v<T, Half> ? host::round_half : host::round_bfloat16;
  return round(first) | round(second) << 16;
}

template <class T>
T load_shared(unsigned address) {
  return host::shared<T>(address);
}
template <class T>
void store_shared(unsigned address, T x) {
  host::shared<T>(address) = x;
}
void store_shared(unsigned address, float x, float y) { store_shared(address, x), store_shared(address + 4, y); }

template <bool kTransposed>
void load_matrices(unsigned address, unsigned& x, unsigned& y, unsigned& z, unsigned& w) {
  const auto row = host::exchange(host::shared<std::array<unsigned short, 8>>(address));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
  int first = 0;
  for (unsigned* to : {&x, &y, &z, &w}) {
    *to = kTransposed ? row(first + t)[g] | row(first + t + 1)[g] << 16 : row(first + g)[t] | row(first + g)[t + 1] << 16;
    first += 8;
  }
}

namespace sm80 {

void copy_async(unsigned shared, const void* global, int bytes) {
  char* to = &host::shared<char>(shared);
  std::memset(to, 0xff, 16);
  host::self().groups.back().push_back({to, global, bytes});
  host::self().groups.back().push_back({to + bytes, nullptr, 16 - bytes});
}

template <class In>
  requires(sizeof(In) == 2)
void mma(float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const auto rows = host::own_rows<In>(a);
  const auto of_lane = host::exchange(host::Slab{b[0], b[1]});
  for (int i = 0; i < 4; ++i) {
    double sum = d[i];
    for (int k = 0; k < 16; ++k) {
      const unsigned pair = of_lane((threadIdx.x % 4 * 2 + i % 2) * 4 + k % 8 / 2).x[k / 8];
      sum += double(rows[i / 2 * 16 + k]) * host::widen<In>(pair >> k % 2 * 16);
    }
    d[i] = host::truncated(sum);
  }
}

}  // namespace sm80

namespace sm90 {

struct Barrier {
  struct State {
    int bytes;
    unsigned char members, arrived, parity;
  };
  unsigned address;

  State& state() const { return host::shared<State>(address); }
  void init(int arrivals) const { state() = {0, static_cast<unsigned char>(arrivals)}; }
  void count(int arrivals, int bytes) const {
    State& s = state();
    s.arrived += arrivals, s.bytes += bytes, host::progressed = true;
    if (s.arrived == s.members && !s.bytes) s.arrived = 0, s.parity ^= 1;
  }
  void arrive() const { count(1, 0); }
  void arrive_expecting(int bytes) const { count(1, bytes); }
  void arrive_in_block(unsigned) const;
  void wait(unsigned parity) const {
    host::wait_until([&] { return state().parity != parity; });
  }
};

void publish_barrier_inits() {}
void publish_to_async() {}
template <int>
void take_registers() {}
template <int>
void give_up_registers() {}
template <class T>
void pin(T&) {}
bool elect_one() { return threadIdx.x % 32 == 0; }

void sync_threads(int barrier, int threads) {
  host::named_barriers[barrier].members = threads;
  host::wait_at(host::named_barriers[barrier]);
}
template <int kThreads>
void arrive_at(int index) {
  host::Barrier& barrier = host::named_barriers[index];
  barrier.members = kThreads, ++barrier.arrived, barrier.open_if_full();
}

void load_bytes(unsigned shared, const void* global, int bytes, Barrier done) {
  std::memcpy(&host::shared<char>(shared), global, bytes);
  done.count(0, -bytes);
}

template <class Map, class Index>
void load_box(unsigned shared, const Map& opaque, int along, int line, Index batch, Barrier done) {
  // FakeMap of fake_driver.py
  struct Fields {
    const char* address;
    long sizes[5], strides[4];
    unsigned box[5];
  };
  const Fields& map = reinterpret_cast<const Fields&>(opaque);
  for (unsigned i = 0; i < map.box[0] * map.box[1]; ++i) {
    const long at[5] = {along + i % map.box[0], line + i / map.box[0], batch.inner, batch.middle, batch.outer};
    const char* from = map.address;
    bool inside = true;
    for (int axis = 0; axis < 5; ++axis)
      inside &= at[axis] < map.sizes[axis], from += at[axis] * (axis ? map.strides[axis - 1] : 2);
    host::shared<unsigned short>(host::swizzled(shared + 2 * i)) = inside ? *reinterpret_cast<const unsigned short*>(from) : 0;
  }
  done.count(0, -2 * map.box[0] * map.box[1]);
}

template <class In, template <bool, int> class Operand, bool kKMajor, int kPanelBytes>
float operand_element(Operand<kKMajor, kPanelBytes> x, int row, int k) {
  const unsigned offset = kKMajor ? row * 128 + k * 2 : row / 64 * kPanelBytes + k * 128 + row % 64 * 2;
  return host::widen<In>(host::shared<unsigned short>(host::swizzled((x.low_word & 0x3fff) * 16 + offset)));
}

template <class In, int kSize, class A, class B>
void wgmma(float (&d)[kSize], const A& a, B b, bool accumulate) {
  std::array<float, 32> rows;
  if constexpr (std::is_array_v<A>) rows = host::own_rows<In>(a);
  auto& groups = host::products[threadIdx.x];
  if (groups.empty()) groups.emplace_back();
  groups.back().push_back([=, &d]() mutable {
    if constexpr (!std::is_array_v<A>) {
      for (int i = 0; i < 32; ++i)
        rows[i] = operand_element<In>(a, threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i / 16 * 8, i % 16);
    }
    for (int i = 0; i < kSize; ++i) {
      double sum = accumulate ? d[i] : 0;
      for (int k = 0; k < 16; ++k)
        sum += double(rows[i / 2 % 2 * 16 + k]) * operand_element<In>(b, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
      d[i] = host::truncated(sum);
    }
  });
}
void begin_wgmma() { __syncwarp(); }
void commit_wgmma() { host::products[threadIdx.x].emplace_back(); }
template <int kPending>
void wait_for_wgmma() {
  for (auto& groups = host::products[threadIdx.x]; groups.size() > kPending + 1; groups.pop_front()) {
    for (auto& product : groups.front()) product();
  }
  __syncwarp();
}

}  // namespace sm90
}  // namespace trimat

extern "C" void set_parameters(void** parameters) { host::parameters = parameters; }

// The kernel's parameters after the first are tensor maps.
template <class Arguments, class... Maps>
void call_with_maps(void (*kernel)(Arguments, Maps...)) {
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    kernel(*static_cast<Arguments*>(host::parameters[0]), *static_cast<Maps*>(host::parameters[1 + kIndex])...);
  }(std::index_sequence_for<Maps...>{});
}
