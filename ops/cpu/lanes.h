// Moves images between torch's layouts and the kernels' own, where a vector holds the same pixel
// of LANES different images. That fills the vectors however small the maps are.
#pragma once
#include "runtime.h"

struct Images {
  float* data;
  i64 height, width;
  i64 image_stride, channel_stride, row_stride, column_stride;
};

// The images that share vectors. Where fewer than LANES are left, each is cut into horizontal
// bands and every band takes a lane, so that a batch of one is vectorised too.
struct Group {
  i64 first_image, images, bands;
  i64 rows;  // output rows in a band

  Group(i64 index, i64 batch, i64 out_height)
      : first_image(index * LANES),
        images(lesser(LANES, batch - first_image)),
        bands(LANES / images),
        rows(ceil_div(out_height, bands)) {}
};

// Rows of the first band. Those of each later band lie `band_step` further down.
struct Window {
  i64 first_row, rows, band_step;
};

struct Planes {
  vec* data;
  i64 plane_pitch, row_pitch;
};

// An odd pitch keeps the same pixel of successive planes out of one cache set.
INLINE i64 plane_pitch(i64 rows, i64 row_pitch) { return rows * row_pitch | 1; }

enum Move { PACK, UNPACK, UNPACK_ADD };

// Moves `count` values of four lanes. A null lane reads as zero and is not written.
template <Move MOVE, bool ALL_LIVE>
INLINE void move_run(float* const (&lanes)[4], i64 offset, i64 step, i64 count, float* packed,
                     i64 packed_step) {
  i64 i = 0;
  for (; step == 1 && i + 4 <= count; i += 4) {
    quad q[4];
    UNROLL for (int k = 0; k < 4; k++) {
      if (MOVE != PACK) q[k] = load<quad>(packed + (i + k) * packed_step);
      else q[k] = ALL_LIVE || lanes[k] ? load<quad>(lanes[k] + offset + i) : quad{};
    }
    transpose(q);
    UNROLL for (int k = 0; k < 4; k++) {
      if (MOVE == PACK) store(packed + (i + k) * packed_step, q[k]);
      else if (ALL_LIVE || lanes[k]) {
        float* to = lanes[k] + offset + i;
        store(to, MOVE == UNPACK ? q[k] : q[k] + load<quad>(to));
      }
    }
  }
  for (; i < count; i++) {
    UNROLL for (int k = 0; k < 4; k++) {
      float& slot = packed[i * packed_step + k];
      bool live = ALL_LIVE || lanes[k];
      if (MOVE == PACK) slot = live ? lanes[k][offset + i * step] : 0;
      if (MOVE == UNPACK && live) lanes[k][offset + i * step] = slot;
      if (MOVE == UNPACK_ADD && live) lanes[k][offset + i * step] += slot;
    }
  }
}

template <Move MOVE, bool ALL_LIVE>
INLINE void move_row(const Images& images, float* const (&lanes)[4], i64 channels, float* packed,
                     i64 plane_step) {
  const i64 width = images.width;
  const i64 column_stride = images.column_stride, channel_stride = images.channel_stride;
  if (channel_stride == 1 && channels >= 4) {
    for (i64 x = 0; x < width; x++)
      move_run<MOVE, ALL_LIVE>(lanes, x * column_stride, 1, channels, packed + x * LANES,
                               plane_step);
  } else {
    for (i64 c = 0; c < channels; c++)
      move_run<MOVE, ALL_LIVE>(lanes, c * channel_stride, column_stride, width,
                               packed + c * plane_step, LANES);
  }
}

// Moves a window of some channels. Rows outside the image read as zero and are not written.
template <Move MOVE>
void move(const Images& images, const Group& group, Window window, Range channels, Planes planes) {
  i64 first_rows[LANES], offsets[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    i64 band = lane / (int)group.images, image = group.first_image + lane % (int)group.images;
    first_rows[lane] =
        band < group.bands ? window.first_row + band * window.band_step : images.height;
    offsets[lane] = image * images.image_stride;
  }
  // Follow the tensor's own order, so that the prefetcher sees long runs.
  const i64 at_once = images.channel_stride == 1 ? channels.size() : 1;
  for (i64 c = channels.begin; c < channels.end; c += at_once)
    for (i64 row = 0; row < window.rows; row++)
      for (int first = 0; first < LANES; first += 4) {
        float* lanes[4];
        UNROLL for (int k = 0; k < 4; k++) {
          i64 y = first_rows[first + k] + row;
          i64 offset = offsets[first + k] + c * images.channel_stride + y * images.row_stride;
          lanes[k] = y >= 0 && y < images.height ? images.data + offset : nullptr;
        }
        vec* start =
            planes.data + (c - channels.begin) * planes.plane_pitch + row * planes.row_pitch;
        float* packed = (float*)start + first;
        if (lanes[0] && lanes[1] && lanes[2] && lanes[3])
          move_row<MOVE, true>(images, lanes, at_once, packed, planes.plane_pitch * LANES);
        else move_row<MOVE, false>(images, lanes, at_once, packed, planes.plane_pitch * LANES);
      }
}
