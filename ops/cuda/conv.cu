// The fused layer at stride and dilation 1, on contiguous tensors. The expanded maps exist only in
// registers. `_conv_program` in __init__.py defines the macros that specialise it.
//
// A thread owns a column of ROWS pixels. Neighbouring threads own neighbouring columns, so loads
// are coalesced, and each loaded value serves up to KH multiply-adds. Small images have too few
// columns to fill a card, so several threads may each take a part of one column's sum. They meet in
// shared memory, in a fixed order.

constexpr int WARP = 32, TAPS = KH * KW, WINDOW_ROWS = ROWS + KH - 1;
constexpr unsigned MINUS_INFINITY = 0xff800000;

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

// The input under a column's filters, with zeros for the padding.
typedef float Window[WINDOW_ROWS][KW];

DEVICE void load_window(const Element* __restrict__ plane, int top, int left, int height, int width,
                        Window& window) {
  const Element* row = plane + top * width + left;
  UNROLL for (int y = 0; y < WINDOW_ROWS; y++, row += width)
    UNROLL for (int kx = 0; kx < KW; kx++)
      window[y][kx] = inside(top + y, height) && inside(left + kx, width) ? widen(row[kx]) : 0.f;
}

DEVICE void load_filter(const Element* __restrict__ weight, int map, float (&filter)[TAPS]) {
  UNROLL for (int tap = 0; tap < TAPS; tap++)
    filter[tap] = widen(weight[(i64)map * TAPS + tap]);
}

// One map's values in a column.
DEVICE void convolve(const Window& window, const Element* __restrict__ weight,
                     const Element* __restrict__ bias, int map, float (&value)[ROWS]) {
  const float offset = bias ? widen(bias[map]) : 0.f;
  float filter[TAPS];
  load_filter(weight, map, filter);
  UNROLL for (int r = 0; r < ROWS; r++)
    value[r] = offset;
  UNROLL for (int y = 0; y < WINDOW_ROWS; y++)
    UNROLL for (int ky = 0; ky < KH; ky++)
      if (inside(y - ky, ROWS)) UNROLL for (int kx = 0; kx < KW; kx++)
          value[y - ky] += filter[ky * KW + kx] * window[y][kx];
}

// The warps of a block work on the same columns, so they share the input in L1. Either a warp makes
// `run` outputs, or an output has `parts` neighbouring warps, which take its units in turn.
extern "C" __global__ void __launch_bounds__(WARPS * WARP, FORWARD_BLOCKS)
    conv_forward(const Element* __restrict__ x, const Element* __restrict__ weight,
                 const Element* __restrict__ bias, const i64* __restrict__ connectome,
                 Element* __restrict__ out, u8* __restrict__ winners, SIZES, int parts, int run) {
  __shared__ float part_sums[WARPS][ROWS][WARP];
  const unsigned block_outputs = blockDim.y / parts * run;
  const unsigned output_blocks = (outputs + block_outputs - 1) / block_outputs;
  const int first_output = blockIdx.x % output_blocks * block_outputs + threadIdx.y / parts * run;
  const int part = threadIdx.y % parts;
  const Column column((Index)(blockIdx.x / output_blocks) * WARP + threadIdx.x, out_h, out_w);
  const int maps = channels * filters, units = maps / pool_size, per_output = units / outputs;
  const int pixels = height * width, out_pixels = out_h * out_w;
  const int corner = column.top * out_w + column.x;
  const int top = column.top - pad_top, left = column.x - pad_left;
  const Element* image = x + (i64)column.image * channels * pixels;

  Window window;
  if (ONE_CHANNEL && column.image < (Index)batch)  // all maps read the same pixels
    load_window(image, top, left, height, width, window);

  NO_UNROLL for (int output = first_output; output < first_output + run; output++) {
    const bool exists = column.image < (Index)batch && output < outputs;
    const int end = exists ? (output + 1) * per_output : 0;
    float sum[ROWS] = {};
    NO_UNROLL for (int unit = output * per_output + part; unit < end; unit += parts) {
      float best[ROWS];
      int winner[ROWS] = {};
      UNROLL for (int r = 0; r < ROWS; r++)
        best[r] = __uint_as_float(MINUS_INFINITY);
      NO_UNROLL for (int slot = 0; slot < pool_size; slot++) {
        const int map = within(connectome[unit * pool_size + slot], maps);
        const Element* plane = image + (i64)((unsigned)map / filters) * pixels;
        if (!ONE_CHANNEL) load_window(plane, top, left, height, width, window);
        float value[ROWS];
        convolve(window, weight, bias, map, value);
        UNROLL for (int r = 0; r < ROWS; r++)
          if (beats(value[r], best[r])) best[r] = value[r], winner[r] = slot;
      }
      UNROLL for (int r = 0; r < ROWS; r++)
        sum[r] += best[r];
      if (!winners) continue;
      u8* to = winners + ((i64)column.image * units + unit) * out_pixels + corner;
      UNROLL for (int r = 0; r < ROWS; r++, to += out_w)
        if (column.top + r < out_h) *to = winner[r];
    }
    if (parts > 1) {
      UNROLL for (int r = 0; r < ROWS; r++)
        part_sums[threadIdx.y][r][threadIdx.x] = sum[r];
      __syncthreads();  // every part has been written
    }

    if (part > 0 || !exists) return;
    NO_UNROLL for (int other = 1; other < parts; other++)
      UNROLL for (int r = 0; r < ROWS; r++)
        sum[r] += part_sums[threadIdx.y + other][r][threadIdx.x];
    if (per_output > 1) UNROLL for (int r = 0; r < ROWS; r++)
        sum[r] /= per_output;
    Element* to = out + ((i64)column.image * outputs + output) * out_pixels + corner;
    UNROLL for (int r = 0; r < ROWS; r++, to += out_w)
      if (column.top + r < out_h) narrow(sum[r], *to);
  }
}

// Where the connectome sends a map.
struct alignas(16) Route {
  int unit, slot, output, unused;
};

// Divides once for each map, so that the gradients' loops need not.
extern "C" __global__ void invert(const i64* __restrict__ connectome, Route* __restrict__ routes,
                                  int maps, int pool_size, int per_output) {
  const int place = blockIdx.x * blockDim.x + threadIdx.x, unit = place / pool_size;
  if (place < maps)
    routes[within(connectome[place], maps)] = {unit, place % pool_size, unit / per_output, 0};
}

// The maps' gradients in a column, but for the mean's factor: an output's where the map won, and
// zero elsewhere.
struct MapGradients {
  const Element* grad;
  const u8* winners;
  int top, units, outputs, out_h, out_w;

  DEVICE MapGradients(const Element* grad, const u8* winners, i64 image, int top, int x, int units,
                      int outputs, int out_h, int out_w)
      : grad(grad + image * outputs * (out_h * out_w) + (top * out_w + x)),
        winners(winners + image * units * (out_h * out_w) + (top * out_w + x)),
        top(top), units(units), outputs(outputs), out_h(out_h), out_w(out_w) {}

  template <int COUNT>
  DEVICE void load(Route route, float (&values)[COUNT]) const {
    const Element* grad_row = grad + (i64)within(route.output, outputs) * (out_h * out_w);
    const u8* winner_row = winners + (i64)within(route.unit, units) * (out_h * out_w);
    UNROLL for (int r = 0; r < COUNT; r++, grad_row += out_w, winner_row += out_w) {
      const bool exists = inside(top + r, out_h);
      const float value = exists ? widen(*grad_row) : 0.f;
      const int winner = exists ? *winner_row : 0;
      values[r] = winner == route.slot ? value : 0.f;
    }
  }
};

// A block works on one input channel. Each thread reads one column of the maps' gradients and sums,
// over all filters, what it sends to each of KW input columns. Neighbours exchange those sums once,
// at the end. Blocks overlap by KW - 1 columns, so that each result has all of its neighbours.
// The block's blockDim.y rows of threads are the parts, which take the channel's filters in turn.
extern "C" __global__ void __launch_bounds__(THREADS, INPUT_GRADIENT_BLOCKS)
    conv_input_gradient(const Element* __restrict__ grad, const Element* __restrict__ weight,
                        const Route* __restrict__ routes, const u8* __restrict__ winners,
                        Element* __restrict__ x_grad, SIZES) {
  __shared__ float exchange[KW][ROWS][THREADS];
  const int channel = blockIdx.x % channels, maps = channels * filters;
  const int lane = threadIdx.x, lanes = blockDim.x, part = threadIdx.y, parts = blockDim.y;
  const int thread = part * lanes + lane;
  const int lead = KW - 1 - pad_left;  // lanes before the block's first result
  const i64 number = (i64)(blockIdx.x / channels) * (lanes - (KW - 1)) + lane - lead;
  const Column column(number < 0 ? 0 : number, height, max(width, out_w));
  const bool exists = number >= 0 && column.image < (Index)batch;

  const int units = maps / pool_size, first_row = column.top + pad_top - (KH - 1);
  const MapGradients gradients(grad, winners, column.image, first_row, column.x, units, outputs,
                               out_h, out_w);

  float sent[KW][ROWS] = {};
  if (exists && column.x < out_w)
    NO_UNROLL for (int map = channel * filters + part; map < (channel + 1) * filters; map += parts) {
      float filter[TAPS], values[WINDOW_ROWS];
      load_filter(weight, map, filter);
      gradients.load(routes[map], values);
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
  const int per_output = units / outputs;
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
extern "C" __global__ void __launch_bounds__(THREADS, FILTER_GRADIENT_BLOCKS)
    conv_filter_gradient(const Element* __restrict__ grad, const Element* __restrict__ x,
                         const Route* __restrict__ routes, const u8* __restrict__ winners,
                         float* __restrict__ sums, SIZES) {
  // The odd row length spreads the final sums over the banks.
  __shared__ float partial[FILTERS_AT_ONCE * (TAPS + 1)][THREADS + 1];
  const int maps = channels * filters, sets = (filters + FILTERS_AT_ONCE - 1) / FILTERS_AT_ONCE;
  const int channel = blockIdx.x / sets, first_filter = blockIdx.x % sets * FILTERS_AT_ONCE;
  const int first_map = channel * filters + first_filter,
            count = min(FILTERS_AT_ONCE, filters - first_filter);
  const int units = maps / pool_size;
  Route own_routes[FILTERS_AT_ONCE];
  UNROLL for (int f = 0; f < FILTERS_AT_ONCE; f++)  // a short last set repeats its last filter
    own_routes[f] = routes[first_map + min(f, count - 1)];

  float own[FILTERS_AT_ONCE][TAPS + 1] = {};
  for (Index number = (Index)blockIdx.y * THREADS + threadIdx.x;;
       number += (Index)gridDim.y * THREADS) {
    const Column column(number, out_h, out_w);
    if (column.image >= (Index)batch) break;
    const Element* plane = x + ((i64)column.image * channels + channel) * (height * width);
    const MapGradients gradients(grad, winners, column.image, column.top, column.x, units, outputs,
                                 out_h, out_w);
    float values[FILTERS_AT_ONCE][ROWS];
    UNROLL for (int f = 0; f < FILTERS_AT_ONCE; f++)
      gradients.load(own_routes[f], values[f]);
    Window window;
    load_window(plane, column.top - pad_top, column.x - pad_left, height, width, window);
    UNROLL for (int r = 0; r < ROWS; r++)
      // Rows past the output have a gradient of zero, which must not meet an infinite pixel.
      if (column.top + r < out_h) UNROLL for (int f = 0; f < FILTERS_AT_ONCE; f++) {
          own[f][TAPS] += values[f][r];
          UNROLL for (int tap = 0; tap < TAPS; tap++)
            own[f][tap] += values[f][r] * window[r + tap / KW][tap % KW];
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
  row[tap < TAPS ? map * TAPS + tap : (i64)maps * TAPS + map] = sum / (units / outputs);
}
