// The loops over elements are plain, compiled once for each SIMD target and vectorized by the compiler.
#include "cases/encodings/quantize.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cases/encodings/quantize.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {
namespace {

// With its sign rotated to the end, a float's bits order as its magnitude does.
template <typename Bits>
Bits ExtremeBits(const std::byte* from, int64_t count, Bits infinity) {
  const auto* values = reinterpret_cast<const Bits*>(from);
  const Bits beyond = std::rotl(infinity, 1);
  Bits extreme = 0;
  for (int64_t n = 0; n < count; ++n) {
    const Bits rotated = std::rotl(values[n], 1);
    extreme = std::max(extreme, rotated < beyond ? rotated : Bits{0});
  }
  return std::rotr(extreme, 1);
}

}  // namespace

// The finite value of the largest magnitude.
float Extreme(DType dtype, const std::byte* from, int64_t count) {
  if (dtype == DType::kF16) return F16ToFloat(ExtremeBits<uint16_t>(from, count, 0x7C00));
  if (dtype == DType::kBF16) return Bf16ToFloat(ExtremeBits<uint16_t>(from, count, 0x7F80));
  return std::bit_cast<float>(ExtremeBits<uint32_t>(from, count, 0x7F800000));
}

void Multiply(DType dtype, const std::byte* from, int64_t count, float factor, float* HWY_RESTRICT to) {
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  if (dtype == DType::kF16) {
    for (int64_t n = 0; n < count; ++n) to[n] = F16ToFloat(halves[n]) * factor;
  } else if (dtype == DType::kBF16) {
    for (int64_t n = 0; n < count; ++n) to[n] = Bf16ToFloat(halves[n]) * factor;
  } else {
    for (int64_t n = 0; n < count; ++n) to[n] = reinterpret_cast<const float*>(from)[n] * factor;
  }
}

void ToE4M3(const float* HWY_RESTRICT values, int64_t count, std::byte* HWY_RESTRICT codes) {
  for (int64_t n = 0; n < count; ++n) codes[n] = std::byte{FloatToE4M3(values[n])};
}

void ToE5M2(const float* HWY_RESTRICT values, int64_t count, std::byte* HWY_RESTRICT codes) {
  for (int64_t n = 0; n < count; ++n) codes[n] = std::byte{FloatToE5M2(values[n])};
}

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz {

HWY_EXPORT(Extreme);
HWY_EXPORT(Multiply);
HWY_EXPORT(ToE4M3);
HWY_EXPORT(ToE5M2);

void EncodeE4M3(const float* values, int64_t count, std::byte* codes) {
  HWY_DYNAMIC_DISPATCH(ToE4M3)(values, count, codes);
}

void EncodeE5M2(const float* values, int64_t count, std::byte* codes) {
  HWY_DYNAMIC_DISPATCH(ToE5M2)(values, count, codes);
}

namespace {

// An f32 scale stays this far from underflow, so that a kernel may multiply two of them.
constexpr float kLeastScale = 0x1p-56F;
constexpr float kLargestBlockScale = 448;  // Under a global scale.

// Of some heads of one sequence.
float LargestMagnitude(const Tensor& values, int64_t b, int64_t first_head, int64_t heads) {
  const int64_t tokens = values.shape[2], width = values.shape[3];
  const int64_t run = values.strides[2] == width ? tokens : 1;
  float largest = 0;
  for (int64_t h = first_head; h < first_head + heads; ++h) {
    for (int64_t j = 0; j < tokens; j += run)
      largest =
          std::max(largest, std::fabs(HWY_DYNAMIC_DISPATCH(Extreme)(values.dtype, values.At(b, h, j), run * width)));
  }
  return largest;
}

float LargestMagnitude(const Tensor& values) {
  float largest = 0;
  for (int64_t b = 0; b < values.shape[0]; ++b)
    largest = std::max(largest, LargestMagnitude(values, b, 0, values.shape[1]));
  return largest;
}

float F32Scale(float magnitude, float code, float headroom) {
  return std::max((magnitude > 0 ? magnitude : 1) / code * headroom, kLeastScale);
}

float Factor(const Headroom& headroom, int64_t b, int64_t h, int64_t token = 0, int64_t block = 0) {
  return headroom.of_scale ? headroom.of_scale(b, h, token, block) : 1;
}

}  // namespace

void FitRowScales(const Tensor& values, const Scales& scales, const Headroom& headroom) {
  const Encoding& encoding = scales.encoding();
  const auto& [batch, heads, tokens, blocks] = scales.values.shape;
  const int64_t width = encoding.block > 0 ? encoding.block : values.shape[3];
  for (int64_t row = 0; row < batch * heads * tokens; ++row) {
    const int64_t b = row / tokens / heads, h = row / tokens % heads, j = row % tokens;
    for (int64_t n = 0; n < blocks; ++n) {
      const float extreme = HWY_DYNAMIC_DISPATCH(Extreme)(values.dtype, values.At(b, h, j, n * width), width);
      const float factor = Factor(headroom, b, h, j, n), value = encoding.full < 0 ? extreme : std::fabs(extreme);
      const float scale =
          encoding.block > 0 ? value / encoding.full * factor / scales.global : F32Scale(value, encoding.full, factor);
      Store(encoding.scale, scales.values.At(b, h, j, n), WithinRange(encoding.scale, scale));
    }
  }
}

Scales FitScales(const Tensor& values, Encoded encoded, ScalesPer per, const Headroom& headroom, int64_t group) {
  Scales scales = ScalesFor(encoded, per, values.shape);
  const float full = scales.encoding().full;
  if (scales.encoding().has_global_scale)
    scales.global = F32Scale(LargestMagnitude(values), full * kLargestBlockScale, headroom.of_global);
  if (scales.per == ScalesPer::kToken) FitRowScales(values, scales, headroom);
  if (scales.per == ScalesPer::kTensor)
    Store(DType::kF32, scales.values.data, F32Scale(LargestMagnitude(values), full, Factor(headroom, 0, 0)));
  for (int64_t b = 0; scales.per == ScalesPer::kHead && b < values.shape[0]; ++b) {
    for (int64_t first = 0; first < values.shape[1]; first += group) {
      const int64_t heads = std::min(group, values.shape[1] - first);
      const float scale = F32Scale(LargestMagnitude(values, b, first, heads), full, Factor(headroom, b, first / group));
      for (int64_t h = first; h < first + heads; ++h) Store(DType::kF32, scales.values.At(b, h), scale);
    }
  }
  return scales;
}

Tensor Encode(const Tensor& values, const Scales& scales) {
  const Encoding& encoding = scales.encoding();
  const Tensor codes = Tensor::Uninitialized(encoding.code, values.Shape());
  const auto& [batch, heads, tokens, width] = values.shape;
  if (codes.Count() == 0) return codes;
  const int64_t block = encoding.block > 0 ? encoding.block : width,
                step = std::clamp<int64_t>(4096 / width, 1, tokens);
  std::vector<float> quotients(step * width);
  for (int64_t head = 0; head < batch * heads; ++head) {
    const int64_t b = head / heads, h = head % heads;
    for (int64_t first = 0; first < tokens; first += step) {
      float* next = quotients.data();
      const int64_t count = std::min(step, tokens - first);
      const int64_t run = !scales.IsPerToken() && values.strides[2] == width ? count : 1;  // Tokens under one scale.
      for (int64_t j = first; j < first + count; j += run) {
        for (int64_t n = 0; n * block < width; ++n, next += run * block) {
          const double scale = scales.Get(b, h, j, n);
          const auto inverse = static_cast<float>(scale == 0 ? 0 : WithinRange(DType::kF32, 1 / scale));
          HWY_DYNAMIC_DISPATCH(Multiply)(values.dtype, values.At(b, h, j, n * block), run * block, inverse, next);
        }
      }
      encoding.encode(quotients.data(), next - quotients.data(), codes.At(b, h, first));
    }
  }
  return codes;
}

}  // namespace attnfuzz
#endif
