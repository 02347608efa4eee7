// The matrix product, in tiles that stay in registers.
#include "matmul.h"

// With HALF_LAST, only the first half of a row's last vector is needed.
template <int ROWS, int VECTORS, bool HALF_LAST>
NOINLINE void multiply_tiles(const Product& product, Range rows) {
  const Product p = product;  // a copy, which the stores cannot alias
  const Mask last = first_lanes(p.columns - (VECTORS - 1) * LANES);
  const i64 per_row = p.upcoming_count / p.rows, per_step = ceil_div(ROWS * per_row, p.inner);
  for (i64 row = rows.begin; row < rows.end; row += ROWS) {
    const float* upcoming = p.upcoming ? p.upcoming + row * per_row : p.left;
    vec sums[ROWS][VECTORS];
    UNROLL for (int i = 0; i < ROWS * VECTORS; i++) {
      const int r = i / VECTORS, v = i % VECTORS;
      sums[r][v] = p.start ? load<vec>(p.start + (row + r) * p.start_row + v * LANES) : vec{};
      __builtin_prefetch(p.out + (row + r) * p.out_row + v * LANES, 1);
    }
    const float* right = p.right;
    const float* run = p.left + row * p.left_row;
    i64 runs = p.outer;
    do {
      const float* left = run;
      i64 steps = p.inner;
      do {
        if (VECTORS > 1) __builtin_prefetch(upcoming, 0, 2), upcoming += per_step;
        vec factors[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++)
          factors[v] = load<vec>(right + v * LANES);
        UNROLL for (int r = 0; r < ROWS; r++) {
          const vec value = splat(left[r * p.left_row]);
          UNROLL for (int v = 0; v < VECTORS; v++) {
            if (HALF_LAST && v == VECTORS - 1) multiply_add_half(sums[r][v], value, factors[v]);
            else if (VECTORS == 1)
              sums[r][v] += value * factors[v];  // one instruction, with the load
            else multiply_add(sums[r][v], value, factors[v]);
          }
        }
        left += p.left_inner, right += p.right_row;
      } while (--steps);
      run += p.left_outer;
    } while (--runs);
    float* out = p.out + row * p.out_row;
    UNROLL for (int r = 0; r < ROWS; r++, out += p.out_row) {
      UNROLL for (int v = 0; v + 1 < VECTORS; v++)
        store(out + v * LANES, sums[r][v]);
      store_lanes(last, out + (VECTORS - 1) * LANES, sums[r][VECTORS - 1]);
    }
  }
}

// Covers the rows with tiles of nearly equal height.
template <int VECTORS, bool HALF_LAST>
INLINE void multiply_rows(const Product& p) {
  constexpr int TALLEST = lesser(VECTORS == 1 ? 9 : 8, (REGISTERS - 1 - VECTORS) / VECTORS);
  const int tiles = ceil_div(p.rows, TALLEST), height = (int)p.rows / tiles;
  const i64 in_taller = (p.rows - tiles * height) * (height + 1);
  auto cover = [&](int tile_height, Range rows) {
    with_constant<TALLEST>(tile_height, [&](auto constant) {
      multiply_tiles<decltype(constant)::value, VECTORS, HALF_LAST>(p, rows);
    });
  };
  if (in_taller > 0) cover(height + 1, {0, in_taller});
  cover(height, {in_taller, p.rows});
}

void multiply(const Product& p) {
  with_constant<PANEL_VECTORS>(ceil_div(p.columns, LANES), [&](auto constant) {
    constexpr int VECTORS = decltype(constant)::value;
    if constexpr (HAS_HALF_VECTORS && VECTORS < PANEL_VECTORS)
      if (p.columns <= VECTORS * LANES - LANES / 2) return multiply_rows<VECTORS, true>(p);
    multiply_rows<VECTORS, false>(p);
  });
}
