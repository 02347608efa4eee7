// What every entry point needs: status codes, scratch memory, threads and the connectome check.
#pragma once
#include <omp.h>
#include <stdlib.h>

#include "simd.h"

enum Status { OK, NOT_A_PERMUTATION, OUT_OF_MEMORY };

template <class T>
struct Buffer {
  T* data;
  explicit Buffer(i64 count) : data((T*)aligned_alloc(64, (count * sizeof(T) / 64 + 1) * 64)) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(data); }
  operator T*() const { return data; }
};

// Calls work(task, thread) for each task. No result may depend on which thread runs a task.
template <class Work>
void parallel_for(i64 tasks, i64 threads, Work work) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (tasks > 1)
  for (i64 task = 0; task < tasks; task++) work(task, omp_get_thread_num());
}

// The same for many small tasks of equal size: each thread takes one run of them.
template <class Work>
void parallel_for_even(i64 tasks, i64 threads, Work work) {
#pragma omp parallel for schedule(static) num_threads(threads) if (tasks > 1)
  for (i64 task = 0; task < tasks; task++) work(task, omp_get_thread_num());
}

struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

INLINE Range part_of(i64 total, i64 parts, i64 part) {
  return {total * part / parts, total * (part + 1) / parts};
}

// Finds each map's place in the connectome. False unless the connectome is a permutation.
inline bool invert(const i64* connectome, i64 maps, i64* places) {
  for (i64 map = 0; map < maps; map++) places[map] = -1;
  for (i64 place = 0; place < maps; place++) {
    i64 map = connectome[place];
    if (map < 0 || map >= maps || places[map] >= 0) return false;
    places[map] = place;
  }
  return true;
}
