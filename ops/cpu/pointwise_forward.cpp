// The forward pass of a 1×1 convolution.
#include "pointwise.h"

// With few pixels, transposing the weight would take longer than the product. So each value is a
// sum of products along the inputs, which must fill whole vectors.
inline void multiply_few_pixels(const Pointwise& s, Range outputs, const float* x,
                                const float* weight, const float* bias, float* out) {
  constexpr int OUTPUTS = 4, PIXELS = LANES / OUTPUTS;
  for (i64 output = outputs.begin; output < outputs.end; output += OUTPUTS)
    for (i64 pixel = 0; pixel < s.pixels; pixel += PIXELS) {
      const float *rows[PIXELS], *filters[OUTPUTS];  // past the end, the last one repeats
      UNROLL for (int p = 0; p < PIXELS; p++)
        rows[p] = x + lesser(pixel + p, s.pixels - 1) * s.inputs;
      UNROLL for (int o = 0; o < OUTPUTS; o++)
        filters[o] = weight + lesser(output + o, outputs.end - 1) * s.inputs;
      // The next outputs' filters, of which each tile of pixels fetches a part.
      const float* next = weight + (output + OUTPUTS + pixel / PIXELS % OUTPUTS) * s.inputs;
      vec sums[LANES] = {};
      for (i64 i = 0; i < s.inputs; i += LANES) {
        __builtin_prefetch(next + i, 0, 2);
        vec factors[OUTPUTS];
        UNROLL for (int o = 0; o < OUTPUTS; o++)
          factors[o] = load<vec>(filters[o] + i);
        UNROLL for (int p = 0; p < PIXELS; p++) {
          const vec values = load<vec>(rows[p] + i);
          UNROLL for (int o = 0; o < OUTPUTS; o++)
            multiply_add(sums[p * OUTPUTS + o], values, factors[o]);
        }
      }
      float totals[PIXELS][OUTPUTS];
      store(totals, sum_each(sums));
      for (i64 p = 0; p < lesser(PIXELS, s.pixels - pixel); p++)
        for (i64 o = 0; o < lesser(OUTPUTS, outputs.end - output); o++)
          out[(pixel + p) * s.outputs + output + o] = totals[p][o] + (bias ? bias[output + o] : 0);
    }
}

EXPORT Status pointwise_forward(const Pointwise& s, const float* x, const float* weight,
                                const float* bias, const float* slope, float* out) {
  if (!slope && s.inputs % LANES == 0 && s.pixels * (LANES == 16 ? 8 : 32) < s.inputs)
    return on_each_thread(s.threads, [&](i64 thread) {
      multiply_few_pixels(s, part_of(s.outputs, s.threads, thread), x, weight, bias, out);
      return OK;
    });

  const Bundles bundles{{s.outputs}, s.inputs + 1};  // the bias is a panel's last row
  const i64 pitch = bundles.panels.pitch, padded_inputs = round_up(s.inputs, LANES);
  const i64 parts = bundles.count % s.threads == 0 ? 1 : s.threads;
  return on_each_thread(s.threads, [&](i64 thread) {
    Buffer<float> packed(bundles.most_panels * bundles.panel_size);
    Buffer<float> activated(slope ? CHUNK_PIXELS * padded_inputs : 0);
    if (!packed || !activated) return OUT_OF_MEMORY;
    const Range tasks = part_of(bundles.count * parts, s.threads, thread);
    for (i64 task = tasks.begin; task < tasks.end; task++) {
      const Range bundle = bundles[task / parts];
      auto for_each_panel = [&](auto work) {
        for (i64 i = bundle.begin; i < bundle.end; i++)
          work(bundles.panels[i], packed + (i - bundle.begin) * bundles.panel_size);
      };
      if (task == tasks.begin || task % parts == 0)
        for_each_panel([&](Range columns, float* panel) {
          transpose_matrix<PADDED_TARGET>(weight + columns.begin * s.inputs, s.inputs,
                                          columns.size(), s.inputs, panel, pitch);
          if (bias)
            pack_rows(bias + columns.begin, 0, 1, columns.size(), panel + s.inputs * pitch, 0);
        });
      for_each_chunk(part_of(s.pixels, parts, task % parts), CHUNK_PIXELS, [&](Range pixels) {
        Product p;
        p.rows = pixels.size(), p.inner = s.inputs;
        p.left = x + pixels.begin * s.inputs, p.left_row = s.inputs, p.left_inner = 1;
        p.upcoming = x + pixels.end * s.inputs, p.upcoming_count = p.rows * s.inputs;
        if (slope) {
          pack_rows(p.left, s.inputs, p.rows, s.inputs, activated, padded_inputs, Prelu{*slope});
          p.left = activated, p.left_row = padded_inputs;
        }
        for_each_panel([&](Range columns, float* panel) {
          p.columns = columns.size();
          p.right = panel, p.right_row = pitch;
          p.start = bias ? panel + s.inputs * pitch : nullptr;
          p.out = out + pixels.begin * s.outputs + columns.begin, p.out_row = s.outputs;
          multiply(p);
          p.upcoming = nullptr, p.upcoming_count = 0;
        });
      });
    }
    return OK;
  });
}
