// Moves images between torch's layouts and the kernels' own: planes of vectors, where each lane
// belongs to another image or patch.
#pragma once
#include "masks.h"
#include "runtime.h"
#include "shuffles.h"

// Filled in by ops/cpu/binding.py, in this order.
struct Images {
  float* data;
  i64 height, width;
  i64 image_stride, channel_stride, row_stride, column_stride;

  float& at(i64 image, i64 channel, i64 row, i64 column) const {
    return data[image * image_stride + channel * channel_stride + row * row_stride +
                column * column_stride];
  }
};

// Zeroes some channels of some images. The tensor must be dense, in either layout.
inline void clear_images(const Images& images, Range some, Range channels, i64 all_channels) {
  const i64 pixels = images.height * images.width;
  for (i64 image = some.begin; image < some.end; image++) {
    float* first =
        images.data + image * images.image_stride + channels.begin * images.channel_stride;
    if (images.channel_stride != 1 || channels.size() == all_channels) {
      memset(first, 0, channels.size() * pixels * sizeof(float));
    } else {
      for (i64 pixel = 0; pixel < pixels; pixel++)
        memset(first + pixel * all_channels, 0, channels.size() * sizeof(float));
    }
  }
}

// A rectangle for each lane. It may reach outside its image.
struct Window {
  ivec image, top, left, in_use;
  i64 rows, columns;

  i64 pixels() const { return rows * columns; }

  // An odd pitch keeps the same pixel of successive planes out of one cache set.
  i64 plane_pitch() const { return pixels() | 1; }

  Mask lanes_inside(const Images& images, int row, int column) const {
    return to_mask(in_use & (top + row < (int)images.height) & (left + column < (int)images.width));
  }
};

INLINE ivec clamp(ivec values, int low, int high) {
  values = values < low ? splat_int(low) : values;
  return values > high ? splat_int(high) : values;
}

// One direction of a move: channels, rows or columns.
struct Axis {
  ivec begin, end;  // the steps at which each lane is inside its image
  Range live;       // the steps at which any lane is
  i64 tensor_step, packed_step;

  Axis(ivec first, ivec in_use, int count, int size, i64 tensor_step, i64 packed_step)
      : begin(clamp(-first, 0, count)),
        end(clamp(size - first, 0, count) & in_use),
        live{count, 0},
        tensor_step(tensor_step),
        packed_step(packed_step) {
    for (int lane = 0; lane < LANES; lane++)
      if (begin[lane] < end[lane])
        live = {lesser(live.begin, begin[lane]), greater(live.end, end[lane])};
    live.begin = lesser(live.begin, live.end);
  }

  Axis part(int first, int last) const {
    Axis axis = *this;
    axis.begin = clamp(begin, first, last), axis.end = clamp(end, first, last);
    axis.live = {clamp(live.begin, first, last), clamp(live.end, first, last)};
    return axis;
  }

  ivec inside(int step) const { return (begin <= step) & (step < end); }
  bool lanes_agree() const {
    return to_mask((begin == (int)live.begin) & (end == (int)live.end)) == ALL_LANES;
  }
};

// Lanes are read one by one from memory. Left to itself, GCC takes each out with shuffles.
INLINE void spill(int32_t (&to)[LANES], ivec values) {
  store(to, values);
  asm("" : "+m"(to));
}

enum Move { PACK, GATHER, UNPACK, UNPACK_ADD };

// A window of a tensor, and the planes that hold it packed.
class Transfer {
  const Images& images;
  const Window& window;
  i64 lane_offsets[LANES];

  // Values that follow one another in the tensor. Packed, they come in runs with gaps between.
  struct Line {
    ivec begin, end;
    int count, run, packed_step, gap;
    i64 tensor_step;
  };

  // Patches overlap. Whether two lanes, a multiple of `apart` apart, can meet in one square.
  bool lanes_meet(int apart, i64 line_length) const {
    for (int a = 0; a < LANES; a++)
      for (int b = a + apart; b < LANES && window.in_use[b]; b += apart)
        if (llabs(lane_offsets[a] - lane_offsets[b]) < lesser(line_length, LANES)) return true;
    return false;
  }

  // Moves a square: LANES values of each lane, as one transpose.
  // mask_of(lane) says which of a lane's values lie inside the tensor.
  template <Move MOVE, class MaskOf>
  INLINE void move_square(float* tensor, i64 step, vec* packed, MaskOf mask_of, ivec places,
                          i64 ahead, bool one_by_one, SizeCheck& check) const {
    int32_t place[LANES];
    spill(place, places);
    vec square[LANES];
    if constexpr (MOVE == PACK || MOVE == GATHER) {
      UNROLL for (int lane = 0; lane < LANES; lane++) {
        const float* from = tensor + lane_offsets[lane];
        __builtin_prefetch(from + ahead, 0, 2);
        square[lane] = MOVE == PACK ? load_lanes(mask_of(lane), from)
                                    : gather_lanes(mask_of(lane), from, step);
      }
      check.show(square);
      transpose(square);
      // Past the end of a line, the last place repeats. So its own value is stored last.
      UNROLL for (int i = LANES - 1; i >= 0; i--)
        packed[place[i]] = square[i];
    } else {
      UNROLL for (int i = 0; i < LANES; i++) {
        __builtin_prefetch(tensor + lane_offsets[i] + ahead, 1, 2);
        square[i] = packed[place[i]];
      }
      transpose(square);
      auto add = [&](int lane) INLINE_LAMBDA {
        if (MOVE == UNPACK_ADD)
          square[lane] += load_lanes(mask_of(lane), tensor + lane_offsets[lane]);
      };
      auto put = [&](int lane) INLINE_LAMBDA {
        store_lanes(mask_of(lane), tensor + lane_offsets[lane], square[lane]);
      };
      if (MOVE == UNPACK_ADD && one_by_one) {
        UNROLL for (int lane = 0; lane < LANES; lane++)
          add(lane), put(lane);
        return;
      }
      UNROLL for (int parity = 0; parity < 2; parity++) {  // a load just after a store is slow
        UNROLL for (int lane = parity; lane < LANES; lane += 2)
          add(lane);
        UNROLL for (int lane = parity; lane < LANES; lane += 2)
          put(lane);
      }
    }
  }

  // The axes come in the tensor's own order, so that memory is read in long runs.
  template <Move MOVE>
  NOINLINE bool move(const Axis& outer, const Axis& middle, const Axis& inner, float* tensor,
                     vec* packed) const {
    const int run = inner.live.size(), skipped = inner.live.begin;
    if (run == 0 || middle.live.size() == 0) return true;
    Line line{inner.begin - skipped, inner.end - skipped, run, run, (int)inner.packed_step, 0,
              inner.tensor_step};
    tensor += skipped * inner.tensor_step, packed += skipped * inner.packed_step;
    Range lines = middle.live;
    // Lines that touch are joined into one, which fills the squares.
    bool joined = middle.tensor_step == run * inner.tensor_step && inner.lanes_agree();
    // Threads that share the channels cannot join them, and must add in the same order as one.
    if (MOVE == UNPACK_ADD && &inner != &columns && lanes_meet(1, LANES)) joined = false;
    if (joined) {
      line.begin = (middle.begin - (int)lines.begin) * run;
      line.end = (middle.end - (int)lines.begin) * run;
      line.count = lines.size() * run;
      line.gap = middle.packed_step - run * inner.packed_step;
      lines.end = lines.begin + 1;
    }
    auto place_of = [&](auto index) { return index * line.packed_step + index / run * line.gap; };
    const ivec first_places = place_of(lane_numbers()), first_in_run = lane_numbers() % run;
    const int last_place = place_of(line.count - 1), square_step = place_of(LANES);
    const int step_in_run = LANES % run;
    const bool one_by_one = MOVE == UNPACK_ADD && lanes_meet(2, line.count);
    // Prefetching runs a line ahead, and at least four squares.
    const i64 ahead =
        joined ? outer.tensor_step : middle.tensor_step * ceil_div(4 * LANES, greater(run, LANES));
    Range common{0, line.count};  // where no lane needs a mask
    for (int lane = 0; lane < LANES; lane++)
      common = {greater(common.begin, line.begin[lane]), lesser(common.end, line.end[lane])};
    SizeCheck check;
    for (i64 i = outer.live.begin; i < outer.live.end; i++)
      for (i64 j = lines.begin; j < lines.end; j++) {
        const ivec inside = joined ? outer.inside(i) : outer.inside(i) & middle.inside(j);
        float* values = tensor + i * outer.tensor_step + j * middle.tensor_step;
        vec* vectors = packed + i * outer.packed_step + j * middle.packed_step;
        const bool all_inside = to_mask(inside) == ALL_LANES;
        ivec places = first_places, in_run = first_in_run;
        for (int first = 0; first < line.count; first += LANES) {
          auto move_with = [&](auto mask_of, ivec targets) INLINE_LAMBDA {
            move_square<MOVE>(values + first * line.tensor_step, line.tensor_step, vectors, mask_of,
                              targets, ahead, one_by_one, check);
          };
          if (MOVE != GATHER && all_inside && common.holds(first) &&
              common.holds(first + LANES - 1)) {
            move_with([](int) { return ALL_LANES; }, places);
          } else {
            int32_t masks[LANES];
            spill(masks, inside & ((1 << clamp(line.end - first, 0, LANES)) - 1) &
                             -(1 << clamp(line.begin - first, 0, LANES)));
            move_with([&](int lane) { return masks[lane]; },
                      lane_numbers() < line.count - first ? places : splat_int(last_place));
          }
          in_run += step_in_run;
          const ivec next_run = in_run >= run;
          in_run -= next_run & run;
          places += square_step + (next_run & line.gap);
        }
      }
    return check.all_finite_and_small();
  }

  template <Move MOVE>
  bool move(Range channels, const Axis& some_rows, vec* planes) const {
    const Axis depth(ivec{}, ~ivec{}, channels.size(), channels.size(), images.channel_stride,
                     window.plane_pitch());
    float* tensor = images.data + channels.begin * images.channel_stride;
    const bool one_run_of_pixels = images.column_stride == 1 && images.width > 1;
    if (images.channel_stride == 1 && !one_run_of_pixels)
      return move<MOVE>(some_rows, columns, depth, tensor, planes);
    if constexpr (MOVE == PACK)  // what is unpacked into is ours, and has one of the two layouts
      if (images.column_stride != 1) return move<GATHER>(depth, some_rows, columns, tensor, planes);
    return move<MOVE>(depth, some_rows, columns, tensor, planes);
  }

  void clear_padding(vec* plane) const {
    for (i64 y = 0; y < window.rows; y++, plane += window.columns) {
      const Range live = rows.live.holds(y) ? columns.live : Range{0, 0};
      clear(plane, live.begin);
      clear(plane + live.end, window.columns - live.end);
    }
  }

 public:
  const Axis rows, columns;

  Transfer(const Images& images, const Window& window)
      : images(images),
        window(window),
        rows(window.top, window.in_use, window.rows, images.height, images.row_stride,
             window.columns),
        columns(window.left, ~ivec{}, window.columns, images.width, images.column_stride, 1) {
    for (int lane = 0; lane < LANES; lane++)
      lane_offsets[lane] = !window.in_use[lane] ? lane_offsets[0]
                                                : window.image[lane] * images.image_stride +
                                                      window.top[lane] * images.row_stride +
                                                      window.left[lane] * images.column_stride;
  }

  // What lies outside an image becomes zero. Returns whether all the values were finite and small.
  bool pack(Range channels, vec* planes) const {
    if (rows.live.size() < window.rows || columns.live.size() < window.columns)
      for (i64 c = 0; c < channels.size(); c++) clear_padding(planes + c * window.plane_pitch());
    return move<PACK>(channels, rows, planes);
  }

  // The first rows are added to what the tensor holds, and the others replace it.
  void unpack(Range channels, vec* planes, int added_rows = 0) const {
    if (added_rows > 0) move<UNPACK_ADD>(channels, rows.part(0, added_rows), planes);
    if (added_rows < window.rows)
      move<UNPACK>(channels, rows.part(added_rows, window.rows), planes);
  }
};
