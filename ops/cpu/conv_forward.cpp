// The forward pass of the fused convolution, block by block.
#include "blocks.h"
#include "forward_tile.h"
#include "strips.h"
#include "winners.h"

// The tensors of one forward pass, which its threads share.
struct Forward {
  const Conv& s;
  const Plan& plan;
  const Images &x, &out;
  const float *weight, *bias;
  const Wire* wires;
  Mask* winners;  // null when no backward pass follows
  bool small_filters;
};

// One thread's part of it.
class ForwardWorker : Forward {
  static constexpr i64 MAPS_IN_A_RUN = 64;
  const i64 bits = winner_bits(s.pool_size), run_units = ceil_div(MAPS_IN_A_RUN, s.pool_size);
  const i64 chunk = channel_chunk(s.outputs, plan.largest_block);
  Buffer<vec> inputs{s.channels * (plan.largest_input | 1)};
  Buffer<vec> outputs{chunk * (plan.largest_block | 1)};
  Buffer<Mask> rises{run_units * (s.pool_size - 1) * plan.largest_block + MASK_RUN};
  Buffer<Mask> encoded{run_units * bits * plan.largest_block + MASK_RUN};
  Buffer<Footprint::Row> filter_rows{plan.most_rows};

  void keep_winners(const Block& block, Range units) {
    const i64 pixels = block.pixels();
    if (s.pool_size > 2)  // of two maps, the second wins where it rose
      for (i64 i = 0; i < units.size(); i++)
        encode_winners(rises + i * (s.pool_size - 1) * pixels, s.pool_size, bits, pixels,
                       encoded + i * bits * pixels);
    memcpy(winners + (block.first_pixel * s.units() + units.begin * pixels) * bits,
           s.pool_size > 2 ? encoded : rises, units.size() * bits * pixels * sizeof(Mask));
  }

 public:
  explicit ForwardWorker(const Forward& pass) : Forward(pass) {}
  explicit operator bool() const { return inputs && outputs && rises && encoded && filter_rows; }

  void run(const Block& block, Range share) {
    const Window input_window = block.input_window(s), output_window = block.output_window(s);
    const Transfer from_x(x, input_window), to_out(out, output_window);
    const bool finite_and_small = from_x.pack({0, s.channels}, inputs) && small_filters;
    const Footprint footprint(s, output_window, input_window, from_x, finite_and_small,
                              filter_rows);
    const i64 per_output = s.units_per_output(), pitch = output_window.plane_pitch();

    for_each_chunk(share, chunk, [&](Range some) {
      const Range all_units{some.begin * per_output, some.end * per_output};
      for_each_chunk(all_units, run_units, [&](Range units) {
        UnitRun run;
        run.wires = wires + units.begin * s.pool_size;
        run.weight = weight, run.bias = bias;
        run.input = inputs, run.input_pitch = input_window.plane_pitch();
        run.output = outputs + (units.begin / per_output - some.begin) * pitch;
        run.output_pitch = pitch;
        run.rises = rises;
        run.units = units.size(), run.pool_size = s.pool_size, run.taps = s.taps();
        run.units_per_output = per_output, run.first_place = units.begin % per_output;
        auto pool = [&](auto filter) { pool_block<decltype(filter)>(run, footprint); };
        if (finite_and_small) with_filter_row(s, pool);
        else pool(AnyFilterRow{});
        if (winners) keep_winners(block, units);
      });
      divide(outputs, some.size() * pitch, per_output);
      to_out.unpack(some, outputs);
    });
  }
};

EXPORT Status conv_forward(const Conv& s, const Images& x, const float* weight, const float* bias,
                           const i64* connectome, const Images& out, Mask* winners) {
  Buffer<i64> places(s.maps());
  Buffer<Wire> wires(s.maps());
  if (!places || !wires) return OUT_OF_MEMORY;
  if (!invert(connectome, s.maps(), places)) return NOT_A_PERMUTATION;
  for (int32_t channel = 0, map = 0; channel < s.channels; channel++)
    for (i64 f = 0; f < s.filters; f++, map++) wires[places[map]] = {map, channel};
  if constexpr (HAS_STRIPS)
    if (const StripPlan strips{s}; strips.applies(x))
      return strip_forward(strips, x, weight, bias, wires, out, winners);

  const Plan plan(s);
  if (!plan) return OUT_OF_MEMORY;
  const bool finite_and_small = is_finite_and_small(weight, s.maps() * s.taps()) &&
                                (!bias || is_finite_and_small(bias, s.maps()));

  const Forward pass{s, plan, x, out, weight, bias, wires, winners, finite_and_small};
  return on_each_thread(s.threads, [&](i64 thread) {
    ForwardWorker worker(pass);
    if (!worker) return OUT_OF_MEMORY;
    plan.for_each_group([&](const Group& group, i64, i64 first_pixel) {
      plan.for_each_block(group, first_pixel, [&](const Block& block) {
        const Range share = plan.share(thread, block.first_pixel, block.pixels(), s.outputs);
        if (share.size() > 0) worker.run(block, share);
      });
    });
    return OK;
  });
}
