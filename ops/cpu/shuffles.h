// Work across the lanes of vectors: transposes and sums.
#pragma once
#include <utility>

#include "simd.h"

// A pattern says where each lane of a result comes from. Lanes of `b` count from LANES.
template <class Pattern, int... LANE>
INLINE vec shuffle(vec a, vec b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(LANE)...);
#else
  return __builtin_shuffle(a, b, ivec{Pattern::source(LANE)...});
#endif
}

template <class Pattern>
INLINE vec shuffle(vec a, vec b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, LANES>{});
}

// Runs of RUN lanes from `a` and `b` in turn: their even runs (HALF = 0), or their odd ones.
template <int RUN, int HALF>
struct Runs {
  static constexpr int source(int lane) {
    return (lane & ~RUN) + HALF * RUN + (lane & RUN ? LANES : 0);
  }
};

// In each four lanes: a0 b0 a1 b1 (HALF = 0), or a2 b2 a3 b3.
template <int HALF>
struct Zip {
  static constexpr int source(int lane) {
    return lane / 4 * 4 + HALF * 2 + lane % 4 / 2 + lane % 2 * LANES;
  }
};

// In each four lanes: a0 a2 b0 b2 (HALF = 0), or a1 a3 b1 b3.
template <int HALF>
struct Unzip {
  static constexpr int source(int lane) {
    return lane / 4 * 4 + HALF + lane % 2 * 2 + lane % 4 / 2 * LANES;
  }
};

template <int RUN>
INLINE void exchange_runs(vec (&rows)[LANES]) {
  if constexpr (RUN < LANES) {
    UNROLL for (int i = 0; i < LANES; i++) {
      if (i & RUN) continue;
      const vec a = rows[i], b = rows[i + RUN];
      rows[i] = shuffle<Runs<RUN, 0>>(a, b);
      rows[i + RUN] = shuffle<Runs<RUN, 1>>(a, b);
    }
    exchange_runs<2 * RUN>(rows);
  }
}

// Transposes each 4×4 square, and then the grid of squares.
INLINE void transpose(vec (&rows)[LANES]) {
  UNROLL for (int i = 0; i < LANES; i += 4) {
    const vec low01 = shuffle<Zip<0>>(rows[i], rows[i + 1]);
    const vec high01 = shuffle<Zip<1>>(rows[i], rows[i + 1]);
    const vec low23 = shuffle<Zip<0>>(rows[i + 2], rows[i + 3]);
    const vec high23 = shuffle<Zip<1>>(rows[i + 2], rows[i + 3]);
    rows[i] = shuffle<Runs<2, 0>>(low01, low23);
    rows[i + 1] = shuffle<Runs<2, 1>>(low01, low23);
    rows[i + 2] = shuffle<Runs<2, 0>>(high01, high23);
    rows[i + 3] = shuffle<Runs<2, 1>>(high01, high23);
  }
  exchange_runs<4>(rows);
}

// Lane i of the result is the sum of the lanes of rows[i].
template <int COUNT = LANES>
INLINE vec sum_each(const vec* rows) {
  if constexpr (COUNT == 1) {
    return *rows;
  } else {
    const vec a = sum_each<COUNT / 2>(rows), b = sum_each<COUNT / 2>(rows + COUNT / 2);
    if constexpr (COUNT <= 4) return shuffle<Unzip<0>>(a, b) + shuffle<Unzip<1>>(a, b);
    else return shuffle<Runs<COUNT / 2, 0>>(a, b) + shuffle<Runs<COUNT / 2, 1>>(a, b);
  }
}

INLINE float sum_lanes(vec values) {
  float sum = 0;
  UNROLL for (int lane = 0; lane < LANES; lane++)
    sum += values[lane];
  return sum;
}
