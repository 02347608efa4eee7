// The backward pass of a block, as a list of products of rows: a row of gradients meets a row of
// the input and a row of the filter. Products with rows of padding are left out.
#pragma once
#include "tiles.h"
#include "winograd.h"

struct RowProduct {
  int32_t pixel, tap;  // where the two rows start
};

// One output row, or a pair of them. Its products are sorted by blend.
struct RowStep {
  int32_t y, rows;
  int32_t begin, ends[BLENDS];
};

struct ProductList {
  Buffer<RowStep> steps;
  Buffer<RowProduct> products;
  i64 step_count = 0;

  ProductList(i64 most_rows, i64 kernel_h) : steps(most_rows), products(2 * most_rows * kernel_h) {}
  explicit operator bool() const { return steps && products; }

  void list_plain(const Footprint& footprint) {
    int32_t count = 0;
    for (step_count = 0; step_count < footprint.rows; step_count++) {
      const int32_t y = step_count, begin = count;
      for (i64 ky = footprint.filter_rows[y].first_ky; ky < footprint.filter_rows[y].end_ky; ky++)
        products[count++] = {int32_t(y * footprint.row_step + ky * footprint.ky_step),
                             int32_t(ky * footprint.kernel_w)};
      steps[y] = {y, 1, begin, {count, count, count, count}};
    }
  }

  void list_transformed(const Winograd& winograd, Range live_rows) {
    int32_t count = 0;
    step_count = 0;
    for (int32_t y = 0; y < winograd.output_rows; y += 2) {
      RowStep& step = steps[step_count++];
      step = {y, (int32_t)lesser(2, winograd.output_rows - y), count, {}};
      for (int blend = FIRST; blend < BLENDS; blend++) {
        for_each_part(winograd.kernel_h, [&](auto part, i64 ky, i64 first_product) {
          for (int i = 0; i < part.ROWS + step.rows - 1; i++) {
            bool live = false;
            for (int j = 0; j <= part.ROWS; j++)
              live |= part.INPUT[i][j] != 0 && live_rows.holds(y + ky + j);
            if (!live || part.BLEND[i] != blend) continue;
            const i64 product = first_product + i, row = y / 2 * winograd.products() + product;
            products[count++] = {int32_t(row * winograd.input_columns),
                                 int32_t(product * winograd.kernel_w)};
          }
        });
        step.ends[blend] = count;
      }
    }
  }
};
