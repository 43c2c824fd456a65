// Plain loops, compiled once for each SIMD target and vectorized by the compiler. Contraction is off for this folder,
// so every target gives the same bits.
#include "cases/values/noise.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cases/values/noise.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {
namespace {

HWY_INLINE uint32_t RandomBits(uint64_t row_key, uint32_t column) {
  uint32_t x = static_cast<uint32_t>(row_key) + column * 0x9E3779B9U;
  x = (x ^ (x >> 16)) * 0x7FEB352DU;
  x ^= static_cast<uint32_t>(row_key >> 32);
  x = (x ^ (x >> 15)) * 0x846CA68BU;
  return x ^ (x >> 16);
}

// The inverse normal distribution, within 5e-4, by formula 26.2.23 of Abramowitz and Stegun.
HWY_INLINE float Normal(uint32_t bits) {
  const float tail = (static_cast<float>(static_cast<int32_t>(bits >> 8)) + 0.5F) * 0x1p-25F;  // In (0, 0.5].
  const auto tail_bits = std::bit_cast<uint32_t>(tail);
  const auto exponent = static_cast<float>(static_cast<int32_t>(tail_bits >> 23) - 127);
  const float m = std::bit_cast<float>((tail_bits & 0x7FFFFF) | 0x3F800000) - 1;
  const float log = exponent * 0.69314718F + m * (0.9974442F + m * (-0.4712839F + m * (0.2256685F - m * 0.0587527F)));
  const float t = std::sqrt(-2 * log);
  const float z =
      t - (2.515517F + t * (0.802853F + t * 0.010328F)) / (1 + t * (1.432788F + t * (0.189269F + t * 0.001308F)));
  return std::bit_cast<float>(std::bit_cast<uint32_t>(z) ^ (bits << 31));
}

template <Noise kNoise>
HWY_INLINE void Shape(const uint32_t* bits, int64_t count, float gain, float shift, float* values) {
  for (int64_t i = 0; i < count; ++i) {
    float value = (bits[i] & 1) != 0 ? -1 : 1;
    if constexpr (kNoise == Noise::kNormal) value = Normal(bits[i]);
    if constexpr (kNoise == Noise::kUniform) value = static_cast<float>(static_cast<int32_t>(bits[i] >> 8)) * 0x1p-24F;
    values[i] = value * gain + shift;
  }
}

HWY_INLINE float Clamp(float value, float limit) {
  value = value > limit ? limit : value;
  return value < -limit ? -limit : value;
}

}  // namespace

void NoiseRowsImpl(Noise noise, uint64_t key, int64_t first_row, int64_t rows, int64_t width, float gain, float shift,
                   float* values) {
  constexpr int64_t kChunk = 1024;  // Spans rows, so that short rows fill whole vectors too.
  uint32_t bits[kChunk];
  int64_t row = 0, column = 0;
  for (int64_t done = 0; done < rows * width; done += kChunk) {
    const int64_t count = std::min(kChunk, rows * width - done);
    for (int64_t at = 0; at < count;) {
      const uint64_t row_key = SubKey(key, first_row + row);
      const auto run = static_cast<uint32_t>(std::min(count - at, width - column));
      ATTNFUZZ_SHORT_LOOP
      for (uint32_t i = 0; i < run; ++i) bits[at + i] = RandomBits(row_key, static_cast<uint32_t>(column) + i);
      at += run;
      column += run;
      if (column == width) {
        column = 0;
        ++row;
      }
    }
    if (noise == Noise::kNormal) Shape<Noise::kNormal>(bits, count, gain, shift, values + done);
    if (noise == Noise::kUniform) Shape<Noise::kUniform>(bits, count, gain, shift, values + done);
    if (noise == Noise::kSigns) Shape<Noise::kSigns>(bits, count, gain, shift, values + done);
  }
}

void StoreRoundedImpl(const float* values, int64_t count, float limit, DType dtype, void* target) {
  auto* halves = static_cast<uint16_t*>(target);
  if (dtype == DType::kF16) {
    for (int64_t i = 0; i < count; ++i) halves[i] = FloatToF16(Clamp(values[i], limit));
  } else if (dtype == DType::kBF16) {
    for (int64_t i = 0; i < count; ++i) halves[i] = FloatToBf16(Clamp(values[i], limit));
  } else {
    for (int64_t i = 0; i < count; ++i) static_cast<float*>(target)[i] = Clamp(values[i], limit);
  }
}

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz {

HWY_EXPORT(NoiseRowsImpl);
HWY_EXPORT(StoreRoundedImpl);

void NoiseRows(Noise noise, uint64_t key, int64_t first_row, int64_t rows, int64_t width, float gain, float shift,
               float* values) {
  HWY_DYNAMIC_DISPATCH(NoiseRowsImpl)(noise, key, first_row, rows, width, gain, shift, values);
}

void StoreRounded(const float* values, int64_t count, float limit, DType dtype, void* target) {
  HWY_DYNAMIC_DISPATCH(StoreRoundedImpl)(values, count, limit, dtype, target);
}

}  // namespace attnfuzz
#endif
