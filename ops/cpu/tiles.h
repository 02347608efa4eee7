// A tile is a run of output pixels in a row, held in registers. Its code is unrolled for its
// width, and for the usual widths and strides of a filter row.
#pragma once
#include "conv.h"
#include "lanes.h"

// A WIDTH of 0 stands for the general code: any width, stride and dilation.
template <int WIDTH_, int STRIDE_>
struct FilterRow {
  static constexpr int WIDTH = WIDTH_, STRIDE = STRIDE_;
  static constexpr int EDGE = WIDTH / 2;  // the columns that "same" padding adds on each side
  static constexpr int WIDEST_TILE =
      WIDTH == 0 || WIDTH == 7 || STRIDE == 2 ? 8 : lesser(12, REGISTERS - WIDTH - 2);
};
using AnyFilterRow = FilterRow<0, 0>;

// Both passes over a block. Those of the unrolled filter rows are compiled in tiles_*.cpp.
template <class Filter>
void pool_block(const struct UnitRun& run, const struct Footprint& footprint);
template <class Filter>
void spread_block(const struct MapRun& run, const Footprint& footprint,
                  const struct ProductList& list);

#define TILES(PREFIX, WIDTH, STRIDE)                                                            \
  PREFIX template void pool_block<FilterRow<WIDTH, STRIDE>>(const UnitRun&, const Footprint&);  \
  PREFIX template void spread_block<FilterRow<WIDTH, STRIDE>>(const MapRun&, const Footprint&, \
                                                              const ProductList&);
#define DEFINE_TILES(WIDTH, STRIDE) TILES(, WIDTH, STRIDE)
#define DECLARE_TILES(WIDTH) TILES(extern, WIDTH, 1) TILES(extern, WIDTH, 2)
DECLARE_TILES(3)
DECLARE_TILES(5)
DECLARE_TILES(7)

template <class Work>
INLINE void with_filter_row(const Conv& s, Work work) {
  auto is = [&](int width, int stride) {
    return s.kernel_w == width && s.stride_w == stride && s.dilation_w == 1;
  };
  if (is(3, 1)) work(FilterRow<3, 1>{});
  else if (is(3, 2)) work(FilterRow<3, 2>{});
  else if (is(5, 1)) work(FilterRow<5, 1>{});
  else if (is(5, 2)) work(FilterRow<5, 2>{});
  else if (is(7, 1)) work(FilterRow<7, 1>{});
  else if (is(7, 2)) work(FilterRow<7, 2>{});
  else work(AnyFilterRow{});
}

inline bool has_unrolled_code(const Conv& s) {
  bool unrolled = false;
  with_filter_row(s, [&](auto filter) { unrolled = filter.WIDTH > 0; });
  return unrolled;
}

// Covers a row with tiles of nearly equal width, calling work(width as a constant, first column).
template <int WIDEST, class Work>
INLINE void for_each_tile(int columns, Work work) {
  for (int x = 0, left = ceil_div(columns, WIDEST); left > 0; left--) {
    const int width = (columns - x) / left;
    with_constant<WIDEST>(width, [&](auto constant) { work(constant, x); });
    x += width;
  }
}

// Where the filters meet a block's packed input. Products with the padding are skipped, unless a
// value is not finite and small: zero times infinity is NaN.
struct Footprint {
  struct Row {
    int32_t first_ky, end_ky;
  };
  const Row* filter_rows;  // for each output row
  i64 rows, columns;       // of the output
  i64 row_step, ky_step;   // in the input
  i64 kernel_w, stride_w, dilation_w;
  Range live_columns;

  Footprint(const Conv& s, const Window& output, const Window& input, const Transfer& transfer,
            bool skip_padding, Row* scratch)
      : filter_rows(scratch),
        rows(output.rows),
        columns(output.columns),
        row_step(s.stride_h * input.columns),
        ky_step(s.dilation_h * input.columns),
        kernel_w(s.kernel_w),
        stride_w(s.stride_w),
        dilation_w(s.dilation_w),
        live_columns(transfer.columns.live) {
    const Range live = skip_padding ? transfer.rows.live : Range{0, input.rows};
    for (i64 y = 0; y < rows; y++) {  // each keeps one filter row at least
      int32_t first = 0, end = s.kernel_h;
      while (first + 1 < end && y * s.stride_h + first * s.dilation_h < live.begin) first++;
      while (first + 1 < end && y * s.stride_h + (end - 1) * s.dilation_h >= live.end) end--;
      scratch[y] = {first, end};
    }
  }
};

// The input pixels under a tile, of which the first and last few may be padding.
template <class Filter, int TILE>
struct Span {
  static constexpr int SIZE = (TILE - 1) * Filter::STRIDE + Filter::WIDTH;
  bool left_is_live, right_is_live;

  Span(const Footprint& footprint, i64 x)
      : left_is_live(x * Filter::STRIDE + Filter::EDGE > footprint.live_columns.begin),
        right_is_live(x * Filter::STRIDE + SIZE - Filter::EDGE < footprint.live_columns.end) {}

  // Calls work(pixel) for each pixel that may not be padding.
  template <class Work>
  INLINE void for_each_pixel(Work work) const {
    if (left_is_live) {
      UNROLL for (int i = 0; i < Filter::EDGE; i++)
        work(i);
    }
    UNROLL for (int i = Filter::EDGE; i < SIZE - Filter::EDGE; i++)
      work(i);
    if (right_is_live) {
      UNROLL for (int i = SIZE - Filter::EDGE; i < SIZE; i++)
        work(i);
    }
  }

  // Calls work(output, kx) for each output of the tile whose filter row covers a pixel.
  template <class Work>
  static INLINE void for_each_tap(int pixel, Work work) {
    UNROLL for (int kx = Filter::WIDTH - 1; kx >= 0; kx--) {
      const int start = pixel - kx;
      if (start >= 0 && start % Filter::STRIDE == 0 && start / Filter::STRIDE < TILE)
        work(start / Filter::STRIDE, kx);
    }
  }
};
