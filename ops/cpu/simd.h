// Vector types. The compiler maps them to AVX-512, AVX2, SSE or NEON; the build sets LANES.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX2__) && LANES == 8
#define USE_AVX2
#include <immintrin.h>
#endif

#ifndef REGISTERS
#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));
typedef int32_t iquad __attribute__((vector_size(16)));
typedef uint8_t bytevec __attribute__((vector_size(LANES)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, iquad{__VA_ARGS__})
#endif

INLINE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 greater(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE vec splat(float value) { return value - vec{}; }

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

// sum += a · b. Left to itself, GCC reloads the operands and shuffles the sums between registers.
INLINE void multiply_add(vec& sum, vec a, vec b) {
#if defined(USE_AVX2) || (defined(__AVX512F__) && LANES == 16)
  vec result = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
#else
  sum += a * b;
#endif
}

INLINE void store_bytes(uint8_t* to, ivec values) {
#ifdef USE_AVX2  // GCC's own conversions go lane by lane here.
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                   _mm256_extracti128_si256((__m256i)values, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packus_epi16(shorts, shorts));
#else
  store(to, __builtin_convertvector(values, bytevec));
#endif
}

INLINE ivec load_bytes(const uint8_t* from) {
#ifdef USE_AVX2
  return (ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  ivec values;
  UNROLL for (int lane = 0; lane < LANES; lane++)
    values[lane] = from[lane];
  return values;
#endif
}

INLINE float sum_lanes(vec value) {
  quad parts[LANES / 4];
  memcpy(parts, &value, sizeof value);
  quad sum = parts[0];
  UNROLL for (int part = 1; part < LANES / 4; part++)
    sum += parts[part];
  sum += SHUFFLE(sum, sum, 2, 3, 0, 1);
  return sum[0] + sum[1];
}

INLINE void transpose(quad (&q)[4]) {
  quad low01 = SHUFFLE(q[0], q[1], 0, 4, 1, 5), high01 = SHUFFLE(q[0], q[1], 2, 6, 3, 7);
  quad low23 = SHUFFLE(q[2], q[3], 0, 4, 1, 5), high23 = SHUFFLE(q[2], q[3], 2, 6, 3, 7);
  q[0] = SHUFFLE(low01, low23, 0, 1, 4, 5);
  q[1] = SHUFFLE(low01, low23, 2, 3, 6, 7);
  q[2] = SHUFFLE(high01, high23, 0, 1, 4, 5);
  q[3] = SHUFFLE(high01, high23, 2, 3, 6, 7);
}

// The rule of every max here: a tie keeps the earlier value, and so does an earlier NaN.
template <class V>
INLINE auto beats(V value, V best) {
  return ((value <= best) == 0) & (best == best);
}
