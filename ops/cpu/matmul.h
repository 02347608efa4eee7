// Matrix products whose right factor is a panel: a few vectors wide, and padded to whole vectors.
#pragma once
#include "masks.h"
#include "runtime.h"
#include "shuffles.h"

constexpr int PANEL_VECTORS = REGISTERS == 32 ? 4 : 3;
constexpr i64 PANEL = PANEL_VECTORS * LANES;

// out[r][c] = start[r][c] + Σ_i Σ_j left[r, i, j] · right[i][j][c], for at most PANEL columns.
// Each row of `right` and `start` must be readable up to a whole number of vectors.
struct Product {
  i64 rows, columns, outer = 1, inner;
  const float* left;
  i64 left_row, left_outer = 0, left_inner;
  const float* right;
  i64 right_row;
  const float* start = nullptr;  // null for zeros
  i64 start_row = 0;
  float* out;
  i64 out_row;
};

// With HALF_LAST, only the first half of a row's last vector is needed.
template <int ROWS, int VECTORS, bool HALF_LAST>
NOINLINE void multiply_tiles(const Product& product, Range rows) {
  const Product p = product;  // a copy, which the stores cannot alias
  const Mask last = first_lanes(p.columns - (VECTORS - 1) * LANES);
  for (i64 row = rows.begin; row < rows.end; row += ROWS) {
    vec sums[ROWS][VECTORS];
  UNROLL for (int i = 0; i < ROWS * VECTORS; i++) {
      const int r = i / VECTORS, v = i % VECTORS;
      sums[r][v] = p.start ? load<vec>(p.start + (row + r) * p.start_row + v * LANES) : vec{};
    }
    const float* right = p.right;
    const float* run = p.left + row * p.left_row;
    i64 runs = p.outer;
    do {
      const float* left = run;
      i64 steps = p.inner;
      do {
        vec factors[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) factors[v] = load<vec>(right + v * LANES);
        UNROLL for (int r = 0; r < ROWS; r++) {
          const vec value = splat(left[r * p.left_row]);
          UNROLL for (int v = 0; v < VECTORS; v++) {
            if (HALF_LAST && v == VECTORS - 1) multiply_add_half(sums[r][v], value, factors[v]);
            else if (VECTORS == 1) sums[r][v] += value * factors[v];  // one instruction, with the load
            else multiply_add(sums[r][v], value, factors[v]);
          }
        }
        left += p.left_inner, right += p.right_row;
      } while (--steps);
      run += p.left_outer;
    } while (--runs);
    float* out = p.out + row * p.out_row;
    UNROLL for (int r = 0; r < ROWS; r++, out += p.out_row) {
      UNROLL for (int v = 0; v + 1 < VECTORS; v++) store(out + v * LANES, sums[r][v]);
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

inline void multiply(const Product& p) {
  with_constant<PANEL_VECTORS>(ceil_div(p.columns, LANES), [&](auto constant) {
    constexpr int VECTORS = decltype(constant)::value;
    if constexpr (HAS_HALF_VECTORS && VECTORS < PANEL_VECTORS)
      if (p.columns <= VECTORS * LANES - LANES / 2) return multiply_rows<VECTORS, true>(p);
    multiply_rows<VECTORS, false>(p);
  });
}

// The columns of a matrix, cut into panels of nearly equal width.
struct Panels {
  i64 columns, vectors = ceil_div(columns, LANES), count = ceil_div(vectors, PANEL_VECTORS);
  i64 pitch = ceil_div(vectors, count) * LANES;  // of a packed panel's rows

  Range operator[](i64 panel) const {
    const Range some = part_of(vectors, count, panel);
    return {some.begin * LANES, lesser(some.end * LANES, columns)};
  }
};

// Copies rows of `width` values, each through a function of vectors, and pads them with zeros.
template <class Function>
INLINE void pack_rows(const float* from, i64 from_row, i64 rows, i64 width, float* to, i64 to_row,
                      Function function) {
  const i64 whole = width / LANES * LANES;
  const Mask rest = first_lanes(width - whole);
  for (i64 row = 0; row < rows; row++, from += from_row, to += to_row) {
    for (i64 i = 0; i < whole; i += LANES) store(to + i, function(load<vec>(from + i)));
    if (rest) store(to + whole, function(load_lanes(rest, from + whole)));
  }
}

inline void pack_rows(const float* from, i64 from_row, i64 rows, i64 width, float* to, i64 to_row) {
  pack_rows(from, from_row, rows, width, to, to_row, [](vec values) { return values; });
}

// to[i][r] = from[r][i] for `rows` rows of `length` values, padded with zeros to whole vectors.
inline void pack_transposed(const float* from, i64 rows, i64 length, float* to, i64 to_row) {
  for (i64 row = 0; row < rows; row += LANES)
    for (i64 i = 0; i < length; i += LANES) {
      vec square[LANES];
      UNROLL for (int r = 0; r < LANES; r++) {
        const Mask mask = row + r < rows ? first_lanes(length - i) : 0;
        square[r] = load_lanes(mask, from + (row + r) * length + i);
      }
      transpose(square);
      UNROLL for (int j = 0; j < LANES; j++) {
        if (i + j < length) store(to + (i + j) * to_row + row, square[j]);
      }
    }
}

// Adds the rows of a matrix to `sums`, which is padded to whole vectors.
inline void add_columns(const float* from, i64 rows, i64 width, float* sums) {
  for (i64 i = 0; i < width; i += LANES) {
    const Mask mask = first_lanes(width - i);
    auto at = [&](i64 row) { return load_lanes(mask, from + row * width + i); };
    vec parts[4] = {};
    i64 row = 0;
    for (; row + 4 <= rows; row += 4) {
      UNROLL for (int j = 0; j < 4; j++) parts[j] += at(row + j);
    }
    for (; row < rows; row++) parts[0] += at(row);
    store(sums + i, load<vec>(sums + i) + ((parts[0] + parts[1]) + (parts[2] + parts[3])));
  }
}

// The sum of `count` vectors that lie `step` values apart.
INLINE vec sum_parts(const float* first, i64 count, i64 step) {
  vec sum = load<vec>(first);
  for (i64 part = 1; part < count; part++) sum += load<vec>(first + part * step);
  return sum;
}
