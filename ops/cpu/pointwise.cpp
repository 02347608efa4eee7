// A 1×1 convolution on channels-last float32, after an optional PReLU: a matrix product of
// (pixels, inputs) with a weight of (outputs, inputs).
#include "matmul.h"

// Filled in by ops/thin_conv.py, in this order.
struct Pointwise {
  i64 pixels, inputs, outputs, threads;
};

constexpr i64 CHUNK_PIXELS = 72;  // whole tiles of any height, which stay in the first-level cache

INLINE vec prelu(vec values, float slope) { return values > 0 ? values : values * slope; }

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

// With few pixels, transposing the weight would take longer than the product. So each value is a
// sum of products along the inputs, which must fill whole vectors.
inline void multiply_few_pixels(const Pointwise& s, Range outputs, const float* x,
                                const float* weight, const float* bias, float* out) {
  constexpr int OUTPUTS = 4, PIXELS = LANES / OUTPUTS;
  for (i64 output = outputs.begin; output < outputs.end; output += OUTPUTS)
    for (i64 pixel = 0; pixel < s.pixels; pixel += PIXELS) {
      const float *rows[PIXELS], *filters[OUTPUTS];  // past the end, the last one repeats
  UNROLL for (int p = 0; p < PIXELS; p++) rows[p] = x + lesser(pixel + p, s.pixels - 1) * s.inputs;
      UNROLL for (int o = 0; o < OUTPUTS; o++) filters[o] = weight + lesser(output + o, outputs.end - 1) * s.inputs;
      // The next outputs' filters, of which each tile of pixels fetches a part.
      const float* next = weight + (output + OUTPUTS + pixel / PIXELS % OUTPUTS) * s.inputs;
      vec sums[LANES] = {};
      for (i64 i = 0; i < s.inputs; i += LANES) {
        __builtin_prefetch(next + i, 0, 2);
        vec factors[OUTPUTS];
        UNROLL for (int o = 0; o < OUTPUTS; o++) factors[o] = load<vec>(filters[o] + i);
        UNROLL for (int p = 0; p < PIXELS; p++) {
          const vec values = load<vec>(rows[p] + i);
          UNROLL for (int o = 0; o < OUTPUTS; o++) multiply_add(sums[p * OUTPUTS + o], values, factors[o]);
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
  if (!slope && s.inputs % LANES == 0 && s.pixels * 8 < s.inputs)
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
          pack_transposed(weight + columns.begin * s.inputs, columns.size(), s.inputs, panel, pitch);
          if (bias) pack_rows(bias + columns.begin, 0, 1, columns.size(), panel + s.inputs * pitch, 0);
        });
      for_each_chunk(part_of(s.pixels, parts, task % parts), CHUNK_PIXELS, [&](Range pixels) {
        Product p;
        p.rows = pixels.size(), p.inner = s.inputs;
        p.left = x + pixels.begin * s.inputs, p.left_row = s.inputs, p.left_inner = 1;
        if (slope) {
          pack_rows(p.left, s.inputs, p.rows, s.inputs, activated, padded_inputs,
                    [factor = *slope](vec values) { return prelu(values, factor); });
          p.left = activated, p.left_row = padded_inputs;
        }
        for_each_panel([&](Range columns, float* panel) {
          p.columns = columns.size();
          p.right = panel, p.right_row = pitch;
          p.start = bias ? panel + s.inputs * pitch : nullptr;
          p.out = out + pixels.begin * s.outputs + columns.begin, p.out_row = s.outputs;
          multiply(p);
        });
      });
    }
    return OK;
  });
}

// Takes a gradient back through the PReLU, in place. Returns the gradient of the slope.
inline float prelu_backward(const float* x, float slope, i64 rows, i64 row_step, i64 width,
                            float* grad) {
  vec slope_grad{};
  for (i64 i = 0; i < width; i += LANES) {
    const Mask mask = first_lanes(width - i);
    for (i64 at = i; at < rows * row_step; at += row_step) {
      const vec values = load_lanes(mask, x + at), upstream = load_lanes(mask, grad + at);
      slope_grad += values > 0 ? vec{} : values * upstream;
      store_lanes(mask, grad + at, values > 0 ? upstream : upstream * slope);
    }
  }
  return sum_lanes(slope_grad);
}

// A gradient that is not wanted is null. That of the slope needs that of x.
EXPORT Status pointwise_backward(const Pointwise& s, const float* grad, const float* x,
                                     const float* weight, const float* slope, float* x_grad,
                                     float* weight_grad, float* bias_grad, float* slope_grad) {
  const Bundles bundles{{s.inputs}, s.outputs};
  const Panels& panels = bundles.panels;
  const i64 pitch = panels.pitch, padded_outputs = round_up(s.outputs, LANES);
  // Each part of the pixels has sums of its own. Their number must not depend on the threads.
  constexpr i64 ENOUGH_TASKS = 32;
  i64 parts = 1;
  while (parts * bundles.count < ENOUGH_TASKS && s.pixels / parts >= 2 * greater(CHUNK_PIXELS, s.outputs))
    parts *= 2;
  const i64 part_size = panels.count * bundles.panel_size;
  Buffer<float> weight_sums(weight_grad ? parts * part_size : 0);
  Buffer<float> bias_sums(parts * padded_outputs), slope_sums(parts * bundles.count);
  if (!weight_sums || !bias_sums || !slope_sums) return OUT_OF_MEMORY;
  memset(bias_sums, 0, parts * padded_outputs * sizeof(float));

  const Status status = on_each_thread(s.threads, [&](i64 thread) {
    Buffer<float> packed(bundles.most_panels * bundles.panel_size), inputs(CHUNK_PIXELS * pitch);
    if (!packed || !inputs) return OUT_OF_MEMORY;
    const Range tasks = part_of(bundles.count * parts, s.threads, thread);
    for (i64 task = tasks.begin; task < tasks.end; task++) {
      const i64 part = task % parts;
      const Range bundle = bundles[task / parts], all_pixels = part_of(s.pixels, parts, part);
      auto packed_panel = [&](i64 i) { return packed + (i - bundle.begin) * bundles.panel_size; };
      if (x_grad && (task == tasks.begin || part == 0))
        for (i64 i = bundle.begin; i < bundle.end; i++)
          pack_rows(weight + panels[i].begin, s.inputs, s.outputs, panels[i].size(), packed_panel(i), pitch);
      float slope_sum = 0;
      for_each_chunk(all_pixels, CHUNK_PIXELS, [&](Range pixels) {
        const float* upstream = grad + pixels.begin * s.outputs;
        for (i64 i = bundle.begin; i < bundle.end; i++) {
          const Range columns = panels[i];
          const i64 first = pixels.begin * s.inputs + columns.begin;
          Product p;
          p.columns = columns.size(), p.left = upstream;
          if (x_grad) {
            p.rows = pixels.size(), p.inner = s.outputs;
            p.left_row = s.outputs, p.left_inner = 1;
            p.right = packed_panel(i), p.right_row = pitch;
            p.out = x_grad + first, p.out_row = s.inputs;
            multiply(p);
            if (slope) slope_sum += prelu_backward(x + first, *slope, p.rows, s.inputs, p.columns, p.out);
          }
          if (!weight_grad) continue;
          p.right = inputs, p.right_row = pitch;
          if (slope) {
            pack_rows(x + first, s.inputs, pixels.size(), p.columns, inputs, pitch,
                      [factor = *slope](vec values) { return prelu(values, factor); });
          } else if (panels.count > 1 || pixels.end + LANES > s.pixels) {
            pack_rows(x + first, s.inputs, pixels.size(), p.columns, inputs, pitch);
          } else {  // lanes past a row's end fall on later pixels, and their sums are not used
            p.right = x + first, p.right_row = s.inputs;
          }
          p.rows = s.outputs, p.inner = pixels.size();
          p.left_row = 1, p.left_inner = s.outputs;
          p.out = weight_sums + part * part_size + i * bundles.panel_size, p.out_row = pitch;
          if (pixels.begin > all_pixels.begin) p.start = p.out, p.start_row = pitch;
          multiply(p);
        }
        if (bias_grad && bundle.begin == 0)
          add_columns(upstream, pixels.size(), s.outputs, bias_sums + part * padded_outputs);
      });
      slope_sums[task] = slope_sum;
    }
    return OK;
  });
  if (status != OK) return status;

  const i64 threads = parts * part_size > 1 << 15 ? s.threads : 1;
  parallel_for_even(weight_grad ? panels.count : 0, threads, [&](i64 panel, int) {
    const Range columns = panels[panel];
    for (i64 o = 0; o < s.outputs; o++)
      for (i64 i = 0; i < columns.size(); i += LANES) {
        const float* first = weight_sums + panel * bundles.panel_size + o * pitch + i;
        store_lanes(first_lanes(columns.size() - i), weight_grad + o * s.inputs + columns.begin + i,
                    sum_parts(first, parts, part_size));
      }
  });
  for (i64 o = 0; bias_grad && o < s.outputs; o += LANES)
    store_lanes(first_lanes(s.outputs - o), bias_grad + o, sum_parts(bias_sums + o, parts, padded_outputs));
  if (slope_grad) {
    *slope_grad = 0;
    add_rows(slope_grad, slope_sums.data, parts * bundles.count, 1);
  }
  return OK;
}
