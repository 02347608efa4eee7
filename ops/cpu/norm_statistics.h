// The sizes of the fused BatchNorm, and the statistics of a batch.
#pragma once
#include <math.h>

#include "channels.h"

// Filled in by ops/blocks/kernel_calls.py, in this order. A band is the input rows under one row of
// outputs; an image's last band takes the rows left over.
struct NormPool {
  i64 batch, channels, height, width, pool, training, threads;

  i64 out_h() const { return height / pool; }
  i64 out_w() const { return width / pool; }
  i64 bands() const { return batch * out_h(); }
  i64 pixels() const { return batch * height * width; }
  i64 first_pixel(i64 band) const {
    return (band / out_h() * height + band % out_h() * pool) * width;
  }

  // Each vector of channels makes its own pass over a task, which stays in the first-level cache.
  i64 tasks_for(i64 count) const { return ceil_div(count, greater(2048 / channels, 16)); }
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

// Sums over `count` pixels, ROWS of them for each channel. work(pixels, sums) writes those of one
// task in single precision, and add(pixels, sums, totals) adds them to totals in double precision.
// The order does not depend on the threads.
template <int ROWS, class Work, class Add>
bool sum_over_pixels(const NormPool& s, i64 count, double* totals, Work work, Add add) {
  const i64 tasks = s.tasks_for(count), parts = lesser(ceil_div(tasks, 4), 32);
  const i64 size = ROWS * s.channels, pitch = round_up(size, 32);  // whole cache lines
  Buffer<double> part_totals(parts * pitch);
  Buffer<float> part_sums(parts * pitch);
  if (!part_totals || !part_sums) return false;
  parallel_for_even(parts, s.threads, [&](i64 part, int) {
    memset(part_totals + part * pitch, 0, size * sizeof(double));
    for_each_chunk(part_of(count, parts, part), ceil_div(count, tasks), [&](Range pixels) {
      work(pixels, part_sums + part * pitch);
      add(pixels, part_sums + part * pitch, part_totals + part * pitch);
    });
  });
  memset(totals, 0, size * sizeof(double));
  add_rows(totals, part_totals.data, parts, size, pitch);
  return true;
}

// Each task sums about its own first pixel, so a large mean does not swamp the variance.
// `moments` receives the mean of each channel, then the variance of each.
inline bool measure(const NormPool& s, const float* x, double* moments) {
  const i64 channels = s.channels;
  auto sum_task = [&](Range pixels, float* sums) {
    const i64 ahead = pixels.size() * channels;
    for_each_vector(channels, [&](auto zero, i64 c) {
      using V = decltype(zero);
      const float* from = x + pixels.begin * channels + c;
      const V origin = load<V>(from);
      V sum[4] = {}, squares[4] = {};
      auto add_pixel = [&](int chain) INLINE_LAMBDA {
        const V value = load<V>(from) - origin;
        sum[chain] += value, squares[chain] += value * value;
        from += channels;
      };
      for (i64 left = pixels.size() % 4; left > 0; left--) add_pixel(0);
      for (i64 left = pixels.size() / 4; left > 0; left--) {
        UNROLL for (int chain = 0; chain < 4; chain++)
          __builtin_prefetch(from + ahead), add_pixel(chain);
      }
      store(sums + c, (sum[0] + sum[1]) + (sum[2] + sum[3]));
      store(sums + channels + c, (squares[0] + squares[1]) + (squares[2] + squares[3]));
    });
  };
  auto add_task = [&](Range pixels, const float* sums, double* totals) {
    const float* first = x + pixels.begin * channels;
    const double count = pixels.size();
#pragma omp simd
    for (i64 c = 0; c < channels; c++) {
      const double origin = (double)first[c] - x[c];
      totals[c] += sums[c] + origin * count;
      totals[channels + c] += sums[channels + c] + origin * (2.0 * sums[c] + origin * count);
    }
  };
  if (!sum_over_pixels<2>(s, s.pixels(), moments, sum_task, add_task)) return false;
  for (i64 c = 0; c < channels; c++) {
    const double offset = moments[c] / s.pixels();
    moments[channels + c] = fabs(moments[channels + c] / s.pixels() - offset * offset);
    moments[c] = x[c] + offset;
  }
  return true;
}
