// BatchNorm, PReLU and a spatial max pool on channels-last float32, in two passes each way.
// ReLU is a slope of zero.
#pragma once
#include <math.h>

#include "channels.h"

// A band is the input rows under one row of outputs; an image's last band takes the rows left over.
struct NormPool {
  i64 batch, channels, height, width, pool, threads;

  i64 out_h() const { return height / pool; }
  i64 out_w() const { return width / pool; }
  i64 bands() const { return batch * out_h(); }
  i64 pixels() const { return batch * height * width; }
  i64 tasks() const { return lesser(bands(), ceil_div(pixels() * channels, 4096)); }
  Range bands_of(i64 task) const { return part_of(bands(), tasks(), task); }
  i64 first_pixel(i64 band) const {
    return (band / out_h() * height + band % out_h() * pool) * width;
  }
};

// Rows of the `statistics` tensor, each one value per channel.
struct Statistics {
  float *mean, *inverse_std, *scale, *shift;
  Statistics(float* rows, i64 channels)
      : mean(rows),
        inverse_std(mean + channels),
        scale(inverse_std + channels),
        shift(scale + channels) {}
};

// Each task sums about its own first pixel, and the tasks are merged in double precision, so a
// large mean does not swamp the variance.
inline bool measure(const NormPool& s, const float* x, double* mean, double* variance) {
  const i64 channels = s.channels, tasks = s.tasks();
  Buffer<float> sums(tasks * 2 * channels);
  if (!sums) return false;
  auto pixels_of = [&](i64 task) {
    return Range{s.first_pixel(s.bands_of(task).begin), s.first_pixel(s.bands_of(task).end)};
  };
  parallel_for_even(tasks, s.threads, [&](i64 task, int) {
    const Range pixels = pixels_of(task);
    for_each_vector(channels, [&](auto zero, i64 c) {
      using V = decltype(zero);
      const float *from = x + pixels.begin * channels + c, *end = x + pixels.end * channels + c;
      const V origin = load<V>(from);
      V sum[2] = {}, squares[2] = {};
      for (from += pixels.size() % 2 * channels; from < end;
           from += 2 * channels)  // the origin adds 0
  UNROLL for (int i = 0; i < 2; i++) {
          const V value = load<V>(from + i * channels) - origin;
          sum[i] += value, squares[i] += value * value;
        }
      store(sums + task * 2 * channels + c, sum[0] + sum[1]);
      store(sums + (task * 2 + 1) * channels + c, squares[0] + squares[1]);
    });
  });
  for (i64 c = 0; c < channels; c++) mean[c] = variance[c] = 0;
  for (i64 task = 0; task < tasks; task++) {
    const Range pixels = pixels_of(task);
    const float *sum = sums + task * 2 * channels, *squares = sum + channels;
    for (i64 c = 0; c < channels; c++) {
      const double origin = (double)x[pixels.begin * channels + c] - x[c];
      mean[c] += sum[c] + origin * pixels.size();
      variance[c] += squares[c] + origin * (2.0 * sum[c] + origin * pixels.size());
    }
  }
  for (i64 c = 0; c < channels; c++) {
    const double offset = mean[c] / s.pixels();
    variance[c] = fabs(variance[c] / s.pixels() - offset * offset);
    mean[c] = x[c] + offset;
  }
  return true;
}

// In training, `picked` receives the input behind each output. Otherwise it is null, and the
// running statistics are used.
extern "C" Status norm_pool_forward(const NormPool& s, const float* x, const float* weight,
                                    const float* bias, const float* slope, float* running_mean,
                                    float* running_variance, double momentum, double epsilon,
                                    float* out, float* picked, float* statistics) {
  const i64 channels = s.channels, pool = s.pool, width = s.width, out_w = s.out_w();
  const Statistics stats(statistics, channels);
  Buffer<double> mean(channels), variance(channels);
  if (!mean || !variance || (picked && !measure(s, x, mean, variance))) return OUT_OF_MEMORY;
  for (i64 c = 0; c < channels; c++) {
    if (picked) {
      running_mean[c] += momentum * (mean[c] - running_mean[c]);
      running_variance[c] +=
          momentum * (variance[c] * s.pixels() / (s.pixels() - 1) - running_variance[c]);
    } else {
      mean[c] = running_mean[c], variance[c] = running_variance[c];
    }
    const double inverse_std = 1 / sqrt(variance[c] + epsilon);
    stats.mean[c] = mean[c], stats.inverse_std[c] = inverse_std;
    stats.scale[c] = weight[c] * inverse_std, stats.shift[c] = bias[c] - mean[c] * stats.scale[c];
  }
  const float negative_slope = slope ? *slope : 0;
  parallel_for_even(s.bands(), s.threads, [&](i64 band, int) {
    const float* rows = x + s.first_pixel(band) * channels;
    for_each_vector(channels, [&](auto zero, i64 c) {
      using V = decltype(zero);
      const V scale = load<V>(stats.scale + c), shift = load<V>(stats.shift + c);
      for (i64 column = 0; column < out_w; column++) {
        const float* window = rows + column * pool * channels + c;
        V best = zero - INFINITY, source = load<V>(window);
        auto any_nan = zero != zero;
        for (i64 dy = 0; dy < pool; dy++)
          for (i64 dx = 0; dx < pool; dx++) {
            const V value = load<V>(window + (dy * width + dx) * channels),
                    normal = value * scale + shift;
            const V active = normal > 0 ? normal : slope ? normal * negative_slope : zero;
            any_nan |= normal != normal;
            source = active > best ? value : source;
            best = active > best ? active : best;
          }
        const i64 at = (band * out_w + column) * channels + c;
        store(out + at, (decltype(any_nan))best | any_nan);  // all ones is a NaN
        if (picked) store(picked + at, source);
      }
    });
  });
  return OK;
}

// `sums` receives three rows: the gradients of the bias, of the weight and, by channel, of the
// slope.
extern "C" Status norm_pool_backward(const NormPool& s, const float* grad, const float* x,
                                     const float* picked, const float* slope, float* statistics,
                                     float* x_grad, float* sums) {
  const i64 channels = s.channels, pool = s.pool, width = s.width, out_w = s.out_w();
  const i64 tasks = ceil_div(s.tasks(), pool * pool);
  const Statistics stats(statistics, channels);
  const float negative_slope = slope ? *slope : 0;
  Buffer<float> partial(tasks * 3 * channels);
  Buffer<double> total(3 * channels);
  if (!partial || !total) return OUT_OF_MEMORY;
  parallel_for_even(tasks, s.threads, [&](i64 task, int) {
    const Range outputs = part_of(s.bands() * out_w, tasks, task);
    for_each_vector(channels, [&](auto zero, i64 c) {
      using V = decltype(zero);
      const V scale = load<V>(stats.scale + c), shift = load<V>(stats.shift + c),
              mean = load<V>(stats.mean + c);
      V sum[3] = {};
      for (i64 at = outputs.begin * channels + c; at < outputs.end * channels; at += channels) {
        const V value = load<V>(picked + at), normal = value * scale + shift,
                upstream = load<V>(grad + at);
        const V normal_grad = normal > 0 ? upstream : upstream * negative_slope;
        sum[0] += normal_grad;
        sum[1] += normal_grad * (value - mean);
        sum[2] += normal > 0 ? zero : upstream * normal;
      }
      sum[1] *= load<V>(stats.inverse_std + c);
      UNROLL for (int i = 0; i < 3; i++)
        store(partial + (task * 3 + i) * channels + c, sum[i]);
    });
  });
  for (i64 i = 0; i < 3 * channels; i++) total[i] = 0;
  for (i64 task = 0; task < tasks; task++)
    for (i64 i = 0; i < 3 * channels; i++) total[i] += partial[task * 3 * channels + i];
  for (i64 i = 0; i < 3 * channels; i++) sums[i] = total[i];

  parallel_for_even(s.bands(), s.threads, [&](i64 band, int) {
    const i64 first = s.first_pixel(band), rows = (s.first_pixel(band + 1) - first) / width;
    for_each_vector(channels, [&](auto zero, i64 c) {
      using V = decltype(zero);
      const V scale = load<V>(stats.scale + c), shift = load<V>(stats.shift + c),
              mean = load<V>(stats.mean + c);
      // Every pixel has a gradient through the batch's mean and variance.
      const V per_pixel = -scale * (1.f / s.pixels()), through_mean = per_pixel * load<V>(sums + c);
      const V through_variance =
          per_pixel * load<V>(sums + channels + c) * load<V>(stats.inverse_std + c);
      const float* from = x + first * channels + c;
      float* to = x_grad + first * channels + c;
      for (i64 column = 0; column < out_w; column++) {
        const i64 output = (band * out_w + column) * channels + c;
        const V source = load<V>(picked + output), upstream = load<V>(grad + output) * scale;
        V unspent = source * scale + shift > 0 ? upstream : upstream * negative_slope;
        for (i64 dy = 0; dy < pool; dy++)
          for (i64 dx = 0; dx < pool; dx++) {
            const i64 at = (dy * width + column * pool + dx) * channels;
            const V value = load<V>(from + at), routed = value == source ? unspent : zero;
            unspent = value == source ? zero : unspent;  // the first of a tie takes it all
            store(to + at, (value - mean) * through_variance + (through_mean + routed));
          }
      }
      for (i64 y = 0; y < rows; y++)  // the pixels that no window covers
        for (i64 column = y < pool ? out_w * pool : 0; column < width; column++) {
          const i64 at = (y * width + column) * channels;
          store(to + at, (load<V>(from + at) - mean) * through_variance + through_mean);
        }
    });
  });
  return OK;
}
