// Masks with one bit for each lane of a vector.
#pragma once
#include "simd.h"

#if LANES == 16
typedef uint16_t Mask;
#else
typedef uint8_t Mask;
#endif

constexpr Mask ALL_LANES = (1 << LANES) - 1;

INLINE ivec lane_bits() { return 1 << lane_numbers(); }

// `condition` is the result of a comparison: all ones or zero in each lane.
INLINE Mask to_mask(ivec condition) {
#if defined(USE_AVX512)
  return _mm512_movepi32_mask((__m512i)condition);
#elif defined(USE_AVX2)
  return _mm256_movemask_ps((__m256)condition);
#elif defined(USE_SSE)
  return _mm_movemask_ps((__m128)condition);
#elif defined(USE_NEON)
  return vaddvq_s32((int32x4_t)(condition & lane_bits()));
#else
  Mask mask = 0;
  for (int lane = 0; lane < LANES; lane++) mask |= condition[lane] & 1 << lane;
  return mask;
#endif
}

INLINE Mask load_mask(const Mask* from) {
#ifdef USE_AVX512  // GCC would go by way of an integer register.
  Mask mask;
  asm("kmovw %1, %0" : "=k"(mask) : "m"(*from));
  return mask;
#else
  return *from;
#endif
}

INLINE void store_mask(Mask* to, Mask mask) {
#ifdef USE_AVX512  // GCC would gather several into a vector first.
  asm("kmovw %1, %0" : "=m"(*to) : "k"(mask));
#else
  *(volatile Mask*)to = mask;
#endif
}

#if LANES <= 8
// For each mask, all ones in its lanes. Looking that up takes fewer instructions than computing it.
struct LaneTable {
  alignas(vec) int32_t rows[1 << LANES][LANES] = {};
  constexpr LaneTable() {
    for (int mask = 0; mask <= ALL_LANES; mask++)
      for (int lane = 0; lane < LANES; lane++) rows[mask][lane] = -(mask >> lane & 1);
  }
};
inline constexpr LaneTable LANE_TABLE;

INLINE ivec to_condition(Mask mask) { return *(const ivec*)LANE_TABLE.rows[mask]; }
#else
INLINE ivec to_condition(Mask mask) { return (splat_int(mask) & lane_bits()) != 0; }
#endif

// Zero in the lanes outside the mask.
INLINE vec keep_lanes(Mask mask, vec values) {
#ifdef USE_AVX512
  return _mm512_maskz_mov_ps(mask, values);
#else
  return (vec)(to_condition(mask) & (ivec)values);
#endif
}

// Raises `best` to `value`, and returns the lanes where it rose. Neither may be NaN.
INLINE Mask raise_to(vec& best, vec value) {
#ifdef USE_AVX512
  const Mask wins = _mm512_cmp_ps_mask(value, best, _CMP_GT_OQ);
  best = _mm512_mask_mov_ps(best, wins, value);
  return wins;
#elif defined(USE_AVX2)
  const ivec wins = value > best;
  best = _mm256_max_ps(value, best);
  return to_mask(wins);
#else
  const ivec wins = value > best;
  best = wins ? value : best;
  return to_mask(wins);
#endif
}

// The same for any values.
INLINE Mask raise_to_or_nan(vec& best, vec value) {
#ifdef USE_AVX512
  const Mask numbers = _mm512_cmp_ps_mask(best, best, _CMP_ORD_Q);
  const Mask wins = _mm512_mask_cmp_ps_mask(numbers, value, best, _CMP_NLE_UQ);
  best = _mm512_mask_mov_ps(best, wins, value);
  return wins;
#else
  const ivec wins = beats(value, best);
  best = wins ? value : best;
  return to_mask(wins);
#endif
}

inline NOINLINE vec gather_lanes(Mask mask, const float* from, i64 step) {
  vec values{};
  for (int lane = 0; lane < LANES; lane++)
    if (mask >> lane & 1) values[lane] = from[lane * step];
  return values;
}

inline NOINLINE void scatter_lanes(Mask mask, float* to, i64 step, vec values) {
  for (int lane = 0; lane < LANES; lane++)
    if (mask >> lane & 1) to[lane * step] = values[lane];
}

// These two touch no memory outside the mask. The lanes outside it load as zero.
INLINE vec load_lanes(Mask mask, const float* from) {
#if defined(USE_AVX512)
  return _mm512_maskz_loadu_ps(mask, from);
#elif defined(USE_AVX2)
  return _mm256_maskload_ps(from, (__m256i)to_condition(mask));
#else
  vec values{};
  if (mask == ALL_LANES) return load<vec>(from);
  UNROLL for (int lane = 0; lane < LANES; lane++)
    if (mask >> lane & 1) values[lane] = from[lane];
  return values;
#endif
}

INLINE void store_lanes(Mask mask, float* to, vec values) {
#if defined(USE_AVX512)
  _mm512_mask_storeu_ps(to, mask, values);
#else
  if (mask == ALL_LANES) return store(to, values);
#if defined(USE_AVX2)  // AMD's processors are slow at masked stores, so the usual masks do without
  if (mask == 0xf) _mm_storeu_ps(to, _mm256_castps256_ps128(values));
  else if (mask) _mm256_maskstore_ps(to, (__m256i)to_condition(mask), values);
#else
  UNROLL for (int lane = 0; lane < LANES; lane++)
    if (mask >> lane & 1) to[lane] = values[lane];
#endif
#endif
}

INLINE Mask first_lanes(i64 count) { return (1 << lesser(count, LANES)) - 1; }
