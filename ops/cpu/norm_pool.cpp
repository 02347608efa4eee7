// BatchNorm, ReLU or PReLU, and a spatial max pool on channels-last float32, in two passes each
// way. A null slope means ReLU.
#include "norm_statistics.h"

#define UNROLL_POOL _Pragma("GCC unroll 3")

// Calls work(the pool's size as a constant, or 0 if it has no unrolled code).
template <class Work>
INLINE void with_pool_size(i64 pool, Work work) {
  if (pool <= 3) with_constant<3>(pool, work);
  else work(Constant<0>{});
}

// Calls work(input pixels, output pixels) for each band.
template <class Work>
void for_each_band(const NormPool& s, Work work) {
  // Without a pool, rows do not matter, and long bands cost less.
  const i64 bands = s.pool == 1 ? s.tasks_for(s.pixels()) : s.bands();
  parallel_for_even(bands, s.threads, [&](i64 band, int) {
    if (s.pool == 1) {
      const Range pixels = part_of(s.pixels(), bands, band);
      return work(pixels, pixels);
    }
    work(Range{s.first_pixel(band), s.first_pixel(band + 1)},
         Range{band * s.out_w(), (band + 1) * s.out_w()});
  });
}

struct Activation {
  bool is_relu;
  float slope;

  explicit Activation(const float* prelu) : is_relu(!prelu), slope(prelu ? *prelu : 0) {}

  template <class V>
  INLINE V operator()(V normal) const {
    return normal <= 0 ? (is_relu ? V{} : normal * slope) : normal;
  }

  // ReLU stops even an infinite gradient.
  template <class V>
  INLINE V backward(V normal, V upstream) const {
    if (is_relu) return normal <= 0 ? V{} : upstream;
    return normal > 0 ? upstream : upstream * slope;
  }
};

// Where the activation never falls, it is applied to a window's winner alone: RISING.
template <int POOL, bool RISING, class V>
NOINLINE void pool_band(const NormPool& s, const float* from, V scale, V shift,
                        Activation activation, i64 windows, i64 ahead, float* out, float* picked) {
  const i64 channels = s.channels, pool = POOL ? POOL : s.pool, row = s.width * channels;
  for (i64 at = 0; at < windows * channels; at += channels, from += pool * channels) {
    V best{}, source{};
    decltype(best > best) any_nan{};
    UNROLL_POOL for (i64 dy = 0; dy < pool; dy++) {
      UNROLL_POOL for (i64 dx = 0; dx < pool; dx++) {
        const float* pixel = from + dy * row + dx * channels;
        __builtin_prefetch(pixel + ahead);
        const V value = load<V>(pixel), normal = value * scale + shift;
        const V rank = RISING ? normal : activation(normal);
        if (dy == 0 && dx == 0) best = rank, source = value;
        else source = rank > best ? value : source, best = rank > best ? rank : best;
        any_nan |= rank != rank;
      }
    }
    if (RISING) best = activation(best);
    store(out + at, (decltype(any_nan))best | any_nan);  // all ones is a NaN
    if (picked) store(picked + at, source);
  }
}

// `picked` receives the input behind each output, if it is not null.
EXPORT Status norm_pool_forward(const NormPool& s, const float* x, const float* weight,
                                const float* bias, const float* slope, float* running_mean,
                                float* running_variance, double momentum, double epsilon,
                                float* out, float* picked, float* statistics) {
  const i64 channels = s.channels;
  const Statistics stats(statistics, channels);
  Buffer<double> moments(2 * channels);
  if (!moments || (s.training && !measure(s, x, moments))) return OUT_OF_MEMORY;
  for (i64 c = 0; c < channels; c++) {
    const double mean = s.training ? moments[c] : running_mean[c];
    const double variance = s.training ? moments[channels + c] : running_variance[c];
    if (s.training) {
      const double unbiased = variance * s.pixels() / (s.pixels() - 1);
      running_mean[c] = (1 - momentum) * running_mean[c] + momentum * mean;
      running_variance[c] = (1 - momentum) * running_variance[c] + momentum * unbiased;
    }
    const double inverse_std = 1 / sqrt(variance + epsilon);
    stats.mean[c] = mean, stats.inverse_std[c] = inverse_std;
    stats.scale[c] = weight[c] * inverse_std, stats.shift[c] = bias[c] - mean * stats.scale[c];
  }

  const Activation activation(slope);
  const bool rising = activation.is_relu || activation.slope > 0;
  for_each_band(s, [&](Range inputs, Range outputs) {
    for_each_vector(channels, [&](auto zero, i64 c) {
      using V = decltype(zero);
      auto run = [&](auto pool_band) {
        const i64 first = outputs.begin * channels + c;
        pool_band(s, x + inputs.begin * channels + c, load<V>(stats.scale + c),
                  load<V>(stats.shift + c), activation, outputs.size(), inputs.size() * channels,
                  out + first, picked ? picked + first : nullptr);
      };
      if (!rising) return run(pool_band<0, false, V>);
      with_pool_size(s.pool, [&](auto pool) { run(pool_band<decltype(pool)::value, true, V>); });
    });
  });
  return OK;
}

// The gradient of one vector of channels. Every pixel has one through the batch's statistics.
template <class V>
struct NormGradient {
  V scale, shift, mean, through_mean, through_variance;
  INLINE V at(V value, V routed) const {
    return (value - mean) * through_variance + (through_mean + routed);
  }
};

template <int POOL, class V>
NOINLINE void unpool_band(const NormPool& s, const NormGradient<V>& gradient, Activation activation,
                          const float* grad, const float* picked, const float* from, float* to,
                          i64 windows, i64 pixels) {
  const NormGradient<V> norm = gradient;  // a copy, which the stores cannot alias
  const i64 channels = s.channels, pool = POOL ? POOL : s.pool, width = s.width;
  const i64 ahead = pixels * channels;
  for (i64 window = 0; window < windows; window++, grad += channels, picked += channels) {
    const V source = load<V>(picked);
    V unspent = activation.backward(source * norm.scale + norm.shift, load<V>(grad) * norm.scale);
    UNROLL_POOL for (i64 dy = 0; dy < pool; dy++) {
      UNROLL_POOL for (i64 dx = 0; dx < pool; dx++) {
        const i64 at = (dy * width + window * pool + dx) * channels;
        __builtin_prefetch(from + at + ahead);
        __builtin_prefetch(to + at + ahead, 1);
        const V value = load<V>(from + at);
        store(to + at, norm.at(value, POOL == 1 ? unspent : value == source ? unspent : V{}));
        unspent = value == source ? V{} : unspent;  // the first of a tie takes it all
      }
    }
  }
  if (POOL == 1) return;
  for (i64 y = 0; y * width < pixels; y++)  // the pixels that no window covers
    for (i64 x = y < pool ? windows * pool : 0; x < width; x++) {
      const i64 at = (y * width + x) * channels;
      store(to + at, norm.at(load<V>(from + at), V{}));
    }
}

// Without a pool, `picked` is x. `slope_grad` is null for ReLU.
EXPORT Status norm_pool_backward(const NormPool& s, const float* grad, const float* x,
                                 const float* picked, const float* slope, float* statistics,
                                 float* x_grad, float* weight_grad, float* bias_grad,
                                 float* slope_grad) {
  const i64 channels = s.channels;
  const Statistics stats(statistics, channels);
  const Activation activation(slope);
  auto sum_task = [&](Range outputs, float* sums) {
    const i64 ahead = outputs.size() * channels;
    for_each_vector(channels, [&](auto zero, i64 c) {
      using V = decltype(zero);
      const V scale = load<V>(stats.scale + c), shift = load<V>(stats.shift + c);
      const V mean = load<V>(stats.mean + c);
      V of_bias{}, of_weight{}, of_slope{};
      for (i64 at = outputs.begin * channels + c; at < outputs.end * channels; at += channels) {
        __builtin_prefetch(picked + at + ahead);
        __builtin_prefetch(grad + at + ahead);
        const V value = load<V>(picked + at), upstream = load<V>(grad + at);
        const V normal = value * scale + shift, normal_grad = activation.backward(normal, upstream);
        of_bias += normal_grad;
        of_weight += normal_grad * (value - mean);
        if (slope) of_slope += normal > 0 ? zero : upstream * normal;
      }
      store(sums + c, of_bias);
      store(sums + channels + c, of_weight);
      store(sums + 2 * channels + c, of_slope);
    });
  };
  auto add_task = [&](Range, const float* sums, double* totals) {
    add_rows(totals, sums, 1, 3 * channels);
  };
  Buffer<double> totals(3 * channels);
  if (!totals || !sum_over_pixels<3>(s, s.bands() * s.out_w(), totals, sum_task, add_task))
    return OUT_OF_MEMORY;
  double of_slope = 0;
  for (i64 c = 0; c < channels; c++) {
    bias_grad[c] = totals[c];
    weight_grad[c] = totals[channels + c] * stats.inverse_std[c];
    of_slope += totals[2 * channels + c];
  }
  if (slope_grad) *slope_grad = of_slope;

  const float per_pixel = -1.f / s.pixels();
  for_each_band(s, [&](Range inputs, Range outputs) {
    for_each_vector(channels, [&](auto zero, i64 c) {
      using V = decltype(zero);
      NormGradient<V> norm;
      norm.scale = load<V>(stats.scale + c), norm.shift = load<V>(stats.shift + c);
      norm.mean = load<V>(stats.mean + c);
      norm.through_mean = per_pixel * norm.scale * load<V>(bias_grad + c);
      norm.through_variance =
          per_pixel * norm.scale * load<V>(weight_grad + c) * load<V>(stats.inverse_std + c);
      const i64 input = inputs.begin * channels + c, output = outputs.begin * channels + c;
      with_pool_size(s.pool, [&](auto pool) {
        unpool_band<decltype(pool)::value>(s, norm, activation, grad + output, picked + output,
                                           x + input, x_grad + input, outputs.size(),
                                           inputs.size());
      });
    });
  });
  return OK;
}
