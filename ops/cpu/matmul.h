// Matrix products whose right factor is a panel: a few vectors wide, and padded to whole vectors.
#pragma once
#include "transpose.h"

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
  const float* upcoming = nullptr;  // values to prefetch meanwhile, a few at each step
  i64 upcoming_count = 0;
};

void multiply(const Product& product);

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

// Adds the rows of a matrix to `sums`, which is padded to whole vectors.
inline void add_columns(const float* from, i64 rows, i64 width, float* sums) {
  for (i64 i = 0; i < width; i += LANES) {
    const Mask mask = first_lanes(width - i);
    auto at = [&](i64 row) { return load_lanes(mask, from + row * width + i); };
    vec parts[4] = {};
    i64 row = 0;
    for (; row + 4 <= rows; row += 4) {
      UNROLL for (int j = 0; j < 4; j++)
        parts[j] += at(row + j);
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
