// Expand, wire and max in one pass. A map exists only as one tile, in registers.
#pragma once
#include "tiles.h"

// Some consecutive units over one block.
struct UnitRun {
  const Wire* wires;
  const float *weight, *bias;
  const vec* input;
  vec* output;  // the plane of the first unit's output
  Mask* rises;  // [unit][slot - 1][pixel]: the lanes where a map beat the earlier ones
  i64 input_pitch, output_pitch;
  i64 units, pool_size, taps;
  i64 units_per_output, first_place;  // the first unit's place among those of its output
};

// sums[t] += the product of one filter row with the pixels under output t.
// Both branches add in the same order, so that they round alike.
template <class Filter, int TILE>
INLINE void add_filter_row(vec (&sums)[TILE], const vec* pixels, const float* weights,
                           const Footprint& footprint, Span<Filter, TILE> span) {
  if constexpr (Filter::WIDTH == 0) {
    for (i64 kx = 0; kx < footprint.kernel_w; kx++, pixels += footprint.dilation_w) {
      const vec weight = splat(weights[kx]);
      UNROLL for (int t = 0; t < TILE; t++)
        sums[t] += weight * pixels[t * footprint.stride_w];
    }
  } else {
    vec row[Filter::WIDTH];
    UNROLL for (int kx = 0; kx < Filter::WIDTH; kx++)
      row[kx] = splat(weights[kx]);
    span.for_each_pixel([&](int i) INLINE_LAMBDA {
      const vec pixel = pixels[i];
      span.for_each_tap(
          i, [&](int t, int kx) INLINE_LAMBDA { multiply_add(sums[t], row[kx], pixel); });
    });
  }
}

// Adds the units to their outputs, in the column of tiles that starts at x.
// The unrolled code must only be given finite and small values, which cannot produce a NaN.
template <class Filter, int TILE>
NOINLINE void pool_tiles(const UnitRun& unit_run, const Footprint& block, i64 x) {
  const UnitRun run = unit_run;  // copies, which the stores below cannot alias
  const Footprint footprint = block;
  const Span<Filter, TILE> span(footprint, x);
  const i64 pixels = footprint.rows * footprint.columns;
  const i64 kernel_w = Filter::WIDTH ? Filter::WIDTH : footprint.kernel_w;
  vec* plane = run.output;
  for (i64 unit = 0, place = run.first_place; unit < run.units; unit++) {
    const Wire* wires = run.wires + unit * run.pool_size;
    for (i64 y = 0; y < footprint.rows; y++) {
      const Footprint::Row rows = footprint.filter_rows[y];
      const vec* corner = run.input + y * footprint.row_step + rows.first_ky * footprint.ky_step +
                          x * footprint.stride_w;
      auto convolve = [&](Wire wire, vec(&map)[TILE]) INLINE_LAMBDA {
        const vec bias = splat(run.bias ? run.bias[wire.map] : 0);
        UNROLL for (int t = 0; t < TILE; t++)
          map[t] = bias;
        const vec* inputs = corner + wire.channel * run.input_pitch;
        const float* weights = run.weight + wire.map * run.taps + rows.first_ky * kernel_w;
        int left = rows.end_ky - rows.first_ky;
        do {
          add_filter_row(map, inputs, weights, footprint, span);
          inputs += footprint.ky_step, weights += kernel_w;
        } while (--left);
      };

      const i64 pixel = y * footprint.columns + x;
      Mask* rises = run.rises + unit * (run.pool_size - 1) * pixels + pixel;
      vec best[TILE];
      convolve(wires[0], best);
      for (i64 slot = 1; slot < run.pool_size; slot++, rises += pixels) {
        vec map[TILE];
        convolve(wires[slot], map);
        UNROLL for (int t = 0; t < TILE; t++)
          store_mask(rises + t,
                     Filter::WIDTH ? raise_to(best[t], map[t]) : raise_to_or_nan(best[t], map[t]));
      }
      if (place > 0) {
        UNROLL for (int t = 0; t < TILE; t++)
          best[t] += plane[pixel + t];
      }
      UNROLL for (int t = 0; t < TILE; t++)
        plane[pixel + t] = best[t];
    }
    if (++place == run.units_per_output) place = 0, plane += run.output_pitch;
  }
}

template <class Filter>
void pool_block(const UnitRun& run, const Footprint& footprint) {
  for_each_tile<Filter::WIDEST_TILE>(footprint.columns, [&](auto tile, i64 x) {
    pool_tiles<Filter, decltype(tile)::value>(run, footprint, x);
  });
}
