// The fused layer at stride and dilation 1, on contiguous tensors. The expanded maps exist only in
// registers. The launch code defines KH, KW, ROWS, WARPS, THREADS and FILTERS_AT_ONCE.
//
// A thread owns a column of ROWS pixels. Neighbouring threads own neighbouring columns, so loads
// are coalesced, and each loaded value serves up to KH multiply-adds. Small images have too few
// columns to fill a card, so several threads may each take a part of one column's sum. They meet in
// shared memory, in a fixed order.

constexpr int WARP = 32, TAPS = KH * KW, WINDOW_ROWS = ROWS + KH - 1;

#define SIZES                                                                              \
  int batch, int channels, int filters, int pool_size, int outputs, int height, int width, \
      int out_h, int out_w, int pad_top, int pad_left

// Columns are numbered by image, then strip of ROWS rows, then x.
struct Column {
  Index image;
  int top, x;

  DEVICE Column(Index number, int rows, int columns) {
    const int strips = (rows + ROWS - 1) / ROWS;
    const Index strip = number / columns;
    x = number - strip * columns;
    image = strip / strips;
    top = (strip - image * strips) * ROWS;
  }
};

DEVICE bool inside(int index, int size) { return (unsigned)index < (unsigned)size; }

// KW pixels of an input row, with zeros for the padding.
DEVICE void load_row(const Element* __restrict__ plane, int y, int left, int height, int width,
                     float (&row)[KW]) {
  UNROLL for (int kx = 0; kx < KW; kx++)
    row[kx] =
        inside(y, height) && inside(left + kx, width) ? widen(plane[y * width + left + kx]) : 0.f;
}

DEVICE void load_filter(const Element* __restrict__ weight, int map, float (&filter)[TAPS]) {
  UNROLL for (int tap = 0; tap < TAPS; tap++)
    filter[tap] = widen(weight[(i64)map * TAPS + tap]);
}

// The warps of a block work on the same columns, so they share the input in L1. An output has
// `parts` neighbouring warps, which take its units in turn.
extern "C" __global__ void __launch_bounds__(WARPS * WARP, 1)
    conv_forward(const Element* __restrict__ x, const Element* __restrict__ weight,
                 const Element* __restrict__ bias, const i64* __restrict__ connectome,
                 Element* __restrict__ out, u8* __restrict__ winners, SIZES, int parts) {
  __shared__ float part_sums[WARPS][ROWS][WARP];
  const unsigned block_outputs = blockDim.y / parts;
  const unsigned output_blocks = (outputs + block_outputs - 1) / block_outputs;
  const int output = blockIdx.x % output_blocks * block_outputs + threadIdx.y / parts;
  const int part = threadIdx.y % parts;
  const Column column((Index)(blockIdx.x / output_blocks) * WARP + threadIdx.x, out_h, out_w);
  const bool exists = column.image < (Index)batch && output < outputs;
  const int maps = channels * filters, units = maps / pool_size, per_output = units / outputs;
  const int pixels = height * width, out_pixels = out_h * out_w;
  const int corner = column.top * out_w + column.x;
  const Element* image = x + (i64)column.image * channels * pixels;

  float sum[ROWS] = {};
  const int end = exists ? (output + 1) * per_output : 0;
  for (int unit = output * per_output + part; unit < end; unit += parts) {
    float best[ROWS] = {};
    int winner[ROWS] = {};
    for (int slot = 0; slot < pool_size; slot++) {
      const int map = within(connectome[unit * pool_size + slot], maps);
      const Element* plane = image + (i64)((unsigned)map / filters) * pixels;
      const float offset = bias ? widen(bias[map]) : 0.f;
      float filter[TAPS], value[ROWS];
      load_filter(weight, map, filter);
      UNROLL for (int r = 0; r < ROWS; r++)
        value[r] = offset;
      UNROLL for (int y = 0; y < WINDOW_ROWS; y++) {
        float row[KW];
        load_row(plane, column.top + y - pad_top, column.x - pad_left, height, width, row);
        UNROLL for (int ky = 0; ky < KH; ky++)
          if (inside(y - ky, ROWS)) UNROLL for (int kx = 0; kx < KW; kx++)
              value[y - ky] += filter[ky * KW + kx] * row[kx];
      }
      UNROLL for (int r = 0; r < ROWS; r++)
        if (slot == 0 || beats(value[r], best[r])) best[r] = value[r], winner[r] = slot;
    }
    const i64 first = ((i64)column.image * units + unit) * out_pixels + corner;
    UNROLL for (int r = 0; r < ROWS; r++) {
      sum[r] += best[r];
      if (winners && column.top + r < out_h) winners[first + r * out_w] = winner[r];
    }
  }
  if (parts > 1) {
    UNROLL for (int r = 0; r < ROWS; r++)
      part_sums[threadIdx.y][r][threadIdx.x] = sum[r];
    __syncthreads();  // every part has been written
  }

  if (part > 0 || !exists) return;
  for (int other = 1; other < parts; other++)
    UNROLL for (int r = 0; r < ROWS; r++)
      sum[r] += part_sums[threadIdx.y + other][r][threadIdx.x];
  Element* to = out + ((i64)column.image * outputs + output) * out_pixels + corner;
  UNROLL for (int r = 0; r < ROWS; r++)
    if (column.top + r < out_h) narrow(sum[r] / per_output, to[r * out_w]);
}

// Finds each map's place in the connectome.
extern "C" __global__ void invert(const i64* __restrict__ connectome, int* __restrict__ places,
                                  int maps) {
  const int place = blockIdx.x * blockDim.x + threadIdx.x;
  if (place < maps) places[within(connectome[place], maps)] = place;
}

// A map's gradient, but for the mean's factor: its output's where the map won, and zero elsewhere.
struct MapGradient {
  int unit, slot, output, units, outputs, out_h, out_w;

  DEVICE MapGradient() {}
  DEVICE MapGradient(int place, int maps, int pool_size, int outputs, int out_h, int out_w)
      : units(maps / pool_size), outputs(outputs), out_h(out_h), out_w(out_w) {
    const unsigned safe_place = within(place, maps);
    unit = safe_place / pool_size;
    slot = safe_place - unit * pool_size;
    output = (unsigned)unit / (units / outputs);
  }

  template <int COUNT>
  DEVICE void load(const Element* __restrict__ grad, const u8* __restrict__ winners, i64 image,
                   int top, int x, float (&values)[COUNT]) const {
    const Element* grad_plane = grad + (image * outputs + output) * (out_h * out_w);
    const u8* winner_plane = winners + (image * units + unit) * (out_h * out_w);
    UNROLL for (int r = 0; r < COUNT; r++) {
      const bool exists = inside(top + r, out_h);
      const int pixel = (top + r) * out_w + x;
      const float value = exists ? widen(grad_plane[pixel]) : 0.f;
      const int winner = exists ? winner_plane[pixel] : 0;
      values[r] = winner == slot ? value : 0.f;
    }
  }
};

// A block works on one input channel. Each thread reads one column of the maps' gradients and sums,
// over all filters, what it sends to each of KW input columns. Neighbours exchange those sums once,
// at the end. Blocks overlap by KW - 1 columns, so that each result has all of its neighbours.
// The block's blockDim.y rows of threads are the parts, which take the channel's filters in turn.
extern "C" __global__ void __launch_bounds__(THREADS)
    conv_input_gradient(const Element* __restrict__ grad, const Element* __restrict__ weight,
                        const int* __restrict__ places, const u8* __restrict__ winners,
                        Element* __restrict__ x_grad, SIZES) {
  __shared__ float exchange[KW][ROWS][THREADS];
  const int channel = blockIdx.x % channels, maps = channels * filters;
  const int lane = threadIdx.x, lanes = blockDim.x, part = threadIdx.y, parts = blockDim.y;
  const int thread = part * lanes + lane;
  const int lead = KW - 1 - pad_left;  // lanes before the block's first result
  const i64 number = (i64)(blockIdx.x / channels) * (lanes - (KW - 1)) + lane - lead;
  const Column column(number < 0 ? 0 : number, height, max(width, out_w));
  const bool exists = number >= 0 && column.image < (Index)batch;

  float sent[KW][ROWS] = {};
  if (exists && column.x < out_w)
    for (int map = channel * filters + part; map < (channel + 1) * filters; map += parts) {
      float filter[TAPS], values[WINDOW_ROWS];
      load_filter(weight, map, filter);
      MapGradient(places[map], maps, pool_size, outputs, out_h, out_w)
          .load(grad, winners, column.image, column.top + pad_top - (KH - 1), column.x, values);
      UNROLL for (int ky = 0; ky < KH; ky++)
        UNROLL for (int kx = 0; kx < KW; kx++)
          UNROLL for (int r = 0; r < ROWS; r++)
            sent[kx][r] += filter[ky * KW + kx] * values[r + KH - 1 - ky];
    }
  UNROLL for (int kx = 0; kx < KW; kx++)
    UNROLL for (int r = 0; r < ROWS; r++)
      exchange[kx][r][thread] = sent[kx][r];
  __syncthreads();

  if (!exists || column.x >= width || lane < lead || lane >= lanes - pad_left) return;
  const int per_output = maps / pool_size / outputs;
  Element* plane = x_grad + ((i64)column.image * channels + channel) * (height * width);
  for (int r = part; r < ROWS && column.top + r < height; r += parts) {
    float sum = 0;
    for (int sender = lane + pad_left; sender < lane + pad_left + THREADS; sender += lanes)
      UNROLL for (int kx = 0; kx < KW; kx++)
        if (inside(column.x + pad_left - kx, out_w)) sum += exchange[kx][r][sender - kx];
    narrow(sum / per_output, plane[(column.top + r) * width + column.x]);
  }
}

// A block sums the gradients of a few filters of one channel over its share of the columns, and
// writes them to that share's row of `sums`: every map's taps, then every map's bias. Torch adds
// the rows: no atomics, one order.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    conv_filter_gradient(const Element* __restrict__ grad, const Element* __restrict__ x,
                         const int* __restrict__ places, const u8* __restrict__ winners,
                         float* __restrict__ sums, SIZES) {
  // The odd row length spreads the final sums over the banks.
  __shared__ float partial[FILTERS_AT_ONCE * (TAPS + 1)][THREADS + 1];
  const int maps = channels * filters, sets = (filters + FILTERS_AT_ONCE - 1) / FILTERS_AT_ONCE;
  const int channel = blockIdx.x / sets, first_filter = blockIdx.x % sets * FILTERS_AT_ONCE;
  const int first_map = channel * filters + first_filter,
            count = min(FILTERS_AT_ONCE, filters - first_filter);
  MapGradient sources[FILTERS_AT_ONCE];
  UNROLL for (int f = 0; f < FILTERS_AT_ONCE; f++)  // a short last set repeats its last filter
    sources[f] =
        MapGradient(places[first_map + min(f, count - 1)], maps, pool_size, outputs, out_h, out_w);

  float own[FILTERS_AT_ONCE][TAPS + 1] = {};
  for (Index number = (Index)blockIdx.y * THREADS + threadIdx.x;;
       number += (Index)gridDim.y * THREADS) {
    const Column column(number, out_h, out_w);
    if (column.image >= (Index)batch) break;
    const Element* plane = x + ((i64)column.image * channels + channel) * (height * width);
    float values[FILTERS_AT_ONCE][ROWS];
    UNROLL for (int f = 0; f < FILTERS_AT_ONCE; f++) {
      sources[f].load(grad, winners, column.image, column.top, column.x, values[f]);
      UNROLL for (int r = 0; r < ROWS; r++)
        own[f][TAPS] += values[f][r];
    }
    UNROLL for (int y = 0; y < WINDOW_ROWS; y++) {
      float row[KW];
      load_row(plane, column.top + y - pad_top, column.x - pad_left, height, width, row);
      UNROLL for (int ky = 0; ky < KH; ky++)
        // Rows past the output have a gradient of zero, which must not meet an infinite pixel.
        if (inside(y - ky, ROWS) && column.top + y - ky < out_h)
          UNROLL for (int f = 0; f < FILTERS_AT_ONCE; f++)
            UNROLL for (int kx = 0; kx < KW; kx++)
              own[f][ky * KW + kx] += values[f][y - ky] * row[kx];
    }
  }
  UNROLL for (int f = 0; f < FILTERS_AT_ONCE; f++)
    UNROLL for (int tap = 0; tap <= TAPS; tap++)
      partial[f * (TAPS + 1) + tap][threadIdx.x] = own[f][tap];
  __syncthreads();

  if ((int)threadIdx.x >= count * (TAPS + 1)) return;
  float sum = 0;
  for (int thread = 0; thread < THREADS; thread++) sum += partial[threadIdx.x][thread];
  const i64 map = first_map + threadIdx.x / (TAPS + 1);
  const int tap = threadIdx.x % (TAPS + 1);
  float* row = sums + (i64)blockIdx.y * maps * (TAPS + 1);
  row[tap < TAPS ? map * TAPS + tap : (i64)maps * TAPS + map] = sum / (maps / pool_size / outputs);
}
