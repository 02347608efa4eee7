// Vectors across the channels of a channels-last tensor.
#pragma once
#include "runtime.h"

typedef float octet __attribute__((vector_size(32)));
typedef float quad __attribute__((vector_size(16)));

template <class V>
constexpr int WIDTH = sizeof(V) / sizeof(float);

// Calls work with a value of the widest vector type that the channels fill. Needs four channels.
template <class Work>
INLINE void with_vector_type(i64 channels, Work work) {
  if (channels >= LANES) return work(vec{});
  if constexpr (LANES > 8)
    if (channels >= 8) return work(octet{});
  if constexpr (LANES > 4) work(quad{});
}

// The last vector overlaps the one before it, so work on a vector must be safe to repeat.
template <class V>
INLINE i64 first_channel(i64 vector, i64 channels) {
  return lesser(vector * WIDTH<V>, channels - WIDTH<V>);
}

// Calls work(a value of the vector type, its first channel) for each vector of a pixel.
template <class Work>
INLINE void for_each_vector(i64 channels, Work work) {
  with_vector_type(channels, [&](auto zero) {
    using V = decltype(zero);
    for (i64 i = 0; i * WIDTH<V> < channels; i++) work(zero, first_channel<V>(i, channels));
  });
}
