// Vector types. The compiler maps them to AVX-512, AVX2, SSE or NEON; the build sets LANES.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__) && LANES == 16
#define USE_AVX512
#include <immintrin.h>
#elif defined(__AVX2__) && LANES == 8
#define USE_AVX2
#include <immintrin.h>
#elif defined(__SSE2__) && LANES == 4
#define USE_SSE
#include <emmintrin.h>
#elif defined(__aarch64__) && LANES == 4
#define USE_NEON
#include <arm_neon.h>
#endif

#ifndef REGISTERS
#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

INLINE constexpr i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
INLINE constexpr i64 greater(i64 a, i64 b) { return a > b ? a : b; }
INLINE constexpr i64 clamp(i64 value, i64 low, i64 high) {
  return lesser(greater(value, low), high);
}
INLINE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE constexpr i64 round_up(i64 a, i64 multiple) { return ceil_div(a, multiple) * multiple; }

INLINE vec splat(float value) { return value - vec{}; }
INLINE ivec splat_int(int32_t value) { return value + ivec{}; }

INLINE ivec lane_numbers() {
  ivec numbers;
  UNROLL for (int lane = 0; lane < LANES; lane++)
    numbers[lane] = lane;
  return numbers;
}

template <class V>
INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

// Steps a pointer. Left to itself, GCC keeps the address of every row, and runs out of registers.
template <class T>
INLINE void advance(T*& pointer, i64 step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// sum += a · b. Left to itself, GCC reloads the operands and shuffles the sums between registers.
INLINE void multiply_add(vec& sum, vec a, vec b) {
#if defined(USE_AVX2) || defined(USE_AVX512)
  vec result = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
#else
  sum += a * b;
#endif
}

// The same for the first half of the lanes, which on some processors takes half the time.
#ifdef USE_AVX512
constexpr bool HAS_HALF_VECTORS = true;
INLINE void multiply_add_half(vec& sum, vec a, vec b) {
  vec result = sum;
  asm("vfmadd231ps %t2, %t1, %t0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
}
#else
constexpr bool HAS_HALF_VECTORS = false;
INLINE void multiply_add_half(vec& sum, vec a, vec b) { multiply_add(sum, a, b); }
#endif

// The rule of every max here: a tie keeps the earlier value, and so does an earlier NaN.
template <class V>
INLINE auto beats(V value, V best) {
  return ((value <= best) == 0) & (best == best);
}

// Tells whether the values shown to it were small: with a norm below 2^48, so that they are
// finite, and so are the sums of their products with other such values.
struct SizeCheck {
  static constexpr int CHAINS = LANES / 4;
  vec squares[CHAINS];

  SizeCheck() {
    UNROLL for (vec& sum : squares)
      sum = splat(1);  // from 0, tiny squares would be denormal
  }

  INLINE void show(const vec (&values)[LANES]) {
    UNROLL for (int i = 0; i < LANES; i++)
      multiply_add(squares[i % CHAINS], values[i], values[i]);
  }

  bool all_finite_and_small(float limit = 0x1p96f) const {
    vec total{};
    UNROLL for (vec sum : squares)
      total += sum;
    for (int lane = 0; lane < LANES; lane++)
      if (!(total[lane] < limit)) return false;
    return true;
  }
};

// Its limit is 32 times wider than a packing's, which sums along another axis. So whatever passed
// there passes here, and the path taken does not depend on how threads share the channels.
inline bool is_finite_and_small(const float* values, i64 count) {
  SizeCheck check;
  vec some[LANES];
  for (; count >= LANES * LANES; count -= LANES * LANES, values += LANES * LANES) {
    UNROLL for (int i = 0; i < LANES; i++)
      some[i] = load<vec>(values + i * LANES);
    check.show(some);
  }
  vec rest[LANES] = {};
  memcpy(rest, values, count * sizeof(float));
  check.show(rest);
  return check.all_finite_and_small(0x1p101f);
}
