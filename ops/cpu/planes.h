// A band as planes, one for each channel. A tensor in the default layout is used in place, and
// any other goes through a scratch copy.
#pragma once
#include "strips.h"
#include "transpose.h"

// Their rows follow one another without gaps.
struct Planes {
  float* data;
  i64 pitch;

  float* operator[](i64 channel) const { return data + channel * pitch; }
};

// Some channels of a band.
struct Region {
  const Images& images;
  Band band;
  Range channels;

  float* first() const { return &images.at(band.image, channels.begin, band.rows.begin, 0); }
  i64 pixels() const { return band.rows.size() * images.width; }
};

class PlaneBuffer {
  const Images& images;
  const bool in_place;
  const i64 pitch;  // an odd number of cache lines, so that the planes share no cache set
  Buffer<float> scratch;

 public:
  PlaneBuffer(const Images& images, i64 channels, i64 rows, bool always_copies = false)
      : images(images),
        in_place(!images.data || (images.column_stride == 1 && images.row_stride == images.width &&
                                  !always_copies)),
        pitch(round_up(lesser(rows, images.height) * images.width, LANES) | LANES),
        scratch(in_place ? 0 : channels * pitch) {}
  explicit operator bool() const { return scratch; }

  // Where the region is to be written, before `commit`.
  Planes planes(const Region& region) const {
    return in_place ? Planes{region.first(), images.channel_stride} : Planes{scratch, pitch};
  }

  // What is written to is ours, and has one of the two dense layouts.
  void commit(const Region& region) const {
    if (in_place) return;
    transpose_matrix<PADDED_SOURCE>(scratch, pitch, region.channels.size(), region.pixels(),
                                    region.first(), images.column_stride);
  }

  Planes read(const Region& region) const {
    if (in_place) return planes(region);
    const float* from = region.first();
    const i64 width = images.width, step = images.column_stride;
    if (images.channel_stride == 1 && images.row_stride == width * step) {
      transpose_matrix<PADDED_TARGET>(from, step, region.pixels(), region.channels.size(), scratch,
                                      pitch);
      return planes(region);
    }
    for (i64 c = 0; c < region.channels.size(); c++)
      for (i64 y = 0; y < region.band.rows.size(); y++) {
        const float* row = from + c * images.channel_stride + y * images.row_stride;
        float* to = scratch + c * pitch + y * width;
        if (step == 1) memcpy(to, row, width * sizeof(float));
        else
          for (i64 x = 0; x < width; x++) to[x] = row[x * step];
      }
    return planes(region);
  }
};

// Brings a region into the cache during the arithmetic. In either layout it is taken as planes, and
// each strip fetches its own pixels of one of them.
class Prefetch {
  const float* first;
  i64 pitch, planes_per_item;  // the latter in units of 2^-16

 public:
  Prefetch() = default;

  // It is spread over the units or maps `items`. Planes that are in use in place get a lead.
  Prefetch(const Region& region, Range items, bool is_in_use = false) {
    const bool in_place = region.images.column_stride == 1;
    const i64 lead = in_place && is_in_use ? 4 : 0;
    pitch = in_place ? region.images.channel_stride : region.pixels();
    planes_per_item = (region.channels.size() << 16) / items.size();
    first = region.first() + (lead - (items.begin * planes_per_item >> 16)) * pitch;
  }

  INLINE const float* plane(i64 item) const {
    return first + (item * planes_per_item >> 16) * pitch;
  }
};

INLINE void fetch(const float* pixels) { __builtin_prefetch(pixels, 0, 2); }
