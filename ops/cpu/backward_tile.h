// A map's gradient is its unit's where the map won, and zero elsewhere. It exists only as one
// tile, in registers, and from there goes to the filter, the bias and the input.
#pragma once
#include "products.h"

// Some consecutive maps of one input channel, over one block.
struct MapRun {
  const vec* const* grads;  // for each map, the plane of its output
  const Mask* won;          // [map][pixel]
  const float* weight;
  const vec* input;
  vec* input_grad;  // null if it is not wanted
  vec* sums;        // likewise; [map][taps + 1]: the gradients of the filter, then of the bias
  i64 maps, taps;
  bool prefetches;  // the gradients are too many for the second-level cache
};

template <class Filter, int TILE>
INLINE void add_to_filter_row(vec* sums, const vec (&grads)[TILE], const vec* pixels,
                              const Footprint& footprint, Span<Filter, TILE> span) {
  if constexpr (Filter::WIDTH == 0) {
    for (i64 kx = 0; kx < footprint.kernel_w; kx++, pixels += footprint.dilation_w) {
      vec sum = sums[kx];
      UNROLL for (int t = 0; t < TILE; t++)
        sum += grads[t] * pixels[t * footprint.stride_w];
      sums[kx] = sum;
    }
  } else {
    // Three sums alone would wait on each other, so odd outputs get three more where they fit.
    constexpr int SETS = Filter::WIDTH == 3 && TILE >= 4 && TILE + 8 <= REGISTERS ? 2 : 1;
    vec row[SETS][Filter::WIDTH] = {};
    UNROLL for (int kx = 0; kx < Filter::WIDTH; kx++)
      row[0][kx] = sums[kx];
    span.for_each_pixel([&](int i) INLINE_LAMBDA {
      const vec pixel = pixels[i];
      span.for_each_tap(i, [&](int t, int kx)
                               INLINE_LAMBDA { multiply_add(row[t % SETS][kx], grads[t], pixel); });
    });
    UNROLL for (int kx = 0; kx < Filter::WIDTH; kx++)
      sums[kx] = SETS == 2 ? row[0][kx] + row[SETS - 1][kx] : row[0][kx];
  }
}

template <class Filter, int TILE>
INLINE void add_to_input_row(vec* pixels, const vec (&grads)[TILE], const float* weights,
                             const Footprint& footprint, Span<Filter, TILE> span) {
  if constexpr (Filter::WIDTH == 0) {
    for (i64 kx = 0; kx < footprint.kernel_w; kx++, pixels += footprint.dilation_w) {
      const vec weight = splat(weights[kx]);
      UNROLL for (int t = 0; t < TILE; t++)
        pixels[t * footprint.stride_w] += grads[t] * weight;
    }
  } else {
    vec row[Filter::WIDTH];
    UNROLL for (int kx = 0; kx < Filter::WIDTH; kx++)
      row[kx] = splat(weights[kx]);
    span.for_each_pixel([&](int i) INLINE_LAMBDA {
      vec pixel = pixels[i];
      span.for_each_tap(
          i, [&](int t, int kx) INLINE_LAMBDA { multiply_add(pixel, grads[t], row[kx]); });
      pixels[i] = pixel;
    });
  }
}

// The same for two maps, in one pass over the pixels.
template <class Filter, int TILE>
INLINE void add_two_to_input_row(vec* pixels, const vec (&first)[TILE], const vec (&second)[TILE],
                                 const float* weights, i64 taps, Span<Filter, TILE> span) {
  vec rows[2][Filter::WIDTH];
  UNROLL for (int kx = 0; kx < Filter::WIDTH; kx++) {
    rows[0][kx] = splat(weights[kx]);
    rows[1][kx] = splat(weights[taps + kx]);
  }
  span.for_each_pixel([&](int i) INLINE_LAMBDA {
    vec pixel = pixels[i];
    span.for_each_tap(i, [&](int t, int kx) INLINE_LAMBDA {
      multiply_add(pixel, first[t], rows[0][kx]);
      multiply_add(pixel, second[t], rows[1][kx]);
    });
    pixels[i] = pixel;
  });
}

template <int TILE>
INLINE void route(vec (&grads)[TILE], const vec* output_grads, const Mask* won, vec* bias_sum) {
  UNROLL for (int t = 0; t < TILE; t++)
    grads[t] = keep_lanes(load_mask(won + t), output_grads[t]);
  if (!bias_sum) return;
  vec halves[2] = {*bias_sum, grads[0]};
  UNROLL for (int t = 1; t < TILE; t++)
    halves[t / 2 % 2] += grads[t];
  *bias_sum = halves[0] + halves[1];
}

// The column of tiles that starts at x. Idle lanes have a gradient of zero, which adds nothing as
// long as all values are finite and small.
template <class Filter, int TILE>
NOINLINE void spread_tiles(const MapRun& map_run, const Footprint& block, const ProductList& list,
                           i64 x) {
  const MapRun run = map_run;  // copies, which the stores below cannot alias
  const Footprint footprint = block;
  const RowStep* const steps = list.steps;
  const i64 step_count = list.step_count;
  const RowProduct* const products = list.products;
  const Span<Filter, TILE> span(footprint, x);
  const i64 columns = footprint.columns, pixels = footprint.rows * columns;
  const vec* input = run.input + x * footprint.stride_w;
  vec* input_grad = run.input_grad ? run.input_grad + x * footprint.stride_w : nullptr;
  for (i64 i = 0; i < step_count; i++) {
    const RowStep& step = steps[i];
    const i64 pixel = step.y * columns + x;
    const bool pair = Filter::STRIDE == 1 && step.rows == 2;
    // The wiring is random, so no hardware can foresee the gradients of the map after the next.
    auto prefetch_after = [&](i64 map) INLINE_LAMBDA {
      if (!run.prefetches || run.maps < 2) return;
      const vec* later = map + 2 < run.maps
                             ? run.grads[map + 2] + pixel
                             : run.grads[map + 2 - run.maps] + pixel + step.rows * columns;
      for (i64 row = 0; row < step.rows; row++, later += columns)
        UNROLL for (int t = 0; t < TILE; t += 64 / sizeof(vec))
          __builtin_prefetch(later + t);
    };
    for (i64 map = 0; map < run.maps; map++) {
      prefetch_after(map);
      const vec* output_grads = run.grads[map] + pixel;
      const Mask* won = run.won + map * pixels + pixel;
      const float* filter = run.weight + map * run.taps;
      vec* sums = run.sums ? run.sums + map * (run.taps + 1) : nullptr;
      vec* bias_sum = sums ? sums + run.taps : nullptr;
      vec grads[TILE], second[TILE];
      route(grads, output_grads, won, bias_sum);
      // At stride 2 a map does too little for each pixel that it stores, so maps go in twos.
      if constexpr (Filter::STRIDE == 2 && REGISTERS == 32) {
        if (sums && input_grad && map + 1 < run.maps) {
          vec* second_sums = bias_sum + 1;
          prefetch_after(++map);
          route(second, run.grads[map] + pixel, won + pixels, second_sums + run.taps);
          for (i64 p = step.begin; p < step.ends[SECOND]; p++) {
            const RowProduct at = products[p];
            add_to_filter_row(sums + at.tap, grads, input + at.pixel, footprint, span);
            add_to_filter_row(second_sums + at.tap, second, input + at.pixel, footprint, span);
            add_two_to_input_row(input_grad + at.pixel, grads, second, filter + at.tap, run.taps,
                                 span);
          }
          continue;
        }
      }
      if (pair) route(second, output_grads + columns, won + columns, bias_sum);

      const RowProduct* product = products + step.begin;
      for (int blend = FIRST;; blend++) {
        for (const RowProduct* end = products + step.ends[pair ? blend : SECOND]; product < end;
             product++) {
          const RowProduct at = *product;
          if (sums) add_to_filter_row(sums + at.tap, grads, input + at.pixel, footprint, span);
          if (input_grad)
            add_to_input_row(input_grad + at.pixel, grads, filter + at.tap, footprint, span);
        }
        if (!pair || blend == SECOND) break;
        if (blend == FIRST) {
          UNROLL for (int t = 0; t < TILE; t++)
            grads[t] += second[t];
        } else if (blend == SUM) {
          UNROLL for (int t = 0; t < TILE; t++)
            grads[t] = grads[t] - second[t] - second[t];
        } else {
          UNROLL for (int t = 0; t < TILE; t++)
            grads[t] = second[t];
        }
      }
    }
  }
}

template <class Filter>
void spread_block(const MapRun& run, const Footprint& footprint, const ProductList& list) {
  for_each_tile<Filter::WIDEST_TILE>(footprint.columns, [&](auto tile, i64 x) {
    spread_tiles<Filter, decltype(tile)::value>(run, footprint, list, x);
  });
}

// The same for any values, slowly. A lane whose output pixel does not exist adds nothing, even
// where its zero meets an infinite input or weight.
inline void spread_any_gradients(const MapRun& run, const Footprint& footprint,
                                 const Images& output, const Window& window) {
  const i64 pixels = footprint.rows * footprint.columns;
  for (i64 i = 0; i < pixels; i++) {
    const i64 y = i / footprint.columns, x = i % footprint.columns;
    const Mask real = window.lanes_inside(output, y, x);
    for (i64 map = 0; map < run.maps; map++) {
      const vec grad = keep_lanes(run.won[map * pixels + i], run.grads[map][i]);
      const i64 first_sum = map * (run.taps + 1);
      if (run.sums) run.sums[first_sum + run.taps] += grad;
      for (i64 ky = 0, tap = 0; tap < run.taps; ky++)
        for (i64 kx = 0; kx < footprint.kernel_w; kx++, tap++) {
          const i64 pixel = y * footprint.row_step + ky * footprint.ky_step +
                            x * footprint.stride_w + kx * footprint.dilation_w;
          if (run.sums) run.sums[first_sum + tap] += grad * keep_lanes(real, run.input[pixel]);
          if (run.input_grad)
            run.input_grad[pixel] +=
                grad * keep_lanes(real, splat(run.weight[map * run.taps + tap]));
        }
    }
  }
}
