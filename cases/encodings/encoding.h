// The ways to store a tensor as codes and scales. Each is a file of this folder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "cases/dtype.h"

namespace attnfuzz {

// The values are those of attnfuzz_encoding in the C ABI.
enum class Encoded : int32_t { kNo, kE4M3, kE5M2, kI8, kQ8, kQ4, kNvFp4, kMxFp4 };
inline constexpr int kEncodedCount = 8;

// In an Attention every code has a byte of its own. Only frames and files hold them packed.
struct Encoding {
  std::string_view name;

  DType code;  // A type of one byte that holds every code exactly.
  float largest;
  int fraction_bits;  // Of the codes that are more than a least step apart.
  float least_step;
  float coarse_below;  // The codes below this are subnormal, or just a few steps from zero.
  // The nearest code to each value, or the code at that end of the range.
  void (*encode)(const float* values, int64_t count, std::byte* codes);

  // Where the kernel chooses the scale, the usual choices may leave a value this large. It then gets the last code.
  float reach;
  float full;  // The usual scale gives this to a block's value of the largest magnitude. Negative: whatever its sign.

  int64_t block = 0;  // Channels to a scale. 0 if a case chooses how many f32 scales there are.
  DType scale = DType::kF32;
  bool has_global_scale = false;  // One f32 that multiplies all the others.

  // A block as it is stored, if the codes are packed into u8. `scale` is null unless the block holds it.
  int64_t block_bytes = 0;
  bool holds_scale = false;
  void (*pack)(const std::byte* codes, const std::byte* scale, std::byte* block) = nullptr;
  void (*unpack)(const std::byte* block, std::byte* codes, std::byte* scale) = nullptr;

  double Nearest(double value) const {
    const auto narrow = static_cast<float>(WithinRange(DType::kF32, value));
    std::byte nearest{};
    encode(&narrow, 1, &nearest);
    return Load(code, &nearest);
  }
  int64_t StoredWidth(int64_t channels) const { return block > 0 ? channels / block * block_bytes : channels; }
  int64_t ScalesInRow(int64_t channels) const { return block > 0 ? channels / block : 1; }
};

extern const Encoding kE4M3Encoding, kE5M2Encoding, kI8Encoding, kQ8Encoding, kQ4Encoding, kNvFp4Encoding,
    kMxFp4Encoding;

// Not for Encoded::kNo.
inline const Encoding& EncodingOf(Encoded encoded) {
  constexpr const Encoding* kAll[] = {&kE4M3Encoding, &kE5M2Encoding,  &kI8Encoding,   &kQ8Encoding,
                                      &kQ4Encoding,   &kNvFp4Encoding, &kMxFp4Encoding};
  return *kAll[static_cast<int>(encoded) - 1];
}

// The channels that a head size must be a multiple of.
inline int64_t BlockOf(Encoded encoded) {
  return encoded == Encoded::kNo || EncodingOf(encoded).block == 0 ? 1 : EncodingOf(encoded).block;
}

// For Encoding::encode.

// EncodeEach for the two fp8 types, in the widest vectors that the CPU has.
void EncodeE4M3(const float* values, int64_t count, std::byte* codes);
void EncodeE5M2(const float* values, int64_t count, std::byte* codes);

template <uint8_t (*kEncode)(float)>
void EncodeEach(const float* __restrict values, int64_t count, std::byte* __restrict codes) {
  for (int64_t n = 0; n < count; ++n) codes[n] = std::byte{kEncode(values[n])};
}

template <int kLowest, int kLargest>
uint8_t FloatToInteger(float value) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves a whole number in the low bits.
  value = value > kLowest ? value : kLowest;
  return static_cast<uint8_t>(std::bit_cast<uint32_t>((value < kLargest ? value : kLargest) + kRounder));
}

}  // namespace attnfuzz
