// Independent multiply-adds in registers: the most that this CPU can do, for the benchmark.
#include "runtime.h"
#include "shuffles.h"

constexpr int CHAINS = 12;

// sizes: repeats, threads. Writes the multiply-adds done, then one sum per thread.
EXPORT Status peak_loop(const i64* sizes, double* results) {
  const i64 repeats = sizes[0], threads = sizes[1];
  parallel_for_even(threads, threads, [&](i64 task, int) {
    const vec factor = splat(0.5f + task * 1e-3f), offset = splat(1.f + task);
    vec sums[CHAINS];
    UNROLL for (int i = 0; i < CHAINS; i++)
      sums[i] = splat(i);
    for (i64 repeat = 0; repeat < repeats; repeat++) UNROLL
    for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + offset;
    UNROLL for (int i = 1; i < CHAINS; i++)
      sums[0] += sums[i];
    results[1 + task] = sum_lanes(sums[0]);
  });
  results[0] = (double)repeats * threads * CHAINS * LANES;
  return OK;
}
