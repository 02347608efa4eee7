// The gradients of a 1×1 convolution.
#include "pointwise.h"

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

// The tensors of one backward pass, and its sums. A gradient that is not wanted is null.
struct PointwiseBackward {
  const Pointwise& s;
  const float *grad, *x, *weight, *slope;
  float *x_grad, *weight_grad, *bias_grad, *slope_grad;

  const Bundles bundles{{s.inputs}, s.outputs};
  const i64 pitch = bundles.panels.pitch, padded_outputs = round_up(s.outputs, LANES);
  // Each part of the pixels has sums of its own, unless one part can sum in the gradient itself.
  const i64 parts = count_parts(), part_size = bundles.panels.count * bundles.panel_size;
  const bool sums_in_place = parts == 1 && s.inputs % LANES == 0;
  Buffer<float> weight_sums{weight_grad && !sums_in_place ? parts * part_size : 0};
  Buffer<float> bias_sums{parts * padded_outputs}, slope_sums{parts * bundles.count};

  // It sets the order of the sums, so it must not depend on the threads.
  i64 count_parts() const {
    constexpr i64 ENOUGH_TASKS = 32;
    const i64 smallest = greater(CHUNK_PIXELS, s.outputs);
    i64 count = 1;
    while (count * bundles.count < ENOUGH_TASKS && s.pixels / count >= 2 * smallest) count *= 2;
    return count;
  }

  // Each panel's products prefetch their share of a tensor's next chunk.
  static void prefetch(Product& p, const float* tensor, i64 width, Range pixels, Range bundle,
                       i64 panel) {
    p.upcoming_count = pixels.size() * width / bundle.size();
    p.upcoming = tensor + pixels.end * width + (panel - bundle.begin) * p.upcoming_count;
  }

  // Returns the chunk's part of the slope's gradient.
  float write_input_grad(Range pixels, Range bundle, i64 panel, const float* weights) const {
    const Range columns = bundles.panels[panel];
    const i64 first = pixels.begin * s.inputs + columns.begin;
    Product p;
    p.rows = pixels.size(), p.columns = columns.size(), p.inner = s.outputs;
    p.left = grad + pixels.begin * s.outputs, p.left_row = s.outputs, p.left_inner = 1;
    p.right = weights, p.right_row = pitch;
    p.out = x_grad + first, p.out_row = s.inputs;
    prefetch(p, grad, s.outputs, pixels, bundle, panel);
    multiply(p);
    return slope ? prelu_backward(x + first, *slope, p.rows, s.inputs, p.columns, p.out) : 0;
  }

  void add_to_weight_sums(Range pixels, Range bundle, i64 panel, i64 part, float* scratch) const {
    const Range columns = bundles.panels[panel];
    const float* inputs = x + pixels.begin * s.inputs + columns.begin;
    Product p;
    p.rows = s.outputs, p.columns = columns.size(), p.inner = pixels.size();
    p.left = grad + pixels.begin * s.outputs, p.left_row = 1, p.left_inner = s.outputs;
    p.right = scratch, p.right_row = pitch;
    if (slope) {
      pack_rows(inputs, s.inputs, pixels.size(), p.columns, scratch, pitch, Prelu{*slope});
    } else if (bundles.panels.count > 1 || pixels.end + LANES > s.pixels) {
      pack_rows(inputs, s.inputs, pixels.size(), p.columns, scratch, pitch);
    } else {  // lanes past a row's end fall on later pixels, and their sums are not used
      p.right = inputs, p.right_row = s.inputs;
    }
    if (sums_in_place) p.out = weight_grad + columns.begin, p.out_row = s.inputs;
    else p.out = weight_sums + part * part_size + panel * bundles.panel_size, p.out_row = pitch;
    if (pixels.begin > part_of(s.pixels, parts, part).begin)
      p.start = p.out, p.start_row = p.out_row;
    if (bundles.count == 1) prefetch(p, x, s.inputs, pixels, bundle, panel);
    multiply(p);
  }

  Status run_tasks(Range tasks) const {
    Buffer<float> weights(bundles.most_panels * bundles.panel_size), scratch(CHUNK_PIXELS * pitch);
    if (!weights || !scratch) return OUT_OF_MEMORY;
    for (i64 task = tasks.begin; task < tasks.end; task++) {
      const i64 part = task % parts;
      const Range bundle = bundles[task / parts];
      auto weights_of = [&](i64 panel) {
        return weights + (panel - bundle.begin) * bundles.panel_size;
      };
      if (x_grad && (task == tasks.begin || part == 0))
        for (i64 panel = bundle.begin; panel < bundle.end; panel++) {
          const Range columns = bundles.panels[panel];
          pack_rows(weight + columns.begin, s.inputs, s.outputs, columns.size(), weights_of(panel),
                    pitch);
        }
      float slope_sum = 0;
      for_each_chunk(part_of(s.pixels, parts, part), CHUNK_PIXELS, [&](Range pixels) {
        for (i64 panel = bundle.begin; panel < bundle.end; panel++) {
          if (x_grad) slope_sum += write_input_grad(pixels, bundle, panel, weights_of(panel));
          if (weight_grad) add_to_weight_sums(pixels, bundle, panel, part, scratch);
        }
        if (bias_grad && bundle.begin == 0)
          add_columns(grad + pixels.begin * s.outputs, pixels.size(), s.outputs,
                      bias_sums + part * padded_outputs);
      });
      slope_sums[task] = slope_sum;
    }
    return OK;
  }

  void add_up_parts() const {
    const i64 threads = parts * part_size > 1 << 15 ? s.threads : 1;
    const i64 panels = weight_grad && !sums_in_place ? bundles.panels.count : 0;
    parallel_for_even(panels, threads, [&](i64 panel, int) {
      const Range columns = bundles.panels[panel];
      for (i64 o = 0; o < s.outputs; o++)
        for (i64 i = 0; i < columns.size(); i += LANES) {
          const float* first = weight_sums + panel * bundles.panel_size + o * pitch + i;
          store_lanes(first_lanes(columns.size() - i),
                      weight_grad + o * s.inputs + columns.begin + i,
                      sum_parts(first, parts, part_size));
        }
    });
    for (i64 o = 0; bias_grad && o < s.outputs; o += LANES)
      store_lanes(first_lanes(s.outputs - o), bias_grad + o,
                  sum_parts(bias_sums + o, parts, padded_outputs));
    if (!slope_grad) return;
    *slope_grad = 0;
    add_rows(slope_grad, slope_sums.data, parts * bundles.count, 1);
  }
};

// The gradient of the slope needs that of x.
EXPORT Status pointwise_backward(const Pointwise& s, const float* grad, const float* x,
                                 const float* weight, const float* slope, float* x_grad,
                                 float* weight_grad, float* bias_grad, float* slope_grad) {
  const PointwiseBackward pass{s,      grad,        x,         weight,    slope,
                               x_grad, weight_grad, bias_grad, slope_grad};
  if (!pass.weight_sums || !pass.bias_sums || !pass.slope_sums) return OUT_OF_MEMORY;
  memset(pass.bias_sums, 0, pass.parts * pass.padded_outputs * sizeof(float));
  const Status status = on_each_thread(s.threads, [&](i64 thread) {
    return pass.run_tasks(part_of(pass.bundles.count * pass.parts, s.threads, thread));
  });
  if (status == OK) pass.add_up_parts();
  return status;
}
