// The sizes of the fused convolution.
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
