// Wire, max and mean in one pass over contiguous (batch, maps, pixels) tensors.
// A thread takes RUN pixels. If WIDE, they are adjacent and move as one 16-byte word. Otherwise the
// planes are not aligned for that, and they lie `runs` apart, which keeps a warp's loads coalesced.

constexpr int RUN = 16 / sizeof(Element);

template <class T>
struct alignas(RUN * sizeof(T)) Run {
  T at[RUN];
};

struct Place {
  Index plane;
  int run, runs, pixels;

  DEVICE Place(Index item, int pixels) : runs((pixels + RUN - 1) / RUN), pixels(pixels) {
    plane = item / runs;
    run = item - plane * runs;
  }

  template <class T>
  DEVICE Run<T> load(const T* __restrict__ tensor, i64 plane) const {
    const T* start = tensor + plane * pixels;
#if WIDE
    return reinterpret_cast<const Run<T>*>(start)[run];
#else
    Run<T> values = {};
    UNROLL for (int i = 0; i < RUN; i++)
      if (run + i * runs < pixels) values.at[i] = start[run + i * runs];
    return values;
#endif
  }

  template <class T>
  DEVICE void store(T* __restrict__ tensor, i64 plane, const Run<T>& values) const {
    T* start = tensor + plane * pixels;
#if WIDE
    reinterpret_cast<Run<T>*>(start)[run] = values;
#else
    UNROLL for (int i = 0; i < RUN; i++)
      if (run + i * runs < pixels) start[run + i * runs] = values.at[i];
#endif
  }
};

// A thread makes one run of one output. `winners` is null when no backward pass follows.
extern "C" __global__ void pool_forward(const Element* __restrict__ x,
                                        const i64* __restrict__ connectome,
                                        Element* __restrict__ out, u8* __restrict__ winners,
                                        int batch, int maps, int pixels, int pool_size,
                                        int outputs) {
  const Place place((Index)blockIdx.x * blockDim.x + threadIdx.x, pixels);
  const Index image = place.plane / outputs;
  if (image >= (Index)batch) return;
  const int output = place.plane - image * outputs, units = maps / pool_size,
            per_output = units / outputs;
  const i64 first_map = (i64)image * maps;

  float sum[RUN] = {};
  for (int unit = output * per_output; unit < (output + 1) * per_output; unit++) {
    float best[RUN] = {};
    Run<u8> winner = {};
#pragma unroll 4
    for (int slot = 0; slot < pool_size; slot++) {
      const Run<Element> map =
          place.load(x, first_map + within(connectome[unit * pool_size + slot], maps));
      UNROLL for (int i = 0; i < RUN; i++) {
        const float value = widen(map.at[i]);
        if (slot == 0 || beats(value, best[i])) best[i] = value, winner.at[i] = slot;
      }
    }
    UNROLL for (int i = 0; i < RUN; i++)
      sum[i] += best[i];
    if (winners) place.store(winners, (i64)image * units + unit, winner);
  }
  Run<Element> mean;
  UNROLL for (int i = 0; i < RUN; i++)
    narrow(sum[i] / per_output, mean.at[i]);
  place.store(out, place.plane, mean);
}

// A thread writes one run of every map of one unit. Each map has one unit, so nothing is added.
extern "C" __global__ void pool_backward(const Element* __restrict__ grad,
                                         const i64* __restrict__ connectome,
                                         const u8* __restrict__ winners,
                                         Element* __restrict__ x_grad, int batch, int maps,
                                         int pixels, int pool_size, int outputs) {
  const Place place((Index)blockIdx.x * blockDim.x + threadIdx.x, pixels);
  const int units = maps / pool_size, per_output = units / outputs;
  const Index image = place.plane / units;
  if (image >= (Index)batch) return;
  const int unit = place.plane - image * units;

  Run<Element> share = place.load(grad, (i64)image * outputs + unit / per_output);
  const Run<u8> winner = place.load(winners, place.plane);
  UNROLL for (int i = 0; i < RUN; i++)
    narrow(widen(share.at[i]) / per_output, share.at[i]);
  for (int slot = 0; slot < pool_size; slot++) {
    Run<Element> routed;
    UNROLL for (int i = 0; i < RUN; i++)
      routed.at[i] = winner.at[i] == slot ? share.at[i] : Element{};
    place.store(x_grad, (i64)image * maps + within(connectome[unit * pool_size + slot], maps),
                routed);
  }
}
