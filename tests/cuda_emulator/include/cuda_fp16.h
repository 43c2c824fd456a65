// Stands in for NVIDIA's header of this name: see cuda_runtime.h.
#pragma once

#include "cases/dtype.h"
#include "cuda_runtime.h"

struct __half {
  uint16_t bits;
};
struct alignas(4) __half2 {
  __half x, y;
};

inline __half __ushort_as_half(unsigned short bits) { return {bits}; }
inline unsigned short __half_as_ushort(__half value) { return value.bits; }
inline float __half2float(__half value) { return attnfuzz::F16ToFloat(value.bits); }
inline __half __float2half_rn(float value) { return {attnfuzz::FloatToF16(value)}; }
inline __half2 __floats2half2_rn(float x, float y) { return {__float2half_rn(x), __float2half_rn(y)}; }
