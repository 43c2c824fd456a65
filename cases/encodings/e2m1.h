// The codes of the 4-bit floats: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign. Unpacked, each is the e4m3 of that value.
// Packed, an even channel lies in the low half of a byte and the next in its high half.
#pragma once

#include <cmath>

#include "cases/encodings/encoding.h"

namespace attnfuzz {

inline uint8_t FloatToE2M1(float value) {
  const float magnitude = std::fabs(value) < 6 ? std::fabs(value) : 6;
  const float aligner = magnitude < 2 ? 0x1p22F : magnitude < 4 ? 0x1p23F : 0x1p24F;  // Its last place is one step.
  return FloatToE4M3(std::copysign((magnitude + aligner) - aligner, value));
}

// From 1 on, the two types differ in their exponents' bias and in two more bits of fraction.
template <int64_t kBlock>
void PackE2M1(const std::byte* codes, const std::byte* /*scale*/, std::byte* block) {
  const auto nibble = [](std::byte code) {
    const int byte = std::to_integer<int>(code), magnitude = byte & 0x7F;
    return (magnitude >= 0x38 ? magnitude / 4 - 12 : magnitude != 0 ? 1 : 0) | (byte >> 7 << 3);
  };
  for (int64_t n = 0; n < kBlock / 2; ++n)
    block[n] = static_cast<std::byte>(nibble(codes[2 * n]) | nibble(codes[2 * n + 1]) << 4);
}

template <int64_t kBlock>
void UnpackE2M1(const std::byte* block, std::byte* codes, std::byte* /*scale*/) {
  constexpr int kMagnitudes[] = {0, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C};
  for (int64_t n = 0; n < kBlock; ++n) {
    const int nibble = std::to_integer<int>(block[n / 2]) >> (n % 2 * 4);
    codes[n] = static_cast<std::byte>(kMagnitudes[nibble & 7] | (nibble & 8) << 4);
  }
}

}  // namespace attnfuzz
