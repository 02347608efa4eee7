// Dense convolutions with few inputs per output, on channels-last float32: 1×1 convolutions and a
// network's first layer. Each pass is a matrix product too thin for general libraries to do well.
#pragma once
#include "channels.h"

// A task is `task_pixels` outputs in rows of `width`. For a 1×1 kernel that is one row, and the
// last task's may be short. Otherwise it is one image, already padded to `padded_w`.
struct ThinConv {
  i64 pixels, task_pixels, task_inputs, width, padded_w, inputs, outputs, kernel_h, kernel_w,
      threads;

  i64 tasks() const { return ceil_div(pixels, task_pixels); }
  i64 pixels_of(i64 task) const { return lesser(task_pixels, pixels - task * task_pixels); }
  i64 run() const { return kernel_w * inputs; }  // adjacent inputs under a filter row
};

// out[r][c] = start[c] + Σ_i Σ_j left[r·row_step + i·left_outer + j·left_inner] · right[i][j][c]
struct Product {
  const float *left, *right, *start;
  float* out;
  i64 rows, columns, outer, inner, row_step, left_outer, left_inner;
};

template <class V, int ROWS, int VECTORS>
__attribute__((noinline)) void multiply_tiles(const Product& product, Range rows,
                                              i64 first_vector) {
  const Product p = product;  // a copy, which the stores cannot alias
  i64 at[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; v++)
    at[v] = first_channel<V>(first_vector + v, p.columns);
  for (i64 row = rows.begin; row < rows.end; row += ROWS) {
    V sums[ROWS][VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++)

      UNROLL for (int r = 0; r < ROWS; r++)
        sums[r][v] = p.start ? load<V>(p.start + at[v]) : V{};
    const float* right = p.right;
    for (i64 i = 0; i < p.outer; i++) {
      const float* left = p.left + row * p.row_step + i * p.left_outer;
      for (i64 j = 0; j < p.inner; j++, left += p.left_inner, right += p.columns) {
        V factors[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++)
          factors[v] = load<V>(right + at[v]);
        UNROLL for (int r = 0; r < ROWS; r++)

          UNROLL for (int v = 0; v < VECTORS; v++)
            sums[r][v] += left[r * p.row_step] * factors[v];
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++)

      UNROLL for (int v = 0; v < VECTORS; v++)
        store(p.out + (row + r) * p.columns + at[v], sums[r][v]);
  }
}

template <class V, int VECTORS>
INLINE void multiply_columns(const Product& p, i64 first_vector) {
  i64 fours = p.rows / 4 * 4;  // tiles of four rows, then of three; single rows are slow
  while (fours > 0 && (p.rows - fours) % 3) fours -= 4;
  const i64 threes = fours + (p.rows - fours) / 3 * 3;
  multiply_tiles<V, 4, VECTORS>(p, {0, fours}, first_vector);
  multiply_tiles<V, 3, VECTORS>(p, {fours, threes}, first_vector);
  if (threes < p.rows) multiply_tiles<V, 1, VECTORS>(p, {threes, p.rows}, first_vector);
}

inline void multiply(const Product& p) {
  with_vector_type(p.columns, [&](auto zero) {
    using V = decltype(zero);
    const i64 vectors = ceil_div(p.columns, WIDTH<V>);
    i64 v = 0;
    for (; vectors - v >= 3 && vectors - v != 4; v += 3) multiply_columns<V, 3>(p, v);
    for (; vectors - v >= 2; v += 2) multiply_columns<V, 2>(p, v);
    if (v < vectors) multiply_columns<V, 1>(p, v);
  });
}

// A task's input, through a PReLU if there is a slope.
inline const float* task_input(const ThinConv& s, const float* x, const float* slope, i64 task,
                               float* scratch) {
  x += task * s.task_inputs;
  if (!slope) return x;
  const float factor = *slope;
  const i64 count = s.pixels_of(task) * s.inputs;
#pragma omp simd
  for (i64 i = 0; i < count; i++) scratch[i] = x[i] * (x[i] > 0 ? 1 : factor);
  return scratch;
}

// weight is [ky][kx][input][output].
extern "C" Status thin_conv_forward(const ThinConv& s, const float* x, const float* weight,
                                    const float* bias, const float* slope, float* out) {
  Buffer<float> scratch(slope ? s.threads * s.task_inputs : 0);
  if (!scratch) return OUT_OF_MEMORY;
  parallel_for_even(s.tasks(), s.threads, [&](i64 task, int thread) {
    const float* input = task_input(s, x, slope, task, scratch + thread * s.task_inputs);
    const i64 width = lesser(s.width, s.pixels_of(task)), row_inputs = s.padded_w * s.inputs;
    for (i64 y = 0; y * width < s.pixels_of(task); y++)
      multiply({input + y * row_inputs, weight, bias,
                out + (task * s.task_pixels + y * width) * s.outputs, width, s.outputs, s.kernel_h,
                s.run(), s.inputs, row_inputs, 1});
  });
  return OK;
}

// weight is [output][input]; x_grad is null unless the kernel is 1×1. Each task writes a row of
// `sums`: the gradients of the weight as [ky][kx][input][output], of the bias, and of the slope.
extern "C" Status thin_conv_backward(const ThinConv& s, const float* grad, const float* x,
                                     const float* weight, const float* slope, float* x_grad,
                                     float* sums) {
  Buffer<float> scratch(slope ? s.threads * s.task_inputs : 0);
  if (!scratch) return OUT_OF_MEMORY;
  const i64 row_size = s.run() * s.outputs, weight_size = s.kernel_h * row_size;
  parallel_for_even(s.tasks(), s.threads, [&](i64 task, int thread) {
    const float* input = task_input(s, x, slope, task, scratch + thread * s.task_inputs);
    const float* upstream = grad + task * s.task_pixels * s.outputs;
    const i64 pixels = s.pixels_of(task), width = lesser(s.width, pixels),
              row_inputs = s.padded_w * s.inputs;
    float *weight_grad = sums + task * (weight_size + s.outputs + 1),
          *bias_grad = weight_grad + weight_size;
    for (i64 ky = 0; ky < s.kernel_h; ky++)
      multiply({input + ky * row_inputs, upstream, nullptr, weight_grad + ky * row_size, s.run(),
                s.outputs, pixels / width, width, 1, row_inputs, s.inputs});
    const float one = 1;
    multiply({&one, upstream, nullptr, bias_grad, 1, s.outputs, 1, pixels, 0, 0, 0});

    float slope_grad = 0;
    if (x_grad) {
      float* to = x_grad + task * s.task_inputs;
      multiply({upstream, weight, nullptr, to, pixels, s.inputs, 1, s.outputs, s.outputs, 0, 1});
      const float *from = x + task * s.task_inputs, factor = slope ? *slope : 1;
      const i64 count = slope ? pixels * s.inputs : 0;
#pragma omp simd reduction(+ : slope_grad)
      for (i64 i = 0; i < count; i++) {
        const float value = from[i];
        slope_grad += to[i] * (value > 0 ? 0 : value);
        to[i] *= value > 0 ? 1 : factor;
      }
    }
    bias_grad[s.outputs] = slope_grad;
  });
  return OK;
}
