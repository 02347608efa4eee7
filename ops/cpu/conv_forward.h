// Expand, wire, max and mean in one pass. A map exists only as one tile, in registers.
#pragma once
#include "conv.h"

constexpr i64 FORWARD_BLOCK_PIXELS = 4096 / LANES;

struct Wire {
  i64 plane;  // where the map's input channel starts in the packed block
  const float* filter;
  float bias;
};

// One unit over a block of rows.
struct UnitBlock {
  const Wire* wires;
  const vec* input;
  vec* output;
  uint8_t* winners;  // null when no backward pass follows
  i64 rows;
  Range live_rows;  // of the input
  bool first_of_output;
};

template <int KW, int TILE>
__attribute__((noinline)) void pool_tile(const Conv& conv, const UnitBlock unit, i64 x) {
  const Conv s = conv;  // a copy, which the byte stores below cannot alias
  for (i64 y = 0; y < unit.rows; y++) {
    const vec* corner = unit.input + y * s.stride_h * s.padded_w + x * s.stride_w;
    // The unrolled code has only finite filters, so it can skip their rows that meet the padding.
    i64 first_ky = 0, end_ky = s.kernel_h;
    while (KW && first_ky + 1 < end_ky &&
           y * s.stride_h + first_ky * s.dilation_h < unit.live_rows.begin)
      first_ky++;
    while (KW && first_ky + 1 < end_ky &&
           y * s.stride_h + (end_ky - 1) * s.dilation_h >= unit.live_rows.end)
      end_ky--;
    vec best[TILE];
    ivec winner[TILE];
    for (int slot = 0; slot < s.pool_size; slot++) {
      const Wire& wire = unit.wires[slot];
      vec map[TILE];
      UNROLL for (int t = 0; t < TILE; t++)
        map[t] = splat(wire.bias);
      i64 ky = first_ky;
      do
        add_filter_row<KW>(map, corner + wire.plane + ky * s.dilation_h * s.padded_w,
                           wire.filter + ky * (KW ? KW : s.kernel_w), s.kernel_w, s.stride_w,
                           s.dilation_w);
      while (++ky < end_ky);
      if (slot == 0) {
        UNROLL for (int t = 0; t < TILE; t++)
          best[t] = map[t], winner[t] = ivec{};
        continue;
      }
      UNROLL for (int t = 0; t < TILE; t++) {
        // The unrolled code is only given blocks that cannot produce a NaN.
        ivec wins = KW ? map[t] > best[t] : beats(map[t], best[t]);
        best[t] = wins ? map[t] : best[t];
        ivec candidate = wins & slot;
        winner[t] = candidate > winner[t] ? candidate : winner[t];
      }
    }
    const i64 pixel = y * s.out_w + x;
    vec* output = unit.output + pixel;
    if (unit.first_of_output) {
      UNROLL for (int t = 0; t < TILE; t++)
        output[t] = best[t];
    } else {
      UNROLL for (int t = 0; t < TILE; t++)
        output[t] += best[t];
    }
    if (unit.winners) {
      UNROLL for (int t = 0; t < TILE; t++)
        store_bytes(unit.winners + (pixel + t) * LANES, winner[t]);
    }
  }
}

// True if every value is below 2^48 in size, so that no sum of their products overflows.
inline bool is_moderate(const float* values, i64 count) {
  int32_t largest = 0;
#pragma omp simd reduction(max : largest)
  for (i64 i = 0; i < count; i++) {
    int32_t size = load<int32_t>(values + i) & 0x7fffffff;
    largest = size > largest ? size : largest;
  }
  return largest < (127 + 48) << 23;
}

inline void pool_output(const Conv& s, UnitBlock unit, i64 winner_pitch, int unrolled_width) {
  const i64 units = s.units_per_output();
  for (i64 a = 0; a < units; a++) {
    unit.first_of_output = a == 0;
    with_kernel_width(unrolled_width, [&](auto kw) {
      for_each_tile(s.out_w, [&](auto tile, i64 x) {
        pool_tile<decltype(kw)::value, decltype(tile)::value>(s, unit, x);
      });
    });
    unit.wires += s.pool_size;
    if (unit.winners) unit.winners += winner_pitch;
  }
  if (units > 1)
    for (i64 i = 0; i < unit.rows * s.out_w; i++) unit.output[i] /= (float)units;
}

extern "C" Status conv_forward(const Conv& s, const Images& x, const float* weight,
                               const float* bias, const i64* connectome, const Images& out,
                               uint8_t* winners) {
  const i64 block_rows = s.block_rows(FORWARD_BLOCK_PIXELS);
  const i64 in_plane = plane_pitch(s.input_rows(block_rows), s.padded_w);
  const i64 out_plane = plane_pitch(block_rows, s.out_w);
  const i64 input_size = s.channels * in_plane,
            scratch_size = input_size + CHANNEL_CHUNK * out_plane;
  Buffer<vec> scratch(s.threads * scratch_size);
  Buffer<i64> places(s.maps());
  Buffer<Wire> wires(s.maps());
  Buffer<bool> cleared(s.threads);
  if (!scratch || !places || !wires || !cleared) return OUT_OF_MEMORY;
  if (!invert(connectome, s.maps(), places)) return NOT_A_PERMUTATION;
  for (i64 c = 0, map = 0; c < s.channels; c++)
    for (i64 f = 0; f < s.filters; f++, map++)
      wires[places[map]] = {c * in_plane, weight + map * s.taps(), bias ? bias[map] : 0};
  memset(cleared, 0, s.threads);
  const bool moderate_filters =
      is_moderate(weight, s.maps() * s.taps()) && (!bias || is_moderate(bias, s.maps()));

  // A task is a block of rows of one group, and a share of the outputs if blocks are few.
  const i64 blocks = ceil_div(Group(0, s.batch, s.out_h).rows, block_rows);
  const i64 shares = lesser(s.outputs, ceil_div(s.threads, s.groups() * blocks));
  parallel_for(s.groups() * blocks * shares, s.threads, [&](i64 task, int thread) {
    const Group group(task / shares / blocks, s.batch, s.out_h);
    const i64 first_row = task / shares % blocks * block_rows;
    const Range rows{first_row, lesser(first_row + block_rows, group.rows)};
    if (rows.size() <= 0) return;
    vec *input = scratch + thread * scratch_size, *output = input + input_size;
    if (!cleared[thread]) memset(input, 0, input_size * sizeof(vec));  // the side padding
    cleared[thread] = true;
    const Window window = s.input_window(group, rows);
    const Range live_rows = s.live_rows(group, window, x.height);
    move<PACK>(x, group, window, {0, s.channels}, {input + s.pad_left, in_plane, s.padded_w});
    const bool no_nan = moderate_filters && is_moderate((float*)input, input_size * LANES);

    const Range share = part_of(s.outputs, shares, task % shares);
    for (i64 first = share.begin; first < share.end; first += CHANNEL_CHUNK) {
      const Range chunk{first, lesser(first + CHANNEL_CHUNK, share.end)};
      for (i64 o = chunk.begin; o < chunk.end; o++) {
        const i64 unit = o * s.units_per_output();
        uint8_t* won = winners ? winners + s.winner_offset(group, unit, first_row) : nullptr;
        pool_output(s,
                    {wires + unit * s.pool_size, input, output + (o - first) * out_plane, won,
                     rows.size(), live_rows, true},
                    group.rows * s.out_w * LANES, no_nan ? s.unrolled_width() : 0);
      }
      move<UNPACK>(out, group, s.output_window(group, rows), chunk, {output, out_plane, s.out_w});
    }
  });
  return OK;
}
