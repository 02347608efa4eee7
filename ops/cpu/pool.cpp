// Wire, max and mean over maps that already exist. Tensors are contiguous: (batch, maps, pixels).
#include "runtime.h"

struct Pool {
  i64 batch, maps, pixels, pool_size, outputs, threads;
};

constexpr i64 POOL_BLOCK_PIXELS = 512;

// Calls work(image, output) for every pair, if the connectome is a permutation.
template <class Work>
Status for_each_output(const Pool& s, const i64* connectome, Work work) {
  Buffer<i64> places(s.maps);
  if (!places) return OUT_OF_MEMORY;
  if (!invert(connectome, s.maps, places)) return NOT_A_PERMUTATION;
  const i64 planes = s.batch * s.outputs, tasks = lesser(planes, 4 * s.threads);
  parallel_for(tasks, s.threads, [&](i64 task, int) {
    const Range part = part_of(planes, tasks, task);
    for (i64 plane = part.begin; plane < part.end; plane++)
      work(plane / s.outputs, plane % s.outputs);
  });
  return OK;
}

EXPORT Status pool_forward(const Pool& s, const float* x, const i64* connectome, float* out,
                           uint8_t* winners) {
  const i64 units = s.maps / s.pool_size, per_output = units / s.outputs, pixels = s.pixels;
  return for_each_output(s, connectome, [&](i64 image, i64 output) {
    float best[POOL_BLOCK_PIXELS];
    int32_t winner[POOL_BLOCK_PIXELS];
    for (i64 first = 0; first < pixels; first += POOL_BLOCK_PIXELS) {
      const i64 count = lesser(POOL_BLOCK_PIXELS, pixels - first);
      const float* maps = x + image * s.maps * pixels + first;
      float* sum = out + (image * s.outputs + output) * pixels + first;
      memset(sum, 0, count * sizeof(float));
      for (i64 unit = output * per_output; unit < (output + 1) * per_output; unit++) {
        const i64* wires = connectome + unit * s.pool_size;
        memcpy(best, maps + wires[0] * pixels, count * sizeof(float));
        memset(winner, 0, count * sizeof(int32_t));
        for (int slot = 1; slot < s.pool_size; slot++) {
          const float* map = maps + wires[slot] * pixels;
#pragma omp simd
          for (i64 i = 0; i < count; i++) {
            const float value = map[i], so_far = best[i];
            const int32_t wins = -(int32_t)beats(value, so_far);
            best[i] = wins ? value : so_far;
            winner[i] = (wins & slot) | (~wins & winner[i]);
          }
        }
#pragma omp simd
        for (i64 i = 0; i < count; i++) sum[i] += best[i];
        if (!winners) continue;
        uint8_t* won = winners + (image * units + unit) * pixels + first;
#pragma omp simd
        for (i64 i = 0; i < count; i++) won[i] = winner[i];
      }
      if (per_output == 1) continue;
#pragma omp simd
      for (i64 i = 0; i < count; i++) sum[i] /= (float)per_output;
    }
  });
}

EXPORT Status pool_backward(const Pool& s, const float* grad, const i64* connectome,
                            const uint8_t* winners, float* x_grad) {
  const i64 units = s.maps / s.pool_size, per_output = units / s.outputs, pixels = s.pixels;
  return for_each_output(s, connectome, [&](i64 image, i64 output) {
    float share[POOL_BLOCK_PIXELS];
    for (i64 first = 0; first < pixels; first += POOL_BLOCK_PIXELS) {
      const i64 count = lesser(POOL_BLOCK_PIXELS, pixels - first);
      const float* from = grad + (image * s.outputs + output) * pixels + first;
#pragma omp simd
      for (i64 i = 0; i < count; i++) share[i] = from[i] / (float)per_output;
      for (i64 unit = output * per_output; unit < (output + 1) * per_output; unit++) {
        const uint8_t* won = winners + (image * units + unit) * pixels + first;
        for (int slot = 0; slot < s.pool_size; slot++) {
          float* to =
              x_grad + (image * s.maps + connectome[unit * s.pool_size + slot]) * pixels + first;
#pragma omp simd
          for (i64 i = 0; i < count; i++) {
            const float value = share[i];
            to[i] = won[i] == slot ? value : 0;
          }
        }
      }
    }
  });
}
