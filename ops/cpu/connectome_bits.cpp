// Reads a connectome in the form that a layer stores (ops/connectome_bits.py).
#include "runtime.h"

// sizes: rows, maps. Row j of `bits` holds bit j of each index as a float16, where only ±0 is
// unset.
EXPORT Status decode_connectome(const i64* sizes, const uint16_t* bits, i64* indices) {
  const i64 rows = sizes[0], maps = sizes[1];
  for_each_chunk({0, maps}, 256, [&](Range some) {
    int32_t values[256] = {};
    for (int row = 0; row < rows; row++) {
      const uint16_t* from = bits + row * maps + some.begin;
#pragma omp simd
      for (i64 i = 0; i < some.size(); i++) values[i] |= ((from[i] & 0x7fff) != 0) << row;
    }
#pragma omp simd
    for (i64 i = 0; i < some.size(); i++) indices[some.begin + i] = values[i];
  });
  return OK;
}
