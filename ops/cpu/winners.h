// Which map of each unit won. The winner's slot is stored in binary, as one plane of masks for
// each bit: [block][unit][bit][pixel]. That is one bit a unit for pools of 2, and two for 3 or 4.
#pragma once
#include "masks.h"

typedef Mask MaskRun __attribute__((vector_size(sizeof(vec))));
constexpr i64 MASK_RUN = sizeof(MaskRun) / sizeof(Mask);

inline i64 winner_bits(i64 pool_size) {
  i64 bits = 0;
  while (1 << bits < pool_size) bits++;
  return bits;
}

// `rises` has a plane for each slot but the first: the lanes where it beat all earlier slots.
// Up to a MaskRun past the end of `rises` is read, and likewise written past `winners`.
inline void encode_winners(const Mask* rises, i64 pool_size, i64 bits, i64 pixels, Mask* winners) {
  for (i64 bit = 0; bit < bits; bit++)
    for (i64 i = 0; i < pixels; i += MASK_RUN) {
      MaskRun plane{};
      for (i64 slot = 1; slot < pool_size; slot++) {
        const MaskRun rose = load<MaskRun>(rises + (slot - 1) * pixels + i);
        plane = slot >> bit & 1 ? plane | rose : plane & ~rose;
      }
      store(winners + bit * pixels + i, plane);
    }
}

// The lanes that one slot won. It also overruns both arrays by up to a MaskRun.
INLINE void decode_winners(const Mask* winners, i64 slot, i64 bits, i64 pixels, Mask* won) {
  for (i64 i = 0; i < pixels; i += MASK_RUN) {
    MaskRun matches = MaskRun{} + ALL_LANES;
    for (i64 bit = 0; bit < bits; bit++) {
      const Mask flip = (slot >> bit & 1) - 1;
      matches &= load<MaskRun>(winners + bit * pixels + i) ^ flip;
    }
    store(won + i, matches);
  }
}
