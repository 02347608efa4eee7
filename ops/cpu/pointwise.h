// A 1×1 convolution on channels-last float32, after an optional PReLU: a matrix product of
// (pixels, inputs) with a weight of (outputs, inputs).
#pragma once
#include "matmul.h"

// Filled in by ops/blocks/kernel_calls.py, in this order.
struct Pointwise {
  i64 pixels, inputs, outputs, threads;
};

constexpr i64 CHUNK_PIXELS = 72;  // whole tiles of any height, which stay in the first-level cache

struct Prelu {
  float slope;
  INLINE vec operator()(vec values) const { return values > 0 ? values : values * slope; }
};

// Panels are packed and used in bundles that stay in the cache. A task is one bundle for one part
// of the pixels, and each thread takes a run of tasks.
struct Bundles {
  Panels panels;
  i64 depth;  // the rows of a panel
  i64 panel_size = depth * panels.pitch;
  i64 count = ceil_div(panels.count, greater(1, (64 << 10) / sizeof(float) / panel_size));
  i64 most_panels = ceil_div(panels.count, count);

  Range operator[](i64 bundle) const { return part_of(panels.count, count, bundle); }
};
