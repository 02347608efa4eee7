// A network's first layer: a dense convolution of few channels with "same" padding, on
// channels-last float32. It is a matrix product too thin for general libraries to do well.
#include "matmul.h"

// Filled in by ops/blocks/kernel_calls.py, in this order. The kernel is square and odd.
struct FirstLayer {
  i64 batch, inputs, height, width, outputs, kernel, threads;

  i64 run() const { return kernel * inputs; }  // adjacent inputs under a filter row
  i64 taps() const { return kernel * run(); }
  i64 padded_row() const { return (width + kernel - 1) * inputs; }
  i64 strip_rows() const { return clamp(256 / width, 1, height); }
  i64 strip_size() const { return (strip_rows() + kernel - 1) * padded_row(); }

  // Where a tap of [ky][kx][input] lies in a filter of [input][ky][kx].
  i64 place_in_filter(i64 tap) const { return tap % inputs * kernel * kernel + tap / inputs; }

  // Cuts some rows of the batch into strips that lie in one image, and pads the input under each
  // into `strip`. Calls work(the strip's rows in the batch).
  template <class Work>
  void for_each_strip(const float* x, Range rows, float* strip, Work work) const {
    const i64 border = kernel / 2, row_size = width * inputs;
    while (rows.size() > 0) {
      const i64 top = rows.begin % height;
      const i64 count = lesser(lesser(strip_rows(), rows.size()), height - top);
      memset(strip, 0, strip_size() * sizeof(float));
      for (i64 y = greater(-border, -top); y < lesser(count + border, height - top); y++)
        memcpy(strip + (y + border) * padded_row() + border * inputs,
               x + (rows.begin + y) * row_size, row_size * sizeof(float));
      work(Range{rows.begin, rows.begin + count});
      rows.begin += count;
    }
  }
};

EXPORT Status first_layer_forward(const FirstLayer& s, const float* x, const float* weight,
                                  const float* bias, float* out) {
  const Panels panels{s.outputs};
  const i64 pitch = panels.vectors * LANES, taps = s.taps();
  Buffer<float> packed((taps + 1) * pitch);  // the bias is the last row
  if (!packed) return OUT_OF_MEMORY;
  memset(packed, 0, (taps + 1) * pitch * sizeof(float));
  for (i64 tap = 0; tap < taps; tap++)
    for (i64 o = 0, place = s.place_in_filter(tap); o < s.outputs; o++)
      packed[tap * pitch + o] = weight[o * taps + place];
  if (bias) memcpy(packed + taps * pitch, bias, s.outputs * sizeof(float));

  return on_each_thread(s.threads, [&](i64 thread) {
    Buffer<float> strip(s.strip_size());
    if (!strip) return OUT_OF_MEMORY;
    Product p;
    p.rows = s.width, p.outer = s.kernel, p.inner = s.run();
    p.left_row = s.inputs, p.left_outer = s.padded_row(), p.left_inner = 1;
    p.right_row = pitch, p.out_row = s.outputs;
    s.for_each_strip(x, part_of(s.batch * s.height, s.threads, thread), strip, [&](Range rows) {
      for (i64 panel = 0; panel < panels.count; panel++) {
        const Range columns = panels[panel];
        p.columns = columns.size();
        p.right = packed + columns.begin, p.start = p.right + taps * pitch;
        for (i64 row = rows.begin; row < rows.end; row++) {
          p.left = strip + (row - rows.begin) * s.padded_row();
          p.out = out + row * s.width * s.outputs + columns.begin;
          multiply(p);
        }
      }
    });
    return OK;
  });
}

// There is no gradient of the input.
EXPORT Status first_layer_backward(const FirstLayer& s, const float* grad, const float* x,
                                   float* weight_grad, float* bias_grad) {
  const Panels panels{s.outputs};
  const i64 pitch = panels.vectors * LANES, taps = s.taps(), part_size = (taps + 1) * pitch;
  const i64 all_rows = s.batch * s.height;
  // Each part of the rows has sums of its own. Their number must not depend on the threads.
  const i64 parts = lesser(32, ceil_div(all_rows, s.strip_rows()));
  Buffer<float> sums(parts * part_size);
  if (!sums) return OUT_OF_MEMORY;

  const Status status = on_each_thread(s.threads, [&](i64 thread) {
    Buffer<float> strip(s.strip_size()), last_grads(s.strip_rows() * s.width * pitch);
    if (!strip || !last_grads) return OUT_OF_MEMORY;
    const Range some_parts = part_of(parts, s.threads, thread);
    for (i64 part = some_parts.begin; part < some_parts.end; part++) {
      float* own_sums = sums + part * part_size;
      memset(own_sums, 0, part_size * sizeof(float));
      s.for_each_strip(x, part_of(all_rows, parts, part), strip, [&](Range rows) {
        const i64 pixels = rows.size() * s.width;
        const float* upstream = grad + rows.begin * s.width * s.outputs;
        add_columns(upstream, pixels, s.outputs, own_sums + taps * pitch);
        Product p;
        p.rows = s.run(), p.outer = rows.size(), p.inner = s.width;
        p.left_row = 1, p.left_outer = s.padded_row(), p.left_inner = s.inputs;
        p.right_row = s.outputs, p.start_row = p.out_row = pitch;
        if ((all_rows - rows.end) * s.width < LANES) {  // whole vectors would read past the end
          pack_rows(upstream, s.outputs, pixels, s.outputs, last_grads, pitch);
          upstream = last_grads, p.right_row = pitch;
        }
        for (i64 panel = 0; panel < panels.count; panel++)
          for (i64 ky = 0; ky < s.kernel; ky++) {
            const Range columns = panels[panel];
            p.columns = columns.size();
            p.left = strip + ky * s.padded_row(), p.right = upstream + columns.begin;
            p.start = p.out = own_sums + ky * s.run() * pitch + columns.begin;
            multiply(p);
          }
      });
    }
    return OK;
  });
  if (status != OK) return status;

  add_rows(sums.data, sums + part_size, parts - 1, part_size);
  for (i64 tap = 0; tap < taps; tap++)
    for (i64 o = 0, place = s.place_in_filter(tap); o < s.outputs; o++)
      weight_grad[o * taps + place] = sums[tap * pitch + o];
  if (bias_grad) memcpy(bias_grad, sums + taps * pitch, s.outputs * sizeof(float));
  return OK;
}
