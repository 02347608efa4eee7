// Gradients of the fused convolution. Threads take different groups or input channels, so no two
// write the same value, and every sum has one order whatever the number of threads.
#include "backward_tile.h"
#include "blocks.h"
#include "strips.h"
#include "winners.h"

// The tensors of one backward pass, which its threads share.
struct Backward {
  const Conv& s;
  const Plan& plan;
  const Images &x, &grad, &x_grad;
  const float* weight;
  const Source* sources;
  const Mask* winners;
  bool small_filters;
};

// One thread's part of it.
class BackwardWorker : Backward {
  static constexpr i64 LONGEST_RUN = 16;  // maps
  static constexpr i64 SUM_BYTES = 12 << 10, CACHED_GRAD_BYTES = 384 << 10;
  static constexpr i64 FEWEST_TRANSFORMED = 36;  // pixels of a block
  const i64 bits = winner_bits(s.pool_size);
  const i64 chunk = channel_chunk(s.channels, plan.largest_input);
  // The transforms cost the same for each channel, and save the same for each of its filters.
  const bool may_transform = s.filters >= 4 && s.kernel_h > 1 && s.stride_h == 1 &&
                             s.dilation_h == 1 && has_unrolled_code(s) && s.stride_w == 1;
  const Winograd largest{s.kernel_h, s.kernel_w, may_transform ? plan.most_rows : 0,
                         s.input_columns(plan.most_columns)};
  const i64 most_taps = may_transform ? largest.products() * s.kernel_w : s.taps();
  // The sums of a run of maps stay in the first-level cache.
  const i64 most_maps = clamp(SUM_BYTES / sizeof(vec) / (most_taps + 1), 1, LONGEST_RUN);
  const i64 equal_run = ceil_div(s.filters, ceil_div(s.filters, most_maps));
  const i64 run_maps = round_up(equal_run, s.stride_w == 2 ? 2 : 1);  // there, maps go in twos
  const i64 sum_count = round_up(run_maps * (most_taps + 1), LANES);

  Buffer<vec> grads{s.outputs * (plan.largest_block | 1)};
  Buffer<vec> inputs{chunk * (plan.largest_input | 1)};
  Buffer<vec> input_grads{x_grad.data ? chunk * (plan.largest_input | 1) : 0};
  Buffer<vec> transformed_input{largest.plane_size()}, transformed_grad{largest.plane_size()};
  Buffer<float> transformed_filters{run_maps * most_taps}, totals{sum_count};
  Buffer<vec> sums{sum_count};  // zero between runs
  Buffer<Mask> won{run_maps * plan.largest_block + MASK_RUN};
  Buffer<Footprint::Row> filter_rows{plan.most_rows};
  ProductList products{plan.most_rows, s.kernel_h};
  const vec* map_grads[LONGEST_RUN];

  // Finds the gradients and winners of some maps.
  MapRun start_run(const Block& block, Range maps, const vec* input, vec* input_grad, bool summed) {
    const i64 pixels = block.pixels();
    const Mask* block_winners = winners + block.first_pixel * s.units() * bits;
    for (i64 i = 0; i < maps.size(); i++) {
      const Source source = sources[maps.begin + i];
      map_grads[i] = grads + source.output * (pixels | 1);
      decode_winners(block_winners + source.unit * bits * pixels, source.slot, bits, pixels,
                     won + i * pixels);
    }
    // The wiring is random, so no hardware can foresee which winners the next run needs.
    for (i64 map = maps.end; map < lesser(maps.end + run_maps, s.maps()); map++)
      for (i64 i = 0; i < bits * pixels; i += 64 / sizeof(Mask))
        __builtin_prefetch(block_winners + sources[map].unit * bits * pixels + i);
    MapRun run;
    run.grads = map_grads, run.won = won;
    run.weight = weight + maps.begin * s.taps();
    run.input = input, run.input_grad = input_grad;
    run.sums = summed ? sums.data : nullptr;
    run.maps = maps.size(), run.taps = s.taps();
    run.prefetches = s.outputs * pixels * (i64)sizeof(vec) > CACHED_GRAD_BYTES;
    return run;
  }

  void spread_gradients(const MapRun& run, const Footprint& footprint) const {
    with_filter_row(s,
                    [&](auto filter) { spread_block<decltype(filter)>(run, footprint, products); });
  }

  bool filters_cover_the_input() const {
    return s.input_rows(1) >= s.stride_h && s.input_rows(s.out_h) - s.pad_top >= x.height &&
           s.input_columns(s.out_w) - s.pad_left >= x.width;
  }

  // Empties the run's sums into `totals`.
  void add_up_lanes(const MapRun& run) {
    for (i64 i = 0; i < run.maps * (run.taps + 1); i += LANES) {
      store(totals + i, sum_each(sums + i));
      clear(sums + i, LANES);
    }
  }

  // One input channel over one block. A gradient that is not wanted is null.
  struct Channel {
    Range maps;
    const vec* input;
    vec* input_grad;
    float* filter_grads;  // of all maps
  };

  template <class Spread>
  void run_plain(const Block& block, const Channel& channel, Spread spread) {
    const i64 per_map = s.taps() + 1;
    for_each_chunk(channel.maps, run_maps, [&](Range maps) {
      const MapRun run =
          start_run(block, maps, channel.input, channel.input_grad, channel.filter_grads);
      spread(run);
      if (!channel.filter_grads) return;
      add_up_lanes(run);
      add_rows(channel.filter_grads + maps.begin * per_map, totals.data, 1, maps.size() * per_map);
    });
  }

  void run_transformed(const Block& block, const Channel& channel, const Footprint& footprint,
                       const Winograd& winograd) {
    if (channel.filter_grads) winograd.transform_input(channel.input, transformed_input);
    if (channel.input_grad) clear(transformed_grad, winograd.plane_size());
    for_each_chunk(channel.maps, run_maps, [&](Range maps) {
      MapRun run =
          start_run(block, maps, transformed_input,
                    channel.input_grad ? transformed_grad.data : nullptr, channel.filter_grads);
      for (i64 i = 0; channel.input_grad && i < run.maps; i++)
        winograd.transform_filter(run.weight + i * s.taps(), transformed_filters + i * most_taps);
      run.weight = transformed_filters, run.taps = most_taps;
      spread_gradients(run, footprint);
      if (!channel.filter_grads) return;
      add_up_lanes(run);
      for (i64 i = 0; i < run.maps; i++) {
        const float* total = totals + i * (most_taps + 1);
        float* filter_grad = channel.filter_grads + (maps.begin + i) * (s.taps() + 1);
        winograd.add_to_filter_grad(total, filter_grad);
        filter_grad[s.taps()] += total[most_taps];
      }
    });
    if (channel.input_grad) winograd.add_to_input_grad(transformed_grad, channel.input_grad);
  }

 public:
  explicit BackwardWorker(const Backward& pass) : Backward(pass) {
    if (sums) clear(sums, sum_count);
  }

  explicit operator bool() const {
    return grads && inputs && input_grads && transformed_input && transformed_grad &&
           transformed_filters && totals && sums && won && filter_rows && products;
  }

  // Adds a block's part to the input gradient and to `filter_grads`, for some input channels.
  void run(const Block& block, Range share, float* filter_grads) {
    const Window input_window = block.input_window(s), output_window = block.output_window(s);
    const Transfer from_x(x, input_window), to_x_grad(x_grad, input_window);
    const Footprint footprint(s, output_window, input_window, from_x, true, filter_rows);
    const Winograd winograd{s.kernel_h, s.kernel_w, block.rows, input_window.columns};
    const bool transform = may_transform && block.rows > 1 && block.pixels() >= FEWEST_TRANSFORMED;
    if (transform) products.list_transformed(winograd, from_x.rows.live);
    else products.list_plain(footprint);

    // Blocks overlap. Those of whole rows add to the rows above and overwrite the rest. Others add
    // to zeros.
    const bool overwrites = block.has_whole_rows() && filters_cover_the_input();
    const i64 shared_rows = block.top == 0 ? 0 : s.input_rows(1) - s.stride_h;
    if (x_grad.data && !overwrites && block.top == 0 && block.left == 0)
      clear_images(x_grad, block.group->image_range(), share, s.channels);

    const bool small_grads = Transfer(grad, output_window).pack({0, s.outputs}, grads);
    divide(grads, s.outputs * output_window.plane_pitch(), s.units_per_output());
    for_each_chunk(share, chunk, [&](Range channels) {
      const bool small_inputs = !filter_grads || from_x.pack(channels, inputs);
      for (i64 c = channels.begin; c < channels.end; c++) {
        const i64 plane = (c - channels.begin) * input_window.plane_pitch();
        const Channel channel{{c * s.filters, (c + 1) * s.filters},
                              inputs + plane,
                              x_grad.data ? input_grads + plane : nullptr,
                              filter_grads};
        if (channel.input_grad) clear(channel.input_grad, input_window.pixels());
        // The paths round differently, so a channel's path must not depend on its chunk.
        const bool finite_and_small =
            small_filters && small_grads &&
            (small_inputs ||
             is_finite_and_small((float*)channel.input, input_window.pixels() * LANES));
        if (!finite_and_small) {
          run_plain(block, channel, [&](const MapRun& run) {
            spread_any_gradients(run, footprint, grad, output_window);
          });
        } else if (transform) {
          run_transformed(block, channel, footprint, winograd);
        } else {
          run_plain(block, channel,
                    [&](const MapRun& run) { spread_gradients(run, footprint); });
        }
      }
      if (!x_grad.data) return;
      to_x_grad.unpack(channels, input_grads, overwrites ? shared_rows : input_window.rows);
    });
  }
};

// A gradient that is not wanted is null.
EXPORT Status conv_backward(const Conv& s, const Images& x, const float* weight,
                            const i64* connectome, const Images& grad, const Mask* winners,
                            const Images& x_grad, float* weight_grad, float* bias_grad) {
  Buffer<i64> places(s.maps());
  Buffer<Source> sources(s.maps());
  if (!places || !sources) return OUT_OF_MEMORY;
  if (!invert(connectome, s.maps(), places)) return NOT_A_PERMUTATION;
  const i64 per_output = s.units_per_output();
  for (int32_t output = 0, unit = 0; output < s.outputs; output++)
    for (i64 i = 0; i < per_output; i++, unit++)
      for (int32_t slot = 0; slot < s.pool_size; slot++)
        sources[connectome[unit * s.pool_size + slot]] = {output, unit, slot};
  if constexpr (HAS_STRIPS)
    if (const StripPlan strips{s}; strips.applies(x))
      return strip_backward(strips, x, weight, sources, grad, winners, x_grad, weight_grad,
                            bias_grad);

  const Plan plan(s);
  const i64 per_channel = s.filters * (s.taps() + 1), per_group = s.channels * per_channel;
  const bool sums_filters = weight_grad || bias_grad;
  Buffer<float> group_sums(sums_filters ? plan.group_count * per_group : 0);
  if (!plan || !group_sums) return OUT_OF_MEMORY;
  const bool finite_and_small = is_finite_and_small(weight, s.maps() * s.taps());

  const Backward pass{s, plan, x, grad, x_grad, weight, sources, winners, finite_and_small};
  const Status status = on_each_thread(s.threads, [&](i64 thread) {
    BackwardWorker worker(pass);
    if (!worker) return OUT_OF_MEMORY;
    plan.for_each_group([&](const Group& group, i64 index, i64 first_pixel) {
      const Range share = plan.share(thread, first_pixel, group.pixels(), s.channels);
      if (share.size() == 0) return;
      float* sums = sums_filters ? group_sums + index * per_group : nullptr;
      if (sums)
        memset(sums + share.begin * per_channel, 0, share.size() * per_channel * sizeof(float));
      plan.for_each_block(group, first_pixel,
                          [&](const Block& block) { worker.run(block, share, sums); });
    });
    return OK;
  });
  if (status != OK || !sums_filters) return status;

  add_rows(group_sums.data, group_sums + per_group, plan.group_count - 1, per_group);
  write_filter_grads(s, group_sums, weight_grad, bias_grad);
  return OK;
}
