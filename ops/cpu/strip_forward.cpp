// The forward pass in strips. A map exists only as three rows of a strip, in registers.
#if LANES == 16
#include "planes.h"

// Some maps of one unit over one strip. The pointers are to the strip's first row.
struct StripMaps {
  const float *inputs[2], *filters[2], *biases[2];
  const vec* earlier;   // the max of the unit's earlier maps, or null
  Mask* rises;  // [map][row][strip]: the lanes where a map beat the earlier ones
  vec* running_max;     // for the unit's later maps, or null if the result goes to `out`
  float* out;
  bool adds;  // to what `out` holds
  const float* upcoming[2];
};

// Walks down the input's rows. Each completes the output row above it and starts the one below.
// Padding is read as zeros and multiplied, so infinities and NaN need no path of their own.
template <int MAPS>
INLINE void pool_strip(StripMaps maps, const Strip& strip) {
  vec taps[MAPS][9], bias[MAPS], sums[MAPS][3];
  UNROLL for (int m = 0; m < MAPS; m++) {
    UNROLL for (int tap = 0; tap < 9; tap++)
      taps[m][tap] = splat(maps.filters[m][tap]);
    bias[m] = splat(*maps.biases[m]);
  }
  strip.for_each_row([&](auto rows, Mask live, i64 here, i64 above) INLINE_LAMBDA {
    UNROLL for (int m = 0; m < MAPS; m++)
      sums[m][2] = sums[m][1], sums[m][1] = sums[m][0], sums[m][0] = bias[m];
    UNROLL for (int kx = 0; kx < 3; kx++) {
      UNROLL for (int m = 0; m < MAPS; m++) {
        const vec pixels = load_lanes(strip.inside[kx] & live, maps.inputs[m] + here + kx - 1);
        UNROLL for (int ky = rows.FIRST; ky <= rows.LAST; ky++)
          multiply_add(sums[m][ky], taps[m][3 * ky + kx], pixels);
      }
    }
    if constexpr (rows.LAST < 2) return;

    vec best = sums[0][2];
    if (maps.earlier) {
      best = *maps.earlier++;
      store_mask(maps.rises - strip.rows * strip.mask_pitch, raise_to_or_nan(best, sums[0][2]));
    }
    if constexpr (MAPS == 2) store_mask(maps.rises, raise_to_or_nan(best, sums[1][2]));
    maps.rises += strip.mask_pitch;
    if (maps.running_max) {
      *maps.running_max++ = best;
      return;
    }
    if (maps.adds) best += load_lanes(strip.inside[1], maps.out + above);
    store_lanes(strip.inside[1], maps.out + above, best);
    fetch(maps.upcoming[0] + above), fetch(maps.upcoming[1] + above);
  });
}

// The tensors of one forward pass, which its threads share.
struct StripForward {
  const StripPlan& plan;
  const Images &x, &out;
  const float *weight, *bias;
  const Wire* wires;
  Mask* winners;  // null when no backward pass follows
};

// One thread's part of it.
class StripForwardWorker : StripForward {
  const Conv& s = plan.s;
  const i64 bits = plan.bits, per_output = s.units_per_output();
  const i64 most_masks = plan.most_rows * plan.strips;
  PlaneBuffer inputs{x, s.channels, plan.most_rows + 2};
  PlaneBuffer outputs{out, lesser(STRIP_CHUNK, s.outputs), plan.most_rows};
  Buffer<vec> running_max{plan.most_rows};
  const i64 rises_per_unit = s.pool_size * most_masks;
  Buffer<Mask> rises{STRIP_CHUNK * rises_per_unit + MASK_RUN};
  Buffer<Mask> encoded{bits * most_masks + MASK_RUN};
  Prefetch next_outputs, next_inputs;

  // Some units of a band. Row 0 of each `Planes` is the band's first.
  struct UnitRun {
    Band band;
    Range units;
    Planes from, to;  // `to` starts at the first unit's output
  };

  // With PAIRS, each output is the max of two maps.
  template <bool PAIRS>
  NOINLINE void pool_units(const UnitRun run, i64 index) const {
    static constexpr float NO_BIAS = 0;
    const Strip strip(plan, run.band, index);
    const i64 pool_size = PAIRS ? 2 : s.pool_size, masks = strip.rows * strip.mask_pitch;
    // Of two maps, the second wins where it rose.
    const bool rises_win = winners && pool_size == 2;
    Mask* unit_rises = rises_win ? winners_of(run.band, run.units.begin) : rises;
    const i64 rises_pitch = rises_win ? plan.masks_per_plane() : rises_per_unit;
    const float* const first_input = run.from.data + strip.column;
    const float *const filters = weight, *const biases = bias ? bias : &NO_BIAS;
    const i64 bias_mask = bias ? -1 : 0;
    const Wire* wire = wires + run.units.begin * pool_size;
    float* output = run.to.data + strip.column;
    i64 place = run.units.begin % per_output;
    for (i64 unit = run.units.begin; unit < run.units.end; unit++, unit_rises += rises_pitch) {
      auto pool_from = [&](i64 slot, auto count) INLINE_LAMBDA {
        StripMaps maps;
        UNROLL for (int m = 0; m < count.value; m++, wire++) {
          maps.inputs[m] = first_input + wire->channel * run.from.pitch;
          maps.filters[m] = filters + wire->map * 9L;
          maps.biases[m] = biases + (wire->map & bias_mask);
        }
        maps.earlier = slot > 0 ? running_max.data : nullptr;
        maps.rises = unit_rises + slot * masks + index;
        maps.running_max = slot + count.value < pool_size ? running_max.data : nullptr;
        maps.out = output, maps.adds = !PAIRS && place > 0;
        maps.upcoming[0] = next_outputs.plane(unit) + strip.column;
        maps.upcoming[1] = next_inputs.plane(unit) + strip.column;
        pool_strip<count.value>(maps, strip);
      };
      i64 slot = 0;
      for (; slot + 2 <= pool_size; slot += 2) pool_from(slot, Constant<2>{});
      if (slot < pool_size) pool_from(slot, Constant<1>{});
      if (PAIRS || ++place == per_output) place = 0, output += run.to.pitch;
    }
  }

  Mask* winners_of(const Band& band, i64 unit) const {
    return winners + plan.first_winner(band) + unit * plan.masks_per_unit();
  }

  void keep_winners(const Band& band, Range units) {
    const i64 masks = band.rows.size() * plan.strips;
    for (i64 i = 0; i < units.size(); i++) {
      encode_winners(rises + i * rises_per_unit, s.pool_size, bits, masks, encoded);
      for (i64 bit = 0; bit < bits; bit++)
        memcpy(winners_of(band, units.begin + i) + bit * plan.masks_per_plane(),
               encoded + bit * masks, masks * sizeof(Mask));
    }
  }

 public:
  explicit StripForwardWorker(const StripForward& pass) : StripForward(pass) {}
  explicit operator bool() const { return inputs && outputs && running_max && rises && encoded; }

  void run(i64 index, Range share) {
    const Band band = plan[index], next = plan[lesser(index + 1, plan.bands - 1)];
    const Range all_units{share.begin * per_output, share.end * per_output};
    next_outputs = {{out, band, share}, all_units, true};
    next_inputs = {{x, next, {0, s.channels}}, all_units};

    Planes from = inputs.read({x, band.with_halo(s.out_h), {0, s.channels}});
    if (band.rows.begin > 0) from.data += s.out_w;
    for_each_chunk(share, STRIP_CHUNK, [&](Range some) {
      const Region region{out, band, some};
      const Planes to = outputs.planes(region);
      for_each_chunk({some.begin * per_output, some.end * per_output}, STRIP_CHUNK, [&](Range units) {
        const UnitRun run{band, units, from, {to[units.begin / per_output - some.begin], to.pitch}};
        for (i64 strip = 0; strip < plan.strips; strip++)
          if (s.pool_size == 2 && per_output == 1) pool_units<true>(run, strip);
          else pool_units<false>(run, strip);
        if (winners && s.pool_size > 2) keep_winners(band, units);
      });
      for (i64 i = 0; per_output > 1 && i < some.size(); i++) {
#pragma omp simd
        for (i64 pixel = 0; pixel < region.pixels(); pixel++) to[i][pixel] /= per_output;
      }
      outputs.commit(region);
    });
  }
};

Status strip_forward(const StripPlan& plan, const Images& x, const float* weight, const float* bias,
                     const Wire* wires, const Images& out, Mask* winners) {
  const StripForward pass{plan, x, out, weight, bias, wires, winners};
  return on_each_thread(plan.s.threads, [&](i64 thread) {
    StripForwardWorker worker(pass);
    if (!worker) return OUT_OF_MEMORY;
    for_each_share(plan.bands, plan.s.outputs, plan.s.threads, thread,
                   [&](i64 band, Range share) { worker.run(band, share); });
    return OK;
  });
}
#endif
