// What the forward and backward passes of the fused convolution share.
#pragma once
#include "lanes.h"

// Filled in by ops/cpu/__init__.py, in this order.
struct Conv {
  i64 batch, channels, filters, pool_size, outputs;
  i64 kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w, pad_top, pad_left;
  i64 padded_w, out_h, out_w, threads;

  i64 maps() const { return channels * filters; }
  i64 units() const { return maps() / pool_size; }
  i64 units_per_output() const { return units() / outputs; }
  i64 taps() const { return kernel_h * kernel_w; }
  i64 groups() const { return ceil_div(batch, LANES); }
  i64 input_rows(i64 rows) const { return (rows - 1) * stride_h + (kernel_h - 1) * dilation_h + 1; }

  // The kernel width if it has unrolled code, else 0 for the general code.
  int unrolled_width() const {
    return stride_w == 1 && dilation_w == 1 && (kernel_w == 3 || kernel_w == 5) ? kernel_w : 0;
  }

  // Output rows worked on at once: about `pixels` of them, in blocks of even height.
  i64 block_rows(i64 pixels) const {
    i64 rows = Group(0, batch, out_h).rows;
    return ceil_div(rows, ceil_div(rows, greater(1, pixels / out_w)));
  }

  Window output_window(const Group& group, Range rows) const {
    return {rows.begin, rows.size(), group.rows};
  }

  Window input_window(const Group& group, Range rows) const {
    return {rows.begin * stride_h - pad_top, input_rows(rows.size()), group.rows * stride_h};
  }

  // The rows of that window that may hold more than padding.
  Range live_rows(const Group& group, Window window, i64 height) const {
    if (group.bands > 1) return {0, window.rows};
    return {greater(0, -window.first_row), lesser(window.rows, height - window.first_row)};
  }

  // Winners are bytes, laid out as [group][unit][row][column][lane].
  i64 winner_offset(const Group& group, i64 unit, i64 row) const {
    return (group.first_image * units() * out_h + (unit * group.rows + row) * LANES) * out_w;
  }
};

// Channels packed or unpacked together: a cache line of a channels-last tensor.
constexpr i64 CHANNEL_CHUNK = 16;

// A tile is a run of pixels in a row whose sums stay in registers.
constexpr int WIDEST_TILE = REGISTERS == 32 ? 12 : 9;

template <int VALUE>
struct Constant {
  static constexpr int value = VALUE;
};

template <int WIDTH = WIDEST_TILE, class Work>
INLINE void with_tile_width(i64 width, Work work) {
  if (width == WIDTH) work(Constant<WIDTH>{});
  else if constexpr (WIDTH > 1) with_tile_width<WIDTH - 1>(width, work);
}

// Covers a row with tiles of nearly equal width, calling work(width as a constant, first column).
template <class Work>
INLINE void for_each_tile(int columns, Work work) {
  for (int x = 0, left = ceil_div(columns, WIDEST_TILE); left > 0; left--) {
    int width = (columns - x) / left;
    with_tile_width(width, [&](auto constant) { work(constant, x); });
    x += width;
  }
}

template <class Work>
INLINE void with_kernel_width(int unrolled_width, Work work) {
  if (unrolled_width == 3) work(Constant<3>{});
  else if (unrolled_width == 5) work(Constant<5>{});
  else work(Constant<0>{});
}

// sums[t] += the product of one filter row with the pixels under output t.
// Both branches add in the same order, so that they round alike.
template <int KW, int TILE>
INLINE void add_filter_row(vec (&sums)[TILE], const vec* pixels, const float* weights, i64 kernel_w,
                           i64 stride, i64 dilation) {
  if constexpr (KW == 0) {
    for (i64 kx = 0; kx < kernel_w; kx++) {
      vec weight = splat(weights[kx]);
      UNROLL for (int t = 0; t < TILE; t++)
        sums[t] += weight * pixels[t * stride + kx * dilation];
    }
  } else {
    vec row[KW];
    UNROLL for (int kx = 0; kx < KW; kx++)
      row[kx] = splat(weights[kx]);
    UNROLL for (int x = 0; x < TILE + KW - 1; x++) {
      vec pixel = pixels[x];
      UNROLL for (int kx = KW - 1; kx >= 0; kx--)
        if (x - kx >= 0 && x - kx < TILE) multiply_add(sums[x - kx], row[kx], pixel);
    }
  }
}
