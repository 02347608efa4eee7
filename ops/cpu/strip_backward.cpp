// The backward pass in strips. A map's gradient is its unit's where the map won, and zero elsewhere,
// so it is a masked load. Each load serves both the input's gradient and the filter's.
#if LANES == 16
#include "planes.h"

constexpr i64 SUMS_PER_MAP = 10;  // the gradients of the filter, then of the bias

// One map over one strip. The pointers are to its first row, but `won` is to the one above.
struct StripGradient {
  const float *upstream, *input;
  const Mask* won;  // [row][strip], then the same for the two other shifts
  i64 won_per_shift;
  const vec* earlier;  // the input's gradient from the channel's earlier maps
  vec* running_sum;    // for its later maps, or null if the result goes to `input_grad`
  float* input_grad;
  const float *upcoming[2];
};

// Walks down the gradient's rows. Each meets the input's rows below, beside and above it.
template <bool TO_INPUT, bool TO_FILTER>
INLINE void spread_strip(StripGradient map, const Strip& strip, const vec (&taps)[9],
                         vec (&sums)[SUMS_PER_MAP]) {
  vec pixels[3], pixel_grads[3];
  strip.for_each_row([&](auto rows, Mask, i64 here, i64 above) INLINE_LAMBDA {
    pixels[2] = pixels[1], pixels[1] = pixels[0];
    pixel_grads[2] = pixel_grads[1], pixel_grads[1] = pixel_grads[0];
    if constexpr (rows.FIRST == 0) {
      if (TO_FILTER) pixels[0] = load_lanes(strip.inside[1], map.input + strip.width + here);
      if (TO_INPUT) pixel_grads[0] = *map.earlier++;
    }
    UNROLL for (int shift = 0; shift < 3; shift++) {
      const Mask won = load_mask(map.won + shift * map.won_per_shift);
      const vec grads = load_lanes(won, map.upstream + here + shift - 1);
      UNROLL for (int row = rows.FIRST; row <= rows.LAST; row++) {
        const int tap = 8 - 3 * row - shift;  // the filter, turned by half
        if (TO_INPUT) multiply_add(pixel_grads[row], taps[tap], grads);
        if (TO_FILTER) multiply_add(sums[tap], pixels[row], grads);
        if (TO_FILTER && tap == 4) sums[9] += grads;
      }
    }
    map.won += strip.mask_pitch;
    if constexpr (rows.LAST < 2) return;
    fetch(map.upcoming[0] + above), fetch(map.upcoming[1] + above);
    if constexpr (!TO_INPUT) return;
    if (map.running_sum) *map.running_sum++ = pixel_grads[2];
    else store_lanes(strip.inside[1], map.input_grad + above, pixel_grads[2]);
  });
}

// totals[i] += the sum of the lanes of sums[i].
INLINE void add_up_lanes(const vec (&sums)[SUMS_PER_MAP], float* totals) {
  vec padded[LANES];  // the compiler adds up each repeat only once
  UNROLL for (int i = 0; i < LANES; i++)
    padded[i] = sums[i < 8 ? i : 8 + i % 2];
  const Mask mask = first_lanes(SUMS_PER_MAP);
  store_lanes(mask, totals, load_lanes(mask, totals) + sum_each(padded));
}

// The tensors of one backward pass, which its threads share.
struct StripBackward {
  const StripPlan& plan;
  const Images &x, &grad, &x_grad;
  const float* weight;
  const Source* sources;
  const Mask* winners;
};

// One thread's part of it.
class StripBackwardWorker : StripBackward {
  typedef uint64_t Bits __attribute__((vector_size(32)));
  static constexpr i64 RUN = sizeof(Bits) / sizeof(Mask);
  const Conv& s = plan.s;
  const i64 per_shift = round_up((plan.most_rows + 2) * plan.strips, RUN);

  PlaneBuffer grads{grad, s.outputs, plan.most_rows + 2, s.units_per_output() > 1};
  PlaneBuffer inputs{x, lesser(STRIP_CHUNK, s.channels), plan.most_rows};
  PlaneBuffer input_grads{x_grad, lesser(STRIP_CHUNK, s.channels), plan.most_rows};
  Buffer<vec> zeros{plan.most_rows}, running_sum{plan.strips * plan.most_rows};
  Buffer<Mask> real{3 * per_shift};     // the lanes of each load that hold an output pixel
  Buffer<Mask> won{2 * 3 * per_shift};  // those that a map won: for one map, and for the next
  Buffer<Strip> strips{plan.strips};
  const Mask* band_winners;  // from the row above it
  Prefetch next_input_grads, next_inputs, next_grads;

  void find_real_lanes(const Band& band) {
    for (i64 strip = 0; strip < plan.strips; strip++) {
      const Strip& edges = strips[strip] = {plan, band, strip};
      for (i64 shift = 0; shift < 3; shift++)
        for (i64 y = 0; y < edges.rows + 2; y++) {
          const Mask live = y == 0 ? edges.above : y > edges.rows ? edges.below : ~0;
          real[shift * per_shift + y * plan.strips + strip] = edges.inside[shift] & live;
        }
    }
  }

  const Mask* winners_of(i64 map) const {
    return band_winners + sources[map].unit * plan.masks_per_unit();
  }

  // A plane of winners is one string of bits, so a load one pixel aside has them shifted by one.
  INLINE void find_won_lanes(i64 map) {
    const i64 slot = sources[map].slot;
    const Mask* first = winners_of(map);
    Mask* to = won + map % 2 * 3 * per_shift;
    for (i64 i = 0; i < per_shift; i += RUN) {
      Bits before = ~Bits{}, here = before, after = before;
      for (i64 bit = 0; bit < plan.bits; bit++) {
        const char* at = (const char*)(first + bit * plan.masks_per_plane() + i);
        const uint64_t flip = (slot >> bit & 1) - 1;
        before &= load<Bits>(at - 8) ^ flip, here &= load<Bits>(at) ^ flip;
        after &= load<Bits>(at + 8) ^ flip;
      }
      const Bits shifted[3] = {here << 1 | before >> 63, here, here >> 1 | after << 63};
      UNROLL for (int shift = 0; shift < 3; shift++) {
        const i64 at = shift * per_shift + i;
        store(to + at, shifted[shift] & load<Bits>(real + at));
      }
    }
  }

  // Row 0 of each `Planes` is the band's first, and `channel` counts within them.
  template <bool TO_INPUT, bool TO_FILTER>
  INLINE void spread_map(i64 map, i64 filter, i64 channel, const Planes& upstream,
                         const Planes& input, const Planes& input_grad, float* totals) {
    vec taps[9], sums[SUMS_PER_MAP] = {};
    UNROLL for (int tap = 0; tap < 9; tap++)
      taps[tap] = splat(weight[map * 9 + tap]);
    const bool is_last = filter == s.filters - 1;
    for (i64 i = 0; i < plan.strips; i++) {
      const Strip strip = strips[i];
      vec* running = running_sum + i * plan.most_rows;
      StripGradient gradient;
      gradient.upstream = upstream[sources[map].output] + strip.column;
      gradient.input = input[channel] + strip.column;
      gradient.won = won + map % 2 * 3 * per_shift + i, gradient.won_per_shift = per_shift;
      gradient.earlier = filter > 0 ? running : zeros;
      gradient.running_sum = is_last ? nullptr : running;
      gradient.input_grad = input_grad[channel] + strip.column;
      gradient.upcoming[0] = next_grads.plane(map) + strip.column;
      gradient.upcoming[1] = (map % 2 ? next_inputs : next_input_grads).plane(map) + strip.column;
      spread_strip<TO_INPUT, TO_FILTER>(gradient, strip, taps, sums);
    }
    if (TO_FILTER) add_up_lanes(sums, totals + map * SUMS_PER_MAP);
  }

  NOINLINE void spread_band(Range some, const Planes upstream, const Planes input,
                            const Planes input_grad, float* totals) {
    const i64 last_map = s.maps() - 1;
    find_won_lanes(some.begin * s.filters);
    for (i64 channel = 0, map = some.begin * s.filters; channel < some.size(); channel++)
      for (i64 filter = 0; filter < s.filters; filter++, map++) {
        // The wiring is random, so no hardware can foresee which winners come next.
        __builtin_prefetch(winners_of(lesser(map + 4, last_map)));
        if (map < last_map) find_won_lanes(map + 1);
        auto spread = [&](auto to_input, auto to_filter) INLINE_LAMBDA {
          spread_map<to_input.value, to_filter.value>(map, filter, channel, upstream, input, input_grad, totals);
        };
        if (!totals) spread(Constant<true>{}, Constant<false>{});
        else if (!x_grad.data) spread(Constant<false>{}, Constant<true>{});
        else spread(Constant<true>{}, Constant<true>{});
      }
  }

 public:
  explicit StripBackwardWorker(const StripBackward& pass) : StripBackward(pass) {
    if (zeros) memset(zeros, 0, plan.most_rows * sizeof(vec));
    if (real) memset(real, 0, 3 * per_shift * sizeof(Mask));
  }
  explicit operator bool() const {
    return grads && inputs && input_grads && zeros && running_sum && real && won && strips;
  }

  // Writes a band's input gradient and adds to `totals`, for some input channels.
  void run(i64 index, Range share, float* totals) {
    const Band band = plan[index], next = plan[lesser(index + 1, plan.bands - 1)];
    const Range maps{share.begin * s.filters, share.end * s.filters};
    next_inputs = {{x, next, share}, maps};
    next_grads = {{grad, next, {0, s.outputs}}, maps};
    next_input_grads = next_inputs;
    if (x_grad.data) next_input_grads = {{x_grad, band, share}, maps, true};
    find_real_lanes(band);
    band_winners = winners + plan.first_winner(band) - plan.strips;

    Planes upstream = grads.read({grad, band.with_halo(s.out_h), {0, s.outputs}});
    divide((vec*)upstream.data, s.outputs * upstream.pitch / LANES, s.units_per_output());
    if (band.rows.begin > 0) upstream.data += s.out_w;
    for_each_chunk(share, STRIP_CHUNK, [&](Range some) {
      const Region written{x_grad, band, some};
      const Planes input = totals ? inputs.read({x, band, some}) : Planes{};
      spread_band(some, upstream, input, input_grads.planes(written), totals);
      input_grads.commit(written);
    });
  }
};

inline bool all_finite(const float* values, i64 count) {
  float zero = 0;
#pragma omp simd reduction(+ : zero)
  for (i64 i = 0; i < count; i++) zero += values[i] * 0;
  return zero == 0;
}

// The same for any values, slowly. The strips multiply the input by the zeros around the gradient,
// where the definition multiplies the gradient by those around the input, and 0·∞ is NaN.
static void spread_any_gradients(const StripBackward& pass, i64 channel, float* totals) {
  const auto& [plan, x, grad, x_grad, weight, sources, winners] = pass;
  const Conv& s = plan.s;
  if (x_grad.data) clear_images(x_grad, {0, s.batch}, {channel, channel + 1}, s.channels);
  for (i64 map = channel * s.filters; map < (channel + 1) * s.filters; map++) {
    const Source source = sources[map];
    double sums[SUMS_PER_MAP] = {};
    for (i64 i = 0; i < s.batch * s.out_h * s.out_w; i++) {
      const i64 image = i / s.out_w / s.out_h, row = i / s.out_w % s.out_h, column = i % s.out_w;
      const Mask* masks = winners + plan.first_winner({image, {row, row + 1}}) +
                          source.unit * plan.masks_per_unit() + column / LANES;
      i64 slot = 0;
      for (i64 bit = 0; bit < plan.bits; bit++)
        slot |= (masks[bit * plan.masks_per_plane()] >> column % LANES & 1) << bit;
      const float upstream = grad.at(image, source.output, row, column) / s.units_per_output();
      const float routed = slot == source.slot ? upstream : 0;
      sums[9] += routed;
      for (i64 tap = 0; tap < 9; tap++) {
        const i64 y = row + tap / 3 - 1, x_at = column + tap % 3 - 1;
        const bool is_inside = 0 <= y && y < s.out_h && 0 <= x_at && x_at < s.out_w;
        sums[tap] += routed * (is_inside ? x.at(image, channel, y, x_at) : 0);
        if (is_inside && x_grad.data)
          x_grad.at(image, channel, y, x_at) += routed * weight[map * 9 + tap];
      }
    }
    for (i64 i = 0; totals && i < SUMS_PER_MAP; i++) totals[map * SUMS_PER_MAP + i] = sums[i];
  }
}

Status strip_backward(const StripPlan& plan, const Images& x, const float* weight,
                      const Source* sources, const Images& grad, const Mask* winners,
                      const Images& x_grad, float* weight_grad, float* bias_grad) {
  const Conv& s = plan.s;
  // Each part of the bands has sums of its own. Their number must not depend on the threads.
  const i64 parts = lesser(plan.bands, 8), per_channel = s.filters * SUMS_PER_MAP;
  const i64 per_part = s.channels * per_channel;
  const bool sums_filters = weight_grad || bias_grad;
  Buffer<float> part_sums(sums_filters ? parts * per_part : 0);
  if (!part_sums) return OUT_OF_MEMORY;

  const StripBackward pass{plan, x, grad, x_grad, weight, sources, winners};
  const Status status = on_each_thread(s.threads, [&](i64 thread) {
    StripBackwardWorker worker(pass);
    if (!worker) return OUT_OF_MEMORY;
    for_each_share(parts, s.channels, s.threads, thread, [&](i64 part, Range share) {
      float* totals = sums_filters ? part_sums + part * per_part : nullptr;
      if (totals)
        memset(totals + share.begin * per_channel, 0, share.size() * per_channel * sizeof(float));
      const Range bands = part_of(plan.bands, parts, part);
      for (i64 band = bands.begin; band < bands.end; band++) worker.run(band, share, totals);
    });
    return OK;
  });
  if (status != OK) return status;

  if (sums_filters) add_rows(part_sums.data, part_sums + per_part, parts - 1, per_part);
  // An input or a gradient that is not finite shows in the sums.
  auto is_finite = [&](Range channels) {
    const i64 per_filters = s.filters * 9;
    return all_finite(weight + channels.begin * per_filters, channels.size() * per_filters) &&
           (!sums_filters ||
            all_finite(part_sums + channels.begin * per_channel, channels.size() * per_channel));
  };
  if (!is_finite({0, s.channels}))
    parallel_for(s.channels, s.threads, [&](i64 channel, int) {
      if (is_finite({channel, channel + 1})) return;
      spread_any_gradients(pass, channel, sums_filters ? part_sums.data : nullptr);
    });
  if (sums_filters) write_filter_grads(s, part_sums, weight_grad, bias_grad);
  return OK;
}
#endif
