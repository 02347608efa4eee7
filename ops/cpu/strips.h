// The kernels for 3×3 filters at stride 1 with "same" padding. These do too little arithmetic to
// pay for packing 16 images into the lanes, so here a vector holds adjacent pixels of a row, as
// they lie in torch's default layout. A strip is a column of such vectors. Without AVX-512's masks
// and registers, that is no faster than packing.
#pragma once
#include "conv.h"
#include "lanes.h"
#include "winners.h"

constexpr bool HAS_STRIPS = LANES == 16;

// Some rows of one image.
struct Band {
  i64 image;
  Range rows;

  Band with_halo(i64 height) const {
    return {image, {greater(rows.begin - 1, 0), lesser(rows.end + 1, height)}};
  }
};

// How the work is cut up. It depends on the sizes alone, so sums have one order on any threads.
struct StripPlan {
  static constexpr i64 BAND_PIXELS = 1024, FEW_IMAGES = 8, FEW_FILTERS = 4;

  const Conv& s;
  i64 strips = ceil_div(s.out_w, LANES);
  i64 bands_per_image = ceil_div(s.out_h, greater(BAND_PIXELS / s.out_w, 7));
  i64 most_rows = ceil_div(s.out_h, bands_per_image);
  i64 bands = s.batch * bands_per_image;
  i64 bits = winner_bits(s.pool_size);

  bool applies(const Images& x) const {
    const bool is_3x3 = s.kernel_h == 3 && s.kernel_w == 3 && s.dilation_h * s.dilation_w == 1;
    const bool keeps_size = s.stride_h * s.stride_w == 1 && s.pad_top == 1 && s.pad_left == 1 &&
                            s.out_h == x.height && s.out_w == x.width;
    const bool fits = s.out_h >= 2 && s.out_w <= 256 && s.pool_size <= 8;
    return is_3x3 && keeps_size && fits && winners_fit() && is_faster_than_packing();
  }

  // By measurement. Packing fills every lane, but costs most for few images or few filters.
  bool is_faster_than_packing() const {
    const double lanes_in_use = (double)s.out_w / (strips * LANES);
    if (s.batch < FEW_IMAGES) return lanes_in_use > 0.4;
    if (s.filters <= FEW_FILTERS) return lanes_in_use > 0.76;
    return s.units_per_output() == 1 && lanes_in_use > (s.channels_last ? 0.85 : 0.76);
  }

  Band operator[](i64 index) const {
    return {index / bands_per_image, part_of(s.out_h, bands_per_image, index % bands_per_image)};
  }

  // The winners are [image][unit][bit][row][strip], a mask each. The backward pass reads less than
  // a MaskRun before the first, and less than two past the last.
  i64 masks_per_plane() const { return s.out_h * strips; }
  i64 masks_per_unit() const { return bits * masks_per_plane(); }
  bool winners_fit() const {  // in a byte per unit and pixel
    const i64 masks = s.batch * s.units() * masks_per_unit() + 3 * MASK_RUN;
    return masks * (i64)sizeof(Mask) <= s.batch * s.units() * s.out_h * s.out_w;
  }
  i64 first_winner(const Band& band) const {
    return MASK_RUN + band.image * s.units() * masks_per_unit() + band.rows.begin * strips;
  }
};

// Of the rows below, beside and above some row, those that lie in the band.
template <int FIRST_, int LAST_>
struct Neighbours {
  static constexpr int FIRST = FIRST_, LAST = LAST_;
};

struct Strip {
  i64 column, rows, width, mask_pitch;
  Mask inside[3];     // the lanes whose pixel has a left neighbour, exists, has a right neighbour
  Mask above, below;  // all lanes if the image has a row there, or none

  Strip(const StripPlan& plan, const Band& band, i64 index)
      : column(index * LANES),
        rows(band.rows.size()),
        width(plan.s.out_w),
        mask_pitch(plan.strips),
        above(band.rows.begin > 0 ? ALL_LANES : 0),
        below(band.rows.end < plan.s.out_h ? ALL_LANES : 0) {
    inside[1] = first_lanes(width - column);
    inside[0] = column > 0 ? inside[1] : inside[1] & ~1;
    inside[2] = first_lanes(width - column - 1);
  }

  // Calls work(its neighbours, its live lanes, its offset, that of the row above) for each row,
  // from the one above the band to the one below.
  template <class Work>
  INLINE void for_each_row(Work work) const {
    work(Neighbours<0, 0>{}, above, -width, 0);
    work(Neighbours<0, 1>{}, ALL_LANES, 0, 0);
    i64 offset = 0;
    for (const i64 end = (rows - 2) * width; offset < end; offset += width)
      work(Neighbours<0, 2>{}, ALL_LANES, offset + width, offset);
    work(Neighbours<1, 2>{}, ALL_LANES, offset + width, offset);
    work(Neighbours<2, 2>{}, below, offset + 2 * width, offset + width);
  }
};

// Channels that are copied together: one cache line of a channels-last tensor.
constexpr i64 STRIP_CHUNK = 16;

Status strip_forward(const StripPlan& plan, const Images& x, const float* weight, const float* bias,
                     const Wire* wires, const Images& out, Mask* winners);
Status strip_backward(const StripPlan& plan, const Images& x, const float* weight,
                      const Source* sources, const Images& grad, const Mask* winners,
                      const Images& x_grad, float* weight_grad, float* bias_grad);
