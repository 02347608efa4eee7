// The sizes of the fused convolution, and what both kinds of its kernels share.
#pragma once
#include "runtime.h"

// Filled in by ops/cpu/__init__.py, in this order.
struct Conv {
  i64 batch, channels, filters, pool_size, outputs;
  i64 kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w, pad_top, pad_left;
  i64 out_h, out_w, channels_last, threads;

  i64 maps() const { return channels * filters; }
  i64 units() const { return maps() / pool_size; }
  i64 units_per_output() const { return units() / outputs; }
  i64 taps() const { return kernel_h * kernel_w; }
  i64 input_rows(i64 rows) const { return (rows - 1) * stride_h + (kernel_h - 1) * dilation_h + 1; }
  i64 input_columns(i64 columns) const {
    return (columns - 1) * stride_w + (kernel_w - 1) * dilation_w + 1;
  }
};

// What one slot of a unit pools.
struct Wire {
  int32_t map, channel;
};

// Where a map's gradient comes from.
struct Source {
  int32_t output, unit, slot;
};

// Turns a sum of `count` units into their mean, or the gradient of a mean into that of each unit.
inline void divide(vec* values, i64 size, i64 count) {
  if (count == 1) return;
  const float divisor = count, inverse = 1 / divisor;
  const bool inverse_is_exact = (count & (count - 1)) == 0;
  for (i64 i = 0; i < size; i++)
    values[i] = inverse_is_exact ? values[i] * inverse : values[i] / divisor;
}

// `totals` is [map][taps + 1]. A gradient that is not wanted is null.
inline void write_filter_grads(const Conv& s, const float* totals, float* weight_grad,
                               float* bias_grad) {
  for (i64 map = 0; map < s.maps(); map++) {
    const float* sums = totals + map * (s.taps() + 1);
    if (weight_grad) memcpy(weight_grad + map * s.taps(), sums, s.taps() * sizeof(float));
    if (bias_grad) bias_grad[map] = sums[s.taps()];
  }
}
