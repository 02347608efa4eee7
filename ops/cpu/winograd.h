// Winograd's algorithm down the columns, for the backward pass. Two output rows under three filter
// rows take four products of rows in place of six, and under two filter rows three in place of
// four. Taller filters are cut into such parts. The factors are ±1 and ±1/2, so little precision
// is lost. The forward pass does without it: there, rounding decides who wins a near tie.
#pragma once
#include "runtime.h"

// What a product takes of the gradients of its two output rows.
enum Blend { FIRST, SUM, DIFFERENCE, SECOND, BLENDS };

// Each row of these tables is one product.
struct TwoRows {
  static constexpr int ROWS = 2;
  static constexpr Blend BLEND[3] = {FIRST, SUM, SECOND};
  static constexpr float INPUT[3][4] = {{1, -1, 0}, {0, 1, 0}, {0, -1, 1}};
  static constexpr float FILTER[3][4] = {{1, 0}, {1, 1}, {0, 1}};
};

struct ThreeRows {
  static constexpr int ROWS = 3;
  static constexpr Blend BLEND[4] = {FIRST, SUM, DIFFERENCE, SECOND};
  static constexpr float INPUT[4][4] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}};
  static constexpr float FILTER[4][4] = {{1, 0, 0}, {.5, .5, .5}, {.5, -.5, .5}, {0, 0, 1}};
};

// Calls work(part, its first filter row, its first product) for each part of a filter.
template <class Work>
INLINE void for_each_part(i64 kernel_h, Work work) {
  i64 ky = 0, product = 0;
  for (; (kernel_h - ky) % 3; ky += 2, product += 3) work(TwoRows{}, ky, product);
  for (; ky < kernel_h; ky += 3, product += 4) work(ThreeRows{}, ky, product);
}

INLINE i64 product_count(i64 kernel_h) { return kernel_h + ceil_div(kernel_h, 3); }

// to = table · from, on rows of `width` values.
template <int TO, int FROM, class T>
INLINE void combine_rows(const float (*table)[4], const T* from, T* to, i64 width) {
  for (i64 x = 0; x < width; x++) {
    T values[FROM];
    UNROLL for (int j = 0; j < FROM; j++)
      values[j] = from[j * width + x];
    UNROLL for (int i = 0; i < TO; i++) {
      T sum = -T{};  // adding to minus zero costs nothing
      UNROLL for (int j = 0; j < FROM; j++)
        if (table[i][j] != 0) sum += table[i][j] * values[j];
      to[i * width + x] = sum;
    }
  }
}

// to += the transposed table · from: the gradient of combine_rows.
template <int TO, int FROM, class T>
INLINE void add_back_rows(const float (*table)[4], const T* from, T* to, i64 width) {
  for (i64 x = 0; x < width; x++) {
    T values[FROM];
    UNROLL for (int i = 0; i < FROM; i++)
      values[i] = from[i * width + x];
    UNROLL for (int j = 0; j < TO; j++) {
      T sum = to[j * width + x];
      UNROLL for (int i = 0; i < FROM; i++)
        if (table[i][j] != 0) sum += table[i][j] * values[i];
      to[j * width + x] = sum;
    }
  }
}

// The transforms for one block. A transformed plane has a row for each product of each pair of
// output rows. An odd row at the end has no second row, and needs no last product of a part.
struct Winograd {
  i64 kernel_h, kernel_w, output_rows, input_columns;

  i64 products() const { return product_count(kernel_h); }
  i64 plane_size() const { return ceil_div(output_rows, 2) * products() * input_columns; }

  // Calls work(part, has a second row, its first pixel in the input, and in a transformed plane).
  template <class Work>
  INLINE void for_each_input_part(Work work) const {
    for (i64 y = 0; y < output_rows; y += 2)
      for_each_part(kernel_h, [&](auto part, i64 ky, i64 product) INLINE_LAMBDA {
        const i64 row = y / 2 * products() + product;
        work(part, y + 1 < output_rows, (y + ky) * input_columns, row * input_columns);
      });
  }

  NOINLINE void transform_input(const vec* input, vec* transformed) const {
    for_each_input_part([&](auto part, bool pair, i64 plain, i64 at) INLINE_LAMBDA {
      constexpr int N = part.ROWS;
      if (pair)
        combine_rows<N + 1, N + 1>(part.INPUT, input + plain, transformed + at, input_columns);
      else combine_rows<N, N>(part.INPUT, input + plain, transformed + at, input_columns);
    });
  }

  NOINLINE void add_to_input_grad(const vec* transformed, vec* grad) const {
    for_each_input_part([&](auto part, bool pair, i64 plain, i64 at) INLINE_LAMBDA {
      constexpr int N = part.ROWS;
      if (pair)
        add_back_rows<N + 1, N + 1>(part.INPUT, transformed + at, grad + plain, input_columns);
      else add_back_rows<N, N>(part.INPUT, transformed + at, grad + plain, input_columns);
    });
  }

  void transform_filter(const float* filter, float* transformed) const {
    for_each_part(kernel_h, [&](auto part, i64 ky, i64 product) INLINE_LAMBDA {
      combine_rows<part.ROWS + 1, part.ROWS>(part.FILTER, filter + ky * kernel_w,
                                             transformed + product * kernel_w, kernel_w);
    });
  }

  void add_to_filter_grad(const float* transformed, float* grad) const {
    for_each_part(kernel_h, [&](auto part, i64 ky, i64 product) INLINE_LAMBDA {
      add_back_rows<part.ROWS, part.ROWS + 1>(part.FILTER, transformed + product * kernel_w,
                                              grad + ky * kernel_w, kernel_w);
    });
  }
};
