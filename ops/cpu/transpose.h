// Transposes a matrix, a square of vectors at a time.
#pragma once
#include "masks.h"
#include "runtime.h"
#include "shuffles.h"

// The side whose rows may be read or written up to a whole number of vectors. A padded target gets
// zeros there.
enum Padded { PADDED_SOURCE, PADDED_TARGET };

template <Padded PADDED>
INLINE void transpose_square(const float* from, i64 from_row, i64 rows, i64 columns, float* to,
                             i64 to_row) {
  const bool reads_all = PADDED == PADDED_SOURCE || columns == LANES;
  const bool writes_all = PADDED == PADDED_TARGET || rows == LANES;
  vec square[LANES] = {};
  UNROLL for (int i = 0; i < LANES; i++, advance(from, from_row)) {
    if (i == rows) break;
    square[i] = reads_all ? load<vec>(from) : load_lanes(first_lanes(columns), from);
  }
  transpose(square);
  UNROLL for (int i = 0; i < LANES; i++, advance(to, to_row)) {
    if (i == columns) break;
    if (writes_all) store(to, square[i]);
    else store_lanes(first_lanes(rows), to, square[i]);
  }
}

// to[column][row] = from[row][column]
template <Padded PADDED>
NOINLINE void transpose_matrix(const float* from, i64 from_row, i64 rows, i64 columns, float* to,
                               i64 to_row) {
  for (i64 row = 0; row < rows; row += LANES)
    for (i64 column = 0; column < columns; column += LANES) {
      auto move = [&](i64 some_rows, i64 some_columns) INLINE_LAMBDA {
        transpose_square<PADDED>(from + row * from_row + column, from_row, some_rows, some_columns,
                                 to + column * to_row + row, to_row);
      };
      if (row + LANES <= rows && column + LANES <= columns) move(LANES, LANES);
      else move(lesser(rows - row, LANES), lesser(columns - column, LANES));
    }
}
