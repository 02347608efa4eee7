// Runs every CPU kernel on small whole numbers, and prints a checksum of each result. Whole numbers
// make the sums exact, so builds for different processors must print the same. See
// check_kernels.sh.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <vector>

using i64 = int64_t;
using Sizes = std::vector<i64>;  // the structs of ops/cpu hold only 64-bit fields
using Floats = std::vector<float>;
using In = const void*;
using Out = void*;

extern "C" {
int conv_forward(In, In, In, In, In, In, Out);
int conv_backward(In, In, In, In, In, In, In, Out, Out);
int pool_forward(In, In, In, Out, Out);
int pool_backward(In, In, In, In, Out);
int pointwise_forward(In, In, In, In, In, Out);
int pointwise_backward(In, In, In, In, In, Out, Out, Out, Out);
int first_layer_forward(In, In, In, In, Out);
int first_layer_backward(In, In, In, Out, Out);
int norm_pool_forward(In, In, In, In, In, Out, Out, double, double, Out, Out, Out);
int norm_pool_backward(In, In, In, In, In, In, Out, Out, Out, Out);
}

constexpr i64 THREADS = 2;

Floats whole_numbers(i64 count) {
  static uint32_t state = 1;
  Floats values(count);
  for (float& value : values) {
    state = state * 1664525 + 1013904223;
    value = int(state >> 16) % 5 - 2;
  }
  return values;
}

Sizes permutation(i64 count) {
  Sizes indices(count);
  for (i64 i = 0; i < count; i++) indices[i] = (i * 101 + 3) % count;
  return indices;
}

void require_ok(int status) {
  if (status != 0) exit(status);
}

// Prints a sum that depends on each value's place, and the count of values that are not finite.
void print(const char* kernel, std::vector<Floats> results, int digits = 17) {
  printf("%s", kernel);
  for (const Floats& values : results) {
    double sum = 0;
    int not_finite = 0;
    for (size_t i = 0; i < values.size(); i++) {
      if (isfinite(values[i])) sum += (fabs(values[i]) + values[i] / 2) * (i % 97 + 1);
      else not_finite++;
    }
    printf(" %.*g/%d", digits, sum, not_finite);
  }
  printf("\n");
}

Sizes images(Floats& values, i64 channels, i64 size, bool channels_last) {
  const i64 address = (i64)values.data(), image = channels * size * size;
  if (channels_last) return {address, size, size, image, 1, size * channels, channels};
  return {address, size, size, image, size * size, size, 1};
}

void run_conv(i64 batch, i64 size, i64 kernel, i64 stride, i64 pool, bool channels_last) {
  const i64 channels = 6, filters = 2 * pool, maps = channels * filters, outputs = 6;
  const i64 pad = kernel / 2, out_size = (size + 2 * pad - kernel) / stride + 1;
  const Sizes conv{batch,    channels,      filters, pool, outputs, kernel, kernel,
                   stride,   stride,        1,       1,    pad,     pad,    out_size,
                   out_size, channels_last, THREADS};
  Floats x = whole_numbers(batch * channels * size * size), x_grad = x;
  Floats weight = whole_numbers(maps * kernel * kernel), weight_grad = weight;
  Floats bias = whole_numbers(maps), bias_grad = bias;
  Floats grad = whole_numbers(batch * outputs * out_size * out_size), out = grad;
  if (batch == 2) x[x.size() - 2 * size] = INFINITY;
  const Sizes connectome = permutation(maps);
  const i64 room = (batch + 16) * maps * out_size * out_size + 64;
  std::vector<uint8_t> winners(room);
  const Sizes input = images(x, channels, size, channels_last);
  require_ok(conv_forward(conv.data(), input.data(), weight.data(), bias.data(), connectome.data(),
                          images(out, outputs, out_size, channels_last).data(), winners.data()));
  require_ok(conv_backward(conv.data(), input.data(), weight.data(), connectome.data(),
                           images(grad, outputs, out_size, channels_last).data(), winners.data(),
                           images(x_grad, channels, size, channels_last).data(), weight_grad.data(),
                           bias_grad.data()));
  print("conv", {out, x_grad, weight_grad, bias_grad});
}

void run_pool(i64 pixels) {
  const i64 batch = 2, maps = 12, pool = 3, outputs = 2;
  const Sizes sizes{batch, maps, pixels, pool, outputs, THREADS}, connectome = permutation(maps);
  Floats x = whole_numbers(batch * maps * pixels), x_grad = x;
  Floats grad = whole_numbers(batch * outputs * pixels), out = grad;
  std::vector<uint8_t> winners(x.size() / pool);
  require_ok(pool_forward(sizes.data(), x.data(), connectome.data(), out.data(), winners.data()));
  require_ok(
      pool_backward(sizes.data(), grad.data(), connectome.data(), winners.data(), x_grad.data()));
  print("pool", {out, x_grad});
}

void run_pointwise(i64 pixels, i64 inputs, i64 outputs, bool has_slope) {
  const Sizes sizes{pixels, inputs, outputs, THREADS};
  Floats x = whole_numbers(pixels * inputs), x_grad = x;
  Floats weight = whole_numbers(outputs * inputs), weight_grad = weight;
  Floats bias = whole_numbers(outputs), bias_grad = bias;
  Floats grad = whole_numbers(pixels * outputs), out = grad, slope_grad{0};
  const float half = 0.5, *slope = has_slope ? &half : nullptr;
  require_ok(
      pointwise_forward(sizes.data(), x.data(), weight.data(), bias.data(), slope, out.data()));
  require_ok(pointwise_backward(sizes.data(), grad.data(), x.data(), weight.data(), slope,
                                x_grad.data(), weight_grad.data(), bias_grad.data(),
                                slope_grad.data()));
  print("pointwise", {out, x_grad, weight_grad, bias_grad, slope_grad});
}

void run_first_layer(i64 outputs, i64 kernel) {
  const i64 batch = 3, inputs = 3, size = 19;
  const Sizes sizes{batch, inputs, size, size, outputs, kernel, THREADS};
  Floats x = whole_numbers(batch * size * size * inputs);
  Floats weight = whole_numbers(outputs * inputs * kernel * kernel), weight_grad = weight;
  Floats bias = whole_numbers(outputs), bias_grad = bias;
  Floats grad = whole_numbers(batch * size * size * outputs), out = grad;
  require_ok(first_layer_forward(sizes.data(), x.data(), weight.data(), bias.data(), out.data()));
  require_ok(first_layer_backward(sizes.data(), grad.data(), x.data(), weight_grad.data(),
                                  bias_grad.data()));
  print("first layer", {out, weight_grad, bias_grad});
}

// Its results are not whole, so only their first digits are printed.
void run_norm_pool(i64 channels, i64 pool) {
  const i64 batch = 3, size = 13, out_size = size / pool;
  const Sizes sizes{batch, channels, size, size, pool, true, THREADS};
  Floats x = whole_numbers(batch * size * size * channels), x_grad = x;
  Floats weight = whole_numbers(channels), weight_grad = weight;
  Floats bias = whole_numbers(channels), bias_grad = bias;
  Floats mean(channels), variance(channels), statistics(4 * channels), slope{0.25}, slope_grad{0};
  Floats grad = whole_numbers(batch * out_size * out_size * channels), out = grad, picked = grad;
  require_ok(norm_pool_forward(sizes.data(), x.data(), weight.data(), bias.data(), slope.data(),
                               mean.data(), variance.data(), 0.1, 1e-5, out.data(), picked.data(),
                               statistics.data()));
  require_ok(norm_pool_backward(sizes.data(), grad.data(), x.data(), picked.data(), slope.data(),
                                statistics.data(), x_grad.data(), weight_grad.data(),
                                bias_grad.data(), slope_grad.data()));
  print("norm pool", {out, variance, x_grad, weight_grad, bias_grad, slope_grad}, 4);
}

int main() {
  for (i64 kernel : {3, 4, 5, 7})
    for (i64 stride : {1, 2}) {
      for (i64 size = 1; size <= 13; size++)
        run_conv(4, size * stride, kernel, stride, 2, size % 2);
      for (i64 batch : {1, 2, 3, 9})
        for (i64 pool : {1, 3}) run_conv(batch, 15, kernel, stride, pool, pool == 3);
    }
  run_conv(5, 40, 3, 1, 5, true);
  for (i64 pixels : {1, 7, 600}) run_pool(pixels);
  for (i64 pixels : {1, 7, 300})
    for (i64 inputs : {5, 12, 128}) run_pointwise(pixels, inputs, 150 - inputs, inputs == 12);
  for (i64 outputs : {4, 13, 24})
    for (i64 kernel : {3, 5}) run_first_layer(outputs, kernel);
  for (i64 channels : {4, 13, 24})
    for (i64 pool : {1, 2, 3, 4}) run_norm_pool(channels, pool);
}
