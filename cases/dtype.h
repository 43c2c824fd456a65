// Element types, and conversions between them that give the same bits on every machine.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

// Before a loop over the channels of one row. Several vectors at a time would leave a short row to scalar code.
#ifdef __clang__
#define ATTNFUZZ_SHORT_LOOP _Pragma("clang loop interleave(disable)")
#else
#define ATTNFUZZ_SHORT_LOOP
#endif

namespace attnfuzz {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// The values are those of attnfuzz_dtype in the C ABI. Attention itself runs in the first three. Those of one byte at
// the end hold the codes and scales of quantized tensors.
enum class DType : int32_t { kF32, kF16, kBF16, kF64, kBool, kI32, kI64, kU16, kI8, kU8, kE4M3, kE5M2, kE8M0 };

constexpr int64_t SizeOf(DType dtype) {
  constexpr int64_t kSizes[] = {4, 2, 2, 8, 1, 4, 8, 2, 1, 1, 1, 1, 1};
  return kSizes[static_cast<int>(dtype)];
}

constexpr bool IsFloat(DType dtype) { return dtype <= DType::kF64; }  // Of 16 bits or more.
constexpr bool IsInteger(DType dtype) { return dtype >= DType::kI32 && dtype <= DType::kU8; }

struct DTypeNames {
  std::string_view own, numpy, others;
};
inline constexpr DTypeNames kDTypeNames[] = {{"f32", "float32", "fp32 float single"},
                                             {"f16", "float16", "fp16 half"},
                                             {"bf16", "bfloat16"},
                                             {"f64", "float64", "fp64 double"},
                                             {"bool", "bool"},
                                             {"i32", "int32"},
                                             {"i64", "int64"},
                                             {"u16", "uint16"},
                                             {"i8", "int8"},
                                             {"u8", "uint8"},
                                             {"e4m3", "float8_e4m3fn", "fp8 fp8_e4m3 e4m3fn"},
                                             {"e5m2", "float8_e5m2", "fp8_e5m2"},
                                             {"e8m0", "float8_e8m0fnu", "ue8m0"}};

std::string_view Name(DType dtype);

// Takes any usual spelling in any case: f16, fp16, float16, half, torch.float16.
std::optional<DType> ParseDType(std::string_view text);

// The conversions below are branch-free so that loops over them vectorize. They round to nearest, ties to even.

inline float Bf16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t FloatToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return static_cast<uint16_t>((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : rounded);
}

inline float F16ToFloat(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 0x70000000 : 0x38000000);
  const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | ((bits & 0x8000U) << 16));
}

inline uint16_t FloatToF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  // Adding a half aligns the subnormal's last place with the float's, so the addition does the rounding.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
  const uint32_t normal = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const uint32_t special = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  const uint32_t finite = magnitude < 0x38800000 ? subnormal : normal;
  return static_cast<uint16_t>((magnitude >= 0x47800000 ? special : finite) | ((bits >> 16) & 0x8000));
}

// What lies beyond the largest number becomes that, as on a GPU.
template <int kFractionBits, int kLargest>
uint8_t FloatToFp8(float value) {
  constexpr uint32_t kBias = (1U << (6 - kFractionBits)) - 1;
  constexpr float kLeastNormal = 1.0F / (1 << (kBias - 1));
  const auto bits = std::bit_cast<uint32_t>(value);
  const auto magnitude = std::bit_cast<float>(bits & 0x7FFFFFFF);
  const float clamped = magnitude < kLargest ? magnitude : kLargest;
  const uint32_t power = std::bit_cast<uint32_t>(clamped > kLeastNormal ? clamped : kLeastNormal) & 0x7F800000;
  // Adding this rounds to a whole number of steps, and leaves that number in the low bits.
  const uint32_t aligner = power + ((23 - kFractionBits) << 23);
  const uint32_t steps = std::bit_cast<uint32_t>(clamped + std::bit_cast<float>(aligner)) - aligner;
  const uint32_t below = (power - std::bit_cast<uint32_t>(kLeastNormal)) >> (23 - kFractionBits);
  const uint32_t finite = (below + steps) | (bits >> 31 << 7);
  return static_cast<uint8_t>((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7F : finite);
}

inline uint8_t FloatToE4M3(float value) { return FloatToFp8<3, 448>(value); }
inline uint8_t FloatToE5M2(float value) { return FloatToFp8<2, 57344>(value); }

// The value of each byte, for a type of one byte.
const std::array<double, 256>& ByteValues(DType dtype);

// One element of any type. `address` need not be aligned.
double Load(DType dtype, const void* address);
void Store(DType dtype, void* address, double value);

// `value` after one rounding to a float type.
double RoundTo(DType dtype, double value);

// Clamps a finite value, so that rounding it to f32, f16 or bf16 cannot make an infinity.
double WithinRange(DType dtype, double value);

}  // namespace attnfuzz
