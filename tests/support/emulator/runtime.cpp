// The part of the emulator that is the same for every kernel, and so is compiled once, and optimised.
// This file has the arithmetic: conversions, mma.sync and wgmma.
#include "copies.h"
#include "threads.h"

namespace host {
namespace {

unsigned bits_of(float x) { return __builtin_bit_cast(unsigned, x); }
float from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
double power_of_two(int exponent) { return __builtin_bit_cast(double, (1023LL + exponent) << 52); }

float truncated(double x) {
  const float nearest = x;
  return from_bits(bits_of(nearest) - (__builtin_fabs(nearest) > __builtin_fabs(x)));
}
// A tensor core's sum does overflow.
float finished(double sum) { return __builtin_fabs(sum) < 0x1p128 ? truncated(sum) : float(sum); }

// The `index`-th element at an address. TF32 operands are truncated.
float value_at(Element element, const void* address, int index = 0) {
  if (element == kTf32) return from_bits(static_cast<const unsigned*>(address)[index] & 0xffffe000);
  const unsigned short bits = static_cast<const unsigned short*>(address)[index];
  return element == kHalf ? float(__builtin_bit_cast(_Float16, bits)) : from_bits(bits << 16);
}

// d += a @ b, for 16 x 8 results. The inner loops are over columns, so that g++ makes vectors of them.
void add_16_bit(float (&d)[16][8], const float (&a)[16][16], const float (&b)[16][8]) {
  for (int row = 0; row < 16; ++row) {
    double sums[8];
    for (int j = 0; j < 8; ++j) sums[j] = d[row][j];
    for (int k = 0; k < 16; ++k)
      for (int j = 0; j < 8; ++j) sums[j] += double(a[row][k]) * b[k][j];
    for (int j = 0; j < 8; ++j) d[row][j] = finished(sums[j]);
  }
}

// Hopper's sum: each term is truncated to 25 bits below the largest exponent, and the total to float32.
void add_tf32(float (&d)[16][8], const float (&a)[16][16], const float (&b)[16][8]) {
  const auto exponent = [](float x) { return x ? std::max(int(bits_of(x) >> 23 & 255), 1) - 127 : -400; };
  int of_b[8][8];
  for (int k = 0; k < 8; ++k)
    for (int j = 0; j < 8; ++j) of_b[k][j] = exponent(b[k][j]);
  for (int row = 0; row < 16; ++row) {
    int of_a[8], top[8];
    double scale[8], sums[8];
    for (int j = 0; j < 8; ++j) of_a[j] = exponent(a[row][j]), top[j] = exponent(d[row][j]);
    for (int k = 0; k < 8; ++k)
      for (int j = 0; j < 8; ++j) top[j] = std::max(top[j], of_a[k] + of_b[k][j]);
    for (int j = 0; j < 8; ++j)
      scale[j] = power_of_two(25 - top[j]), sums[j] = __builtin_trunc(d[row][j] * scale[j]);
    for (int k = 0; k < 8; ++k)
      for (int j = 0; j < 8; ++j) sums[j] += __builtin_trunc(double(a[row][k]) * b[k][j] * scale[j]);
    for (int j = 0; j < 8; ++j) d[row][j] = finished(sums[j] * power_of_two(top[j] - 25));
  }
}

// The same, where each lane holds four results from `first` on.
void add_to_lanes(Element element, float* const* results, int first, const float (&a)[16][16],
                  const float (&b)[16][8]) {
  float d[16][8];
  const auto at = [&](int lane, int half) { return &d[lane / 4 + 8 * half][lane % 4 * 2]; };
  for (int lane = 0; lane < 32; ++lane)
    for (int half = 0; half < 2; ++half) std::memcpy(at(lane, half), results[lane] + first + 2 * half, 8);
  (element == kTf32 ? add_tf32 : add_16_bit)(d, a, b);
  for (int lane = 0; lane < 32; ++lane)
    for (int half = 0; half < 2; ++half) std::memcpy(results[lane] + first + 2 * half, at(lane, half), 8);
}

// Calls `put(register, span, k, value)` for the elements of a lane's registers. Each covers `span` of k.
template <int kRegisters, class Put>
void unpack(Element element, int lane, const void* fragment, Put put) {
  for (int r = 0; r < kRegisters; ++r) {
    if (element == kTf32) {
      put(r, 4, lane % 4, value_at(kTf32, fragment, r));
    } else {
      for (int i = 0; i < 2; ++i) put(r, 8, lane % 4 * 2 + i, value_at(element, fragment, 2 * r + i));
    }
  }
}
void unpack_rows(Element element, int lane, const void* fragment, float (&a)[16][16]) {
  unpack<4>(element, lane, fragment,
            [&](int r, int span, int k, float x) { a[lane / 4 + r % 2 * 8][r / 2 * span + k] = x; });
}

struct Fragments {
  void* d;
  const void *a, *b;
};

// float64 is a chain of FMAs.
void multiply_doubles(const Fragments* const* lanes, int depth) {
  double a[16][16], b[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    for (int r = 0; r < depth / 2; ++r)
      a[lane / 4 + r % 2 * 8][r / 2 * 4 + lane % 4] = static_cast<const double*>(lanes[lane]->a)[r];
    for (int r = 0; r < depth / 4; ++r)
      b[r * 4 + lane % 4][lane / 4] = static_cast<const double*>(lanes[lane]->b)[r];
  }
  for (int lane = 0; lane < 32; ++lane) {
    double* d = static_cast<double*>(lanes[lane]->d);
    for (int k = 0; k < depth; ++k)
      for (int i = 0; i < 4; ++i)
        d[i] = __builtin_fma(a[lane / 4 + i / 2 * 8][k], b[k][lane % 4 * 2 + i % 2], d[i]);
  }
}

float element_of(Element element, SharedOperand x, int line, int k) {
  const int size = element == kTf32 ? 4 : 2;
  const unsigned offset =
      x.is_k_major ? line * 128 + k * size : line / 64 * x.panel_bytes + k * 128 + line % 64 * 2;
  return value_at(element, HOST_SHARED(swizzled(x.address + offset)));
}

// It reads shared memory as late as it may.
void finish_wgmma(const WarpProduct& given) {
  const Wgmma& p = given.product;
  const int depth = p.element == kTf32 ? 8 : 16, top = threadIdx.x % 128 / 32 * 16;
  float a[16][16], b[16][8];
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < depth; ++k)
      a[row][k] = p.sign * (p.fragment ? given.rows[row][k] : element_of(p.element, p.a, top + row, k));
  for (int lane = 0; lane < 32 * !p.accumulates; ++lane) std::memset(given.d[lane], 0, 2 * p.cols);
  for (int col = 0; col < p.cols; col += 8) {
    for (int k = 0; k < depth; ++k)
      for (int j = 0; j < 8; ++j) b[k][j] = element_of(p.element, p.b, col + j, k);
    add_to_lanes(p.element, given.d, col / 2, a, b);
  }
}

}  // namespace

void mma(Element element, int depth, void* d, const void* a, const void* b) {
  as_warp(Fragments{d, a, b}, [=](const Fragments* const* lanes) {
    if (element == kDouble) return multiply_doubles(lanes, depth);
    float rows[16][16], cols[16][8], *results[32];
    for (int lane = 0; lane < 32; ++lane) {
      results[lane] = static_cast<float*>(lanes[lane]->d);
      unpack_rows(element, lane, lanes[lane]->a, rows);
      unpack<2>(element, lane, lanes[lane]->b,
                [&](int r, int span, int k, float x) { cols[r * span + k][lane / 4] = x; });
    }
    add_to_lanes(element, results, 0, rows, cols);
  });
}

void wgmma(const Wgmma& product) {
  as_warp(product, [&](const Wgmma* const* lanes) {
    WarpProduct whole{product};
    for (int lane = 0; lane < 32; ++lane) {
      whole.d[lane] = lanes[lane]->d;
      if (product.fragment) unpack_rows(product.element, lane, lanes[lane]->fragment, whole.rows);
    }
    own_warp().products.add(whole);
  });
}
void commit_wgmma() {
  as_warp(0, [](auto) { own_warp().products.commit(); });
}
void wait_for_wgmma(int pending) {
  as_warp(0, [=](auto) { own_warp().products.finish_all_but(pending, finish_wgmma); });
}

float widen_half(unsigned short bits) { return value_at(kHalf, &bits); }
unsigned short round_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
unsigned short round_bfloat16(float x) {
  return x != x ? 0x7fff : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}
unsigned round_tf32(float x) { return x != x ? 0x7fffe000 : (bits_of(x) + 0x1000) & 0xffffe000; }
float truncate(double x) { return truncated(x); }

}  // namespace host
