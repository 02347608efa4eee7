// Gradients of the fused convolution. Work is split by input channel, so no two tasks write the
// same value, and every sum has one order whatever the number of threads.
#pragma once
#include "conv.h"

constexpr i64 BACKWARD_BLOCK_PIXELS = 4096 / LANES;
constexpr i64 FILTER_CHUNK = 4;  // filters whose share of the input gradient is summed in registers

// A map's gradient is its unit's where the map won, and zero elsewhere. Its columns are spread out
// by the stride between zeros, so that the input gradient is a convolution of stride 1.
// Returns the sum, which is the bias gradient.
inline float route_gradient(const Conv& conv, const vec* grad, const uint8_t* winners, int slot,
                            i64 rows, vec* map_grad, i64 row_pitch) {
  const i64 width = conv.out_w, stride = conv.stride_w;
  vec sum{};
  for (i64 y = 0; y < rows; y++) {
    vec row_sum{};
    vec* to = map_grad + y * row_pitch;
#pragma GCC unroll 2
    for (i64 x = 0; x < width; x++, grad++, winners += LANES, to += stride) {
      vec routed = (vec)((load_bytes(winners) == slot) & (ivec)*grad);
      *to = routed;
      row_sum += routed;
    }
    sum += row_sum;
  }
  return sum_lanes(sum);
}

struct MapBlock {
  const vec* grads;  // at the column of output 0
  i64 rows, row_pitch;
  Range live_rows;  // of the input
};

template <int KH, int KW, int STEP>
INLINE void add_products(vec (&sums)[KH][KW], const vec* grads, const vec* pixels,
                         i64 pixel_pitch) {
  asm("" : "+r"(pixels));  // or GCC carries pixels over from the last step, and spills the sums
  vec grad[STEP];
  UNROLL for (int i = 0; i < STEP; i++)
    grad[i] = grads[i];
  UNROLL for (int x = 0; x < STEP + KW - 1; x++)

    UNROLL for (int ky = 0; ky < KH; ky++) {
      vec pixel = pixels[ky * pixel_pitch + x];
      UNROLL for (int i = 0; i < STEP; i++)
        if (x - i >= 0 && x - i < KW) multiply_add(sums[ky][x - i], grad[i], pixel);
    }
}

// The gradient of KH rows of one filter, at stride 1 along the row.
template <int KH, int KW>
__attribute__((noinline)) void filter_rows_gradient(const Conv& s, const MapBlock& map,
                                                    const vec* input, i64 first_ky,
                                                    float* filter_grad) {
  const i64 pixel_pitch = s.dilation_h * s.padded_w, width = s.out_w;
  vec sums[KH][KW] = {};
  for (i64 y = 0; y < map.rows; y++) {
    const i64 top = y * s.stride_h + first_ky * s.dilation_h;
    if (top + (KH - 1) * s.dilation_h < map.live_rows.begin || top >= map.live_rows.end) continue;
    const vec *grads = map.grads + y * map.row_pitch, *pixels = input + top * s.padded_w;
    i64 x = 0;
    for (; x + 3 <= width; x += 3)
      add_products<KH, KW, 3>(sums, grads + x, pixels + x, pixel_pitch);
    for (; x < width; x++) add_products<KH, KW, 1>(sums, grads + x, pixels + x, pixel_pitch);
  }
  UNROLL for (int ky = 0; ky < KH; ky++)

    UNROLL for (int kx = 0; kx < KW; kx++)
      filter_grad[ky * KW + kx] += sum_lanes(sums[ky][kx]);
}

// Takes as many filter rows at a time as the registers hold.
template <int KW, int KH = (REGISTERS - 5) / KW < KW ? (REGISTERS - 5) / KW : KW>
INLINE void unrolled_filter_gradient(const Conv& s, const MapBlock& map, const vec* input,
                                     float* filter_grad, i64 ky = 0) {
  for (; ky + KH <= s.kernel_h; ky += KH)
    filter_rows_gradient<KH, KW>(s, map, input, ky, filter_grad + ky * KW);
  if constexpr (KH > 1) unrolled_filter_gradient<KW, 1>(s, map, input, filter_grad, ky);
}

inline void general_filter_gradient(const Conv& s, const MapBlock& map, const vec* input,
                                    float* filter_grad) {
  const i64 stride = s.stride_w, width = s.out_w;
  for (i64 ky = 0; ky < s.kernel_h; ky++)
    for (i64 kx = 0; kx < s.kernel_w; kx++) {
      vec sums[4] = {};
      for (i64 y = 0; y < map.rows; y++) {
        const vec* grads = map.grads + y * map.row_pitch;
        const vec* pixels =
            input + (y * s.stride_h + ky * s.dilation_h) * s.padded_w + kx * s.dilation_w;
        i64 x = 0;
        for (; x + 4 <= width; x += 4) UNROLL for (int i = 0; i < 4; i++)
            sums[i] += grads[(x + i) * stride] * pixels[(x + i) * stride];
        for (; x < width; x++) sums[0] += grads[x * stride] * pixels[x * stride];
      }
      *filter_grad++ += sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
    }
}

// A filter row and the row of map gradients that it carries to one input row.
struct RowPair {
  int32_t grads, weights;
};

// Adds the gradients of `count` maps to a column of tiles of their input channel.
// The pairs of input row y are pairs[starts[y]] up to pairs[starts[y + 1]].
struct InputBlock {
  const vec* grads;
  const float* mirrored_filters;
  const RowPair* pairs;
  const int32_t* starts;
  vec* input_grad;
  i64 count, rows, width, plane_pitch;
};

template <int KW, int TILE>
__attribute__((noinline)) void input_gradient_tile(const Conv& s, const InputBlock& block, i64 x) {
  const i64 taps = s.taps(), kernel_w = s.kernel_w, dilation = s.dilation_w;
  for (i64 y = 0; y < block.rows; y++) {
    vec* input_grad = block.input_grad + y * block.width + x;
    vec sums[TILE];
    UNROLL for (int t = 0; t < TILE; t++)
      sums[t] = input_grad[t];
    for (i64 i = block.starts[y]; i < block.starts[y + 1]; i++) {
      const vec* grads = block.grads + block.pairs[i].grads + x;
      const float* weights = block.mirrored_filters + block.pairs[i].weights;
      for (i64 f = 0; f < block.count; f++, grads += block.plane_pitch, weights += taps)
        add_filter_row<KW>(sums, grads, weights, kernel_w, 1, dilation);
    }
    UNROLL for (int t = 0; t < TILE; t++)
      input_grad[t] = sums[t];
  }
}

// The tensors of one backward pass, and the sizes of a thread's scratch planes.
struct Backward {
  const Conv& s;
  const Images &x, &grad, &x_grad;
  const uint8_t* winners;
  const i64 block_rows = s.block_rows(BACKWARD_BLOCK_PIXELS), in_rows = s.input_rows(block_rows);
  const i64 margin = (s.kernel_w - 1) * s.dilation_w;
  const i64 map_pitch = greater(s.padded_w, x.width + s.pad_left + margin);
  const i64 map_plane = plane_pitch(block_rows, map_pitch),
            grad_plane = plane_pitch(block_rows, s.out_w);
  const i64 in_plane = plane_pitch(in_rows, s.padded_w),
            x_grad_plane = plane_pitch(in_rows, x.width);
  const i64 chunk = lesser(CHANNEL_CHUNK, s.channels);
  const i64 padded_size = chunk * in_plane + FILTER_CHUNK * map_plane;
  const i64 scratch_size = padded_size + chunk * x_grad_plane + s.outputs * grad_plane;
  const i64 pair_count = block_rows * s.kernel_h;

  struct Source {
    int32_t output, unit, slot;
  };
  Buffer<Source> sources{s.maps()};
  Buffer<float> mirrored_filters{s.maps() * s.taps()};
  Buffer<vec> scratch{s.threads * scratch_size};
  Buffer<RowPair> row_pairs{s.threads * pair_count};
  Buffer<int32_t> row_starts{s.threads * (in_rows + 1)};

  Status prepare(const float* weight, const i64* connectome) {
    Buffer<i64> places(s.maps());
    if (!places || !sources || !mirrored_filters || !scratch || !row_pairs || !row_starts)
      return OUT_OF_MEMORY;
    if (!invert(connectome, s.maps(), places)) return NOT_A_PERMUTATION;
    const int32_t pool_size = s.pool_size, units_per_output = s.units_per_output();
    for (i64 map = 0; map < s.maps(); map++) {
      int32_t place = places[map], unit = place / pool_size;
      sources[map] = {unit / units_per_output, unit, place % pool_size};
    }
    if (x_grad.data)
      for (i64 row = 0; row < s.maps() * s.taps(); row += s.kernel_w)
        for (i64 kx = 0; kx < s.kernel_w; kx++)
          mirrored_filters[row + kx] = weight[row + s.kernel_w - 1 - kx];
    return OK;
  }

  void pair_rows(Window window, Range live_rows, i64 rows, RowPair* pairs, int32_t* starts) const {
    int32_t count = 0;
    for (i64 y = 0; y < window.rows; y++) {
      starts[y] = count;
      if (y < live_rows.begin || y >= live_rows.end) continue;
      for (i64 ky = 0; ky < s.kernel_h; ky++) {
        i64 top = y - ky * s.dilation_h;
        if (top >= 0 && top % s.stride_h == 0 && top / s.stride_h < rows)
          pairs[count++] = {int32_t(top / s.stride_h * map_pitch), int32_t(ky * s.kernel_w)};
      }
    }
    starts[window.rows] = count;
  }

  // Adds one block of rows of a group to the input gradient and to the group's filter gradients,
  // which hold taps + 1 values a map: the bias comes last.
  void run_block(const Group& group, Range rows, Range channels, int thread,
                 float* filter_grads) const {
    vec *inputs = scratch + thread * scratch_size, *map_grads = inputs + chunk * in_plane;
    vec *input_grads = inputs + padded_size, *grads = input_grads + chunk * x_grad_plane;
    RowPair* pairs = row_pairs + thread * pair_count;
    int32_t* starts = row_starts + thread * (in_rows + 1);
    const Window window = s.input_window(group, rows);
    const Range live_rows = s.live_rows(group, window, x.height);
    pair_rows(window, live_rows, rows.size(), pairs, starts);

    move<PACK>(grad, group, s.output_window(group, rows), {0, s.outputs},
               {grads, grad_plane, s.out_w});
    if (const float units = s.units_per_output(); units > 1)
      for (i64 o = 0; o < s.outputs; o++)
        for (i64 i = 0; i < rows.size() * s.out_w; i++) grads[o * grad_plane + i] /= units;

    const uint8_t* block_winners = winners + s.winner_offset(group, 0, rows.begin);
    const i64 winner_pitch = group.rows * s.out_w * LANES;
    auto run_filters = [&](auto kernel_width, Range maps, const vec* input, vec* input_grad) {
      constexpr int KW = decltype(kernel_width)::value;
      for (i64 map = maps.begin; map < maps.end; map++) {
        const Source source = sources[map];
        vec* map_grad = map_grads + (map - maps.begin) * map_plane + margin;
        float bias_grad = route_gradient(s, grads + source.output * grad_plane,
                                         block_winners + source.unit * winner_pitch, source.slot,
                                         rows.size(), map_grad, map_pitch);
        if (!filter_grads) continue;
        float* filter_grad = filter_grads + map * (s.taps() + 1);
        filter_grad[s.taps()] += bias_grad;
        const MapBlock block{map_grad, rows.size(), map_pitch, live_rows};
        if constexpr (KW == 0) general_filter_gradient(s, block, input, filter_grad);
        else unrolled_filter_gradient<KW>(s, block, input, filter_grad);
      }
      if (!x_grad.data) return;
      const InputBlock block{map_grads + s.pad_left,
                             mirrored_filters + maps.begin * s.taps(),
                             pairs,
                             starts,
                             input_grad,
                             maps.size(),
                             window.rows,
                             x.width,
                             map_plane};
      for_each_tile(x.width, [&](auto tile, i64 column) {
        input_gradient_tile<KW, decltype(tile)::value>(s, block, column);
      });
    };

    for (i64 first = channels.begin; first < channels.end; first += chunk) {
      const Range some{first, lesser(first + chunk, channels.end)};
      if (filter_grads)
        move<PACK>(x, group, window, some, {inputs + s.pad_left, in_plane, s.padded_w});
      for (i64 c = some.begin; c < some.end; c++) {
        vec* input_grad = input_grads + (c - first) * x_grad_plane;
        if (x_grad.data) memset(input_grad, 0, x_grad_plane * sizeof(vec));
        for (i64 map = c * s.filters, end = map + s.filters; map < end; map += FILTER_CHUNK)
          with_kernel_width(s.unrolled_width(), [&](auto kernel_width) {
            run_filters(kernel_width, {map, lesser(map + FILTER_CHUNK, end)},
                        inputs + (c - first) * in_plane, input_grad);
          });
      }
      if (x_grad.data)
        move<UNPACK_ADD>(x_grad, group, window, some, {input_grads, x_grad_plane, x.width});
    }
  }
};

// x_grad must hold zeros. filter_grads is [group][map][taps + 1], to be summed over the groups.
// Either is null if it is not wanted.
extern "C" Status conv_backward(const Conv& s, const Images& x, const float* weight,
                                const i64* connectome, const Images& grad, const uint8_t* winners,
                                const Images& x_grad, float* filter_grads) {
  Backward pass{s, x, grad, x_grad, winners};
  if (Status status = pass.prepare(weight, connectome)) return status;
  const i64 shares = lesser(s.channels, ceil_div(s.threads, s.groups()));
  const i64 per_map = s.taps() + 1;
  parallel_for(s.groups() * shares, s.threads, [&](i64 task, int thread) {
    const Group group(task / shares, s.batch, s.out_h);
    const Range channels = part_of(s.channels, shares, task % shares);
    float* sums = filter_grads ? filter_grads + task / shares * s.maps() * per_map : nullptr;
    if (sums)
      memset(sums + channels.begin * s.filters * per_map, 0,
             channels.size() * s.filters * per_map * sizeof(float));
    memset(pass.scratch + thread * pass.scratch_size, 0, pass.padded_size * sizeof(vec));
    for (i64 row = 0; row < group.rows; row += pass.block_rows)
      pass.run_block(group, {row, lesser(row + pass.block_rows, group.rows)}, channels, thread,
                     sums);
  });
  return OK;
}
