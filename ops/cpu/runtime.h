// What every entry point needs: status codes, scratch memory, threads and the connectome check.
#pragma once
#include <omp.h>
#include <stdlib.h>

#include "simd.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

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

// Calls work(index) once for each thread, and returns a failure if there was one.
template <class Work>
Status on_each_thread(i64 threads, Work work) {
  int status = OK;
#pragma omp parallel for schedule(static) num_threads(threads) reduction(max : status)
  for (i64 index = 0; index < threads; index++) status = greater(status, work(index));
  return (Status)status;
}

struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
  bool holds(i64 index) const { return begin <= index && index < end; }
};

template <class Work>
INLINE void for_each_chunk(Range range, i64 size, Work work) {
  for (i64 first = range.begin; first < range.end; first += size)
    work(Range{first, lesser(first + size, range.end)});
}

template <int VALUE>
struct Constant {
  static constexpr int value = VALUE;
};

// Calls work(value as a constant), for a value from 1 to LARGEST.
template <int LARGEST, class Work>
INLINE void with_constant(int value, Work work) {
  if (value == LARGEST) work(Constant<LARGEST>{});
  else if constexpr (LARGEST > 1) with_constant<LARGEST - 1>(value, work);
}

INLINE void clear(vec* values, i64 count) {
  for (i64 i = 0; i < count; i++) {
    values[i] = vec{};
    asm("");  // or the loop becomes a call of memset, which is slow for short runs
  }
}

// Adds `count` rows of `size` values to `total`, in order. They follow one another, or lie `pitch`
// values apart.
template <class Total, class Row>
INLINE void add_rows(Total* total, const Row* rows, i64 count, i64 size, i64 pitch = 0) {
  for (i64 row = 0; row < count; row++, rows += pitch ? pitch : size) {
#pragma omp simd
    for (i64 i = 0; i < size; i++) total[i] += rows[i];
  }
}

INLINE Range part_of(i64 total, i64 parts, i64 part) {
  return {total * part / parts, total * (part + 1) / parts};
}

// The threads take equal runs of the tasks, and share a task's items where a run ends inside it.
// Calls work(task, items) for those of one thread.
template <class Work>
INLINE void for_each_share(i64 tasks, i64 items, i64 threads, i64 thread, Work work) {
  const Range own = part_of(tasks * items, threads, thread);
  for (i64 task = own.begin / items; own.size() > 0 && task * items < own.end; task++)
    work(task, Range{greater(own.begin - task * items, 0), lesser(own.end - task * items, items)});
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
