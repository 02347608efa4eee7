// How the work is cut up. A vector holds the same pixel of LANES different images, which fills it
// however small the maps are. Where images are too few, each is cut into patches that take a lane
// each. The plan depends on the sizes alone, so sums have one order on any number of threads.
#pragma once
#include "conv.h"
#include "lanes.h"

// The images that share vectors, each cut into a grid of patches.
struct Group {
  i64 images;
  i64 down, across;   // patches
  i64 rows, columns;  // of a patch, in output pixels
  i64 first_image = 0;

  i64 pixels() const { return rows * columns; }
  Range image_range() const { return {first_image, first_image + images}; }

  // The grid that is quickest to work through. None has more pixels than the first.
  static Group of(const Conv& s, i64 images) {
    auto cost = [&](const Group& grid) {
      const double border = 2 * grid.rows + grid.columns;  // each row has a cost of its own
      const bool slow_to_move = grid.across > 1 && !s.channels_last;
      return (grid.pixels() + border / 4) * (slow_to_move ? 1.25 : 1);
    };
    Group best{};
    for (i64 patches = LANES / images, across = 1; across <= patches; across++) {
      const i64 rows = ceil_div(s.out_h, patches / across), columns = ceil_div(s.out_w, across);
      const Group grid{images, ceil_div(s.out_h, rows), ceil_div(s.out_w, columns), rows, columns};
      if (across == 1 || (grid.pixels() <= best.pixels() && cost(grid) < cost(best))) best = grid;
    }
    return best;
  }
};

// A rectangle of a group's output pixels, small enough for the cache to hold all its channels.
struct Block {
  const Group* group;
  i64 top, left, rows, columns;
  i64 first_pixel;  // the pixels of all the blocks before it

  i64 pixels() const { return rows * columns; }

  bool has_whole_rows() const {
    return columns == group->columns && group->down * group->across == 1;
  }

  Window output_window(const Conv& s) const {
    Window window;
    window.rows = rows, window.columns = columns;
    for (int lane = 0, image = 0, down = 0, across = 0; lane < LANES; lane++) {
      window.image[lane] = group->first_image + image;
      window.top[lane] = top + down * group->rows;
      window.left[lane] = left + across * group->columns;
      window.in_use[lane] = image < group->images ? -1 : 0;
      if (++across < group->across) continue;
      across = 0;
      if (++down == group->down) down = 0, image++;
    }
    return window;
  }

  Window input_window(const Conv& s) const {
    Window window = output_window(s);
    window.rows = s.input_rows(rows), window.columns = s.input_columns(columns);
    window.top = window.top * (int)s.stride_h - (int)s.pad_top;
    window.left = window.left * (int)s.stride_w - (int)s.pad_left;
    return window;
  }
};

class Plan {
  // What a group costs beyond its pixels, as a number of pixels.
  static constexpr i64 GROUP_COST = 8;
  // A batch of one group is halved into this many, for threads to share...
  static constexpr i64 ENOUGH_GROUPS = 4;
  static constexpr i64 SMALLEST_HALF = 192;  // ...while the halves have this many pixels.
  static constexpr i64 BLOCK_PIXELS = 4096 / LANES;

  const Conv& s;
  Buffer<Group> groups{s.batch / LANES + LANES * ENOUGH_GROUPS};
  i64 planned_images = 0;

  void add_group(Group group, i64 pieces) {
    if (pieces > 1 && group.images % 2 == 0) {
      const Group half = Group::of(s, group.images / 2);
      if (half.pixels() >= SMALLEST_HALF && 2 * half.pixels() <= group.pixels()) {
        add_group(half, pieces / 2);
        return add_group(half, pieces / 2);
      }
    }
    group.first_image = planned_images;
    planned_images += group.images;
    groups[group_count++] = group;
  }

  // The cheapest way to group fewer than LANES images. Nine may become eight and one.
  void add_left_over(i64 images, i64 pieces) {
    Group options[LANES];
    i64 cost[LANES] = {0}, first[LANES];
    for (i64 count = 1; count <= images; count++) {
      options[count] = Group::of(s, count);
      cost[count] = INT64_MAX;
      for (i64 taken = count; taken > 0; taken--) {
        const i64 total = options[taken].pixels() + GROUP_COST + cost[count - taken];
        if (total < cost[count]) cost[count] = total, first[count] = taken;
      }
    }
    for (; images > 0; images -= first[images]) add_group(options[first[images]], pieces);
  }

 public:
  i64 group_count = 0, pixels = 0;
  i64 most_rows = 0, most_columns = 0;       // of a block
  i64 largest_block = 0, largest_input = 0;  // pixels of a block, and of the input under it

  explicit Plan(const Conv& conv) : s(conv) {
    if (!groups) return;
    const i64 pieces = s.batch <= LANES ? ENOUGH_GROUPS : 1;
    for (i64 i = 0; i < s.batch / LANES; i++) add_group(Group::of(s, LANES), pieces);
    add_left_over(s.batch % LANES, pieces);
    for_each_group([&](const Group& group, i64, i64 first_pixel) {
      pixels += group.pixels();
      for_each_block(group, first_pixel, [&](const Block& block) {
        most_rows = greater(most_rows, block.rows);
        most_columns = greater(most_columns, block.columns);
        largest_block = greater(largest_block, block.pixels());
        largest_input =
            greater(largest_input, s.input_rows(block.rows) * s.input_columns(block.columns));
      });
    });
  }

  explicit operator bool() const { return groups; }

  // Calls work(group, its index, the pixels of the groups before it).
  template <class Work>
  void for_each_group(Work work) const {
    for (i64 i = 0, first_pixel = 0; i < group_count; first_pixel += groups[i++].pixels())
      work(groups[i], i, first_pixel);
  }

  template <class Work>
  void for_each_block(const Group& group, i64 first_pixel, Work work) const {
    // Long rows are cut, since a block of few rows reads much more input than it owns.
    const i64 widest = BLOCK_PIXELS / lesser(group.rows, 4);
    const i64 across = ceil_div(group.columns, widest);
    const i64 pairs = ceil_div(group.rows, 2);  // the backward pass takes rows in pairs
    const i64 down =
        ceil_div(pairs, greater(1, BLOCK_PIXELS / 2 / ceil_div(group.columns, across)));
    for (i64 i = 0; i < down * across; i++) {
      const Range some_pairs = part_of(pairs, down, i / across);
      const Range rows{2 * some_pairs.begin, lesser(2 * some_pairs.end, group.rows)};
      const Range columns = part_of(group.columns, across, i % across);
      work(Block{&group, rows.begin, columns.begin, rows.size(), columns.size(), first_pixel});
      first_pixel += rows.size() * columns.size();
    }
  }

  // The threads take equal runs of the plan's pixels. Where a run ends inside a group or block,
  // its `items` (channels or outputs) are shared in proportion. Returns those of one thread.
  Range share(i64 thread, i64 first_pixel, i64 own_pixels, i64 items) const {
    auto boundary = [&](i64 index) {
      const double part = ((double)pixels * index / s.threads - first_pixel) / own_pixels;
      return clamp(part * items + 0.5, 0, items);
    };
    return {boundary(thread), boundary(thread + 1)};
  }
};

// Channels packed or unpacked together: whole cache lines of a channels-last tensor.
INLINE i64 channel_chunk(i64 channels, i64 plane_pixels) {
  return lesser(channels, clamp(2048 / plane_pixels / 16, 1, 4) * 16);
}
