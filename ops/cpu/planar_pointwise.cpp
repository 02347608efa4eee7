// A 1×1 convolution in torch's default layout: for each image, a matrix product of a weight of
// (outputs, inputs) with planes of (inputs, pixels).
#include "matmul.h"

// Filled in by ops/blocks/kernel_calls.py, in this order.
struct Planar {
  i64 batch, pixels, inputs, outputs, threads;
};

// A task is one panel of one image's pixels. It fetches its share of the next image.
inline void prefetch_next_image(Product& p, const float* image, i64 planes, i64 plane_size,
                                Range pixels) {
  p.upcoming = image + planes * (plane_size + pixels.begin);
  p.upcoming_count = planes * pixels.size();
}

EXPORT Status planar_forward(const Planar& s, const float* x, const float* weight,
                             const float* bias, float* out) {
  // The bias is the weight of one more input, whose pixels are all 1.
  const i64 inner = s.inputs + 1;
  Buffer<float> matrix(s.outputs * inner);
  if (!matrix) return OUT_OF_MEMORY;
  for (i64 o = 0; o < s.outputs; o++) {
    memcpy(matrix + o * inner, weight + o * s.inputs, s.inputs * sizeof(float));
    matrix[o * inner + s.inputs] = bias ? bias[o] : 0;
  }
  const Panels panels{s.pixels};
  const i64 pitch = panels.pitch, per_image = s.inputs * s.pixels;
  return on_each_thread(s.threads, [&](i64 thread) {
    Buffer<float> packed(inner * pitch);
    if (!packed) return OUT_OF_MEMORY;
    for (i64 i = 0; i < pitch; i++) packed[s.inputs * pitch + i] = 1;
    const Range tasks = part_of(s.batch * panels.count, s.threads, thread);
    for (i64 task = tasks.begin; task < tasks.end; task++) {
      const i64 image = task / panels.count;
      const Range pixels = panels[task % panels.count];
      pack_rows(x + image * per_image + pixels.begin, s.pixels, s.inputs, pixels.size(), packed,
                pitch);
      Product p;
      p.rows = s.outputs, p.columns = pixels.size(), p.inner = inner;
      p.left = matrix, p.left_row = inner, p.left_inner = 1;
      p.right = packed, p.right_row = pitch;
      p.out = out + image * s.outputs * s.pixels + pixels.begin, p.out_row = s.pixels;
      prefetch_next_image(p, x + image * per_image, s.inputs, s.pixels, pixels);
      multiply(p);
    }
    return OK;
  });
}

// A gradient that is not wanted is null.
EXPORT Status planar_backward(const Planar& s, const float* grad, const float* x,
                              const float* weight, float* x_grad, float* weight_grad,
                              float* bias_grad) {
  const Panels panels{s.pixels}, output_panels{s.outputs};
  const i64 padded_outputs = output_panels.vectors * LANES, all_tasks = s.batch * panels.count;
  // Each part of the tasks has sums of its own: [input, then the bias][output]. Their number must
  // not depend on the threads.
  const i64 parts = lesser(all_tasks, 16), part_size = (s.inputs + 1) * padded_outputs;
  Buffer<float> sums(parts * part_size);
  if (!sums) return OUT_OF_MEMORY;

  const Status status = on_each_thread(s.threads, [&](i64 thread) {
    Buffer<float> packed(padded_outputs * panels.pitch);
    if (!packed) return OUT_OF_MEMORY;
    auto run_task = [&](i64 image, Range pixels, float* own_sums) {
      const float* image_grad = grad + image * s.outputs * s.pixels;
      const float *image_x = x + image * s.inputs * s.pixels, *upstream = image_grad + pixels.begin;
      if (x_grad) {
        pack_rows(upstream, s.pixels, s.outputs, pixels.size(), packed, panels.pitch);
        Product p;
        p.rows = s.inputs, p.columns = pixels.size(), p.inner = s.outputs;
        p.left = weight, p.left_row = 1, p.left_inner = s.inputs;
        p.right = packed, p.right_row = panels.pitch;
        p.out = x_grad + image * s.inputs * s.pixels + pixels.begin, p.out_row = s.pixels;
        prefetch_next_image(p, image_grad, s.outputs, s.pixels, pixels);
        multiply(p);
      }
      if (!weight_grad && !bias_grad) return;
      transpose_matrix<PADDED_TARGET>(upstream, s.pixels, s.outputs, pixels.size(), packed,
                                      padded_outputs);
      add_columns(packed, pixels.size(), padded_outputs, own_sums + s.inputs * padded_outputs);
      for (i64 panel = 0; weight_grad && panel < output_panels.count; panel++) {
        const Range outputs = output_panels[panel];
        Product p;
        p.rows = s.inputs, p.columns = outputs.size(), p.inner = pixels.size();
        p.left = image_x + pixels.begin, p.left_row = s.pixels, p.left_inner = 1;
        p.right = packed + outputs.begin, p.right_row = padded_outputs;
        p.start = p.out = own_sums + outputs.begin, p.start_row = p.out_row = padded_outputs;
        if (panel == 0) prefetch_next_image(p, image_x, s.inputs, s.pixels, pixels);
        multiply(p);
      }
    };
    const Range some_parts = part_of(parts, s.threads, thread);
    for (i64 part = some_parts.begin; part < some_parts.end; part++) {
      memset(sums + part * part_size, 0, part_size * sizeof(float));
      const Range tasks = part_of(all_tasks, parts, part);
      for (i64 task = tasks.begin; task < tasks.end; task++)
        run_task(task / panels.count, panels[task % panels.count], sums + part * part_size);
    }
    return OK;
  });
  if (status != OK) return status;

  add_rows(sums.data, sums + part_size, parts - 1, part_size);
  if (weight_grad)
    transpose_matrix<PADDED_SOURCE>(sums, padded_outputs, s.inputs, s.outputs, weight_grad,
                                    s.inputs);
  if (bias_grad) memcpy(bias_grad, sums + s.inputs * padded_outputs, s.outputs * sizeof(float));
  return OK;
}
