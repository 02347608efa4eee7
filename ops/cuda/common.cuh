// Placed before each .cu file. It includes no header, so NVRTC needs none of NVIDIA's.
// The launch code defines ELEMENT (float, Half or BFloat16) and INDEX (the type that counts
// threads).

typedef long long i64;
typedef unsigned char u8;
typedef INDEX Index;

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};
typedef ELEMENT Element;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#ifdef __CUDA_ARCH__
DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

DEVICE float widen(float value) { return value; }
DEVICE float widen(Half value) { return half_to_float(value.bits); }
DEVICE float widen(BFloat16 value) { return __uint_as_float((unsigned)value.bits << 16); }

DEVICE void narrow(float value, float& to) { to = value; }
DEVICE void narrow(float value, Half& to) { to.bits = float_to_half(value); }
DEVICE void narrow(float value, BFloat16& to) {
  const unsigned bits = __float_as_uint(value);
  const unsigned to_nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  to.bits = value != value ? 0x7fc0 : to_nearest_even >> 16;
}

// A tie keeps the earlier value, and so does an earlier NaN.
DEVICE bool beats(float value, float best) { return !(value <= best) && best == best; }

// The host checks a connectome once. This keeps one that was spoilt later inside the tensors.
DEVICE int within(i64 index, int count) { return min((unsigned)index, (unsigned)count - 1); }
