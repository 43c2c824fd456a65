// Reading and writing quantized rows in host memory. It shares nothing with the encodings that the oracle reads.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "cases/dtype.h"
#include "kernels/common/problem.h"

namespace attnfuzz::kernel {

// A row's channels come in blocks, each with one scale.
struct Blocks {
  int64_t channels, bytes;
  int64_t scale_bytes = 0;  // At its start.
};

inline Blocks BlocksOf(int32_t encoding, int64_t channels) {
  switch (encoding) {
    case ATTNFUZZ_KV_Q8_0: return {32, 34, 2};
    case ATTNFUZZ_KV_Q4_0: return {32, 18, 2};
    case ATTNFUZZ_KV_NVFP4: return {16, 8};
    case ATTNFUZZ_KV_MXFP4: return {32, 16};
    default: return {std::max<int64_t>(channels, 1), std::max<int64_t>(channels, 1)};
  }
}

// The values of a small float by its bits, of which the highest is the sign. `finite` magnitudes are numbers.
template <int kBits, int kFractionBits>
constexpr std::array<float, 1 << kBits> MinifloatValues(int finite, bool has_infinity = false) {
  constexpr int kHalf = 1 << (kBits - 1), kSteps = 1 << kFractionBits, kBias = kHalf / kSteps / 2 - 1;
  std::array<float, 1 << kBits> values{};
  float value = 0, step = 2.0F / kSteps / (1 << kBias);
  for (int bits = 0; bits < kHalf; value += step, ++bits) {
    if (bits >= 2 * kSteps && bits % kSteps == 0) step *= 2;
    const bool infinite = has_infinity && bits == finite;
    values[bits] = bits < finite ? value : infinite ? __builtin_inff() : __builtin_nanf("");
    values[bits + kHalf] = -values[bits];
  }
  return values;
}

inline constexpr auto kE4M3Values = MinifloatValues<8, 3>(127), kE5M2Values = MinifloatValues<8, 2>(124, true);
inline constexpr auto kE2M1Values = MinifloatValues<4, 1>(8);

// A row of codes or of scales.
struct Bytes {
  char* data;
  int64_t step = 1;

  uint8_t& operator[](int64_t n) const { return reinterpret_cast<uint8_t&>(data[n * step]); }
  Bytes From(int64_t n) const { return {data + n * step, step}; }
};

// The codes of one block as floats, without its scale.
inline void ReadCodes(int32_t encoding, Bytes block, int64_t channels, float* __restrict to) {
  switch (encoding) {
    case ATTNFUZZ_KV_E4M3:
    case ATTNFUZZ_KV_E5M2: {
      const float* values = (encoding == ATTNFUZZ_KV_E4M3 ? kE4M3Values : kE5M2Values).data();
      for (int64_t c = 0; c < channels; ++c) to[c] = values[block[c]];
      return;
    }
    case ATTNFUZZ_KV_Q8_0: block = block.From(2); [[fallthrough]];
    case ATTNFUZZ_KV_I8:
      for (int64_t c = 0; c < channels; ++c) to[c] = static_cast<int8_t>(block[c]);
      return;
    case ATTNFUZZ_KV_Q4_0:
      for (int64_t c = 0; c < 16; ++c) {
        to[c] = static_cast<float>((block[2 + c] & 15) - 8);
        to[c + 16] = static_cast<float>((block[2 + c] >> 4) - 8);
      }
      return;
    default:
      for (int64_t c = 0; c < channels; c += 2) {
        to[c] = kE2M1Values[block[c / 2] & 15];
        to[c + 1] = kE2M1Values[block[c / 2] >> 4];
      }
  }
}

// That of block n of a row, without the global one.
inline float ReadScale(int32_t encoding, Bytes row, const char* scales, int64_t n) {
  const Bytes block = row.From(n * BlocksOf(encoding, 0).bytes);
  switch (encoding) {
    case ATTNFUZZ_KV_Q8_0:
    case ATTNFUZZ_KV_Q4_0: return F16ToFloat(static_cast<uint16_t>(block[0] | block[1] << 8));
    case ATTNFUZZ_KV_NVFP4: return kE4M3Values[static_cast<uint8_t>(scales[n])];
    case ATTNFUZZ_KV_MXFP4: {
      const uint32_t exponent = static_cast<uint8_t>(scales[n]);
      return exponent == 0xFF ? NAN : exponent == 0 ? 0x1p-127F : std::bit_cast<float>(exponent << 23);
    }
    default: return *reinterpret_cast<const float*>(scales);
  }
}

inline float GlobalScale(const Coding& coding) { return coding.global != nullptr ? *coding.global : 1; }

inline void Dequantize(const Coding& coding, Bytes row, const char* scales, int64_t channels, float* to) {
  const Blocks blocks = BlocksOf(coding.encoding, channels);
  for (int64_t n = 0; n * blocks.channels < channels; ++n, to += blocks.channels) {
    ReadCodes(coding.encoding, row.From(n * blocks.bytes), blocks.channels, to);
    const float scale = ReadScale(coding.encoding, row, scales, n) * GlobalScale(coding);
    for (int64_t c = 0; c < blocks.channels; ++c) to[c] *= scale;
  }
}

// How a kernel rounds new tokens. The defaults are the usual way.
struct Rounder {
  float ceiling = INFINITY;  // A clamp on the magnitudes of the codes, besides their range.
  bool truncates = false, saturates = true;
  bool power_of_two = false;  // Its own f32 scales are rounded up to one.

  // The bits of the nearest of `values`, whose first `finite` are the magnitudes in rising order. Ties go up.
  uint8_t Minifloat(std::span<const float> values, int64_t finite, float value) const {
    const float magnitude = std::min(std::fabs(value), ceiling);
    int64_t bits = std::upper_bound(values.begin() + 1, values.begin() + finite, magnitude) - values.begin() - 1;
    const bool overflows = bits + 1 == finite && magnitude > 1.125F * values[bits];
    if (bits + 1 < finite ? !truncates && 2 * magnitude >= values[bits] + values[bits + 1] : overflows && !saturates)
      ++bits;
    return static_cast<uint8_t>(bits + (std::signbit(value) ? std::ssize(values) / 2 : 0));
  }

  uint8_t Integer(float value, float lowest, float highest) const {
    const float whole = truncates ? std::trunc(value) : std::round(value);
    return static_cast<uint8_t>(static_cast<int>(std::fmin(std::fmax(whole, lowest), highest)));
  }
};

// Chooses and stores the scale of block n. Returns what to divide by.
inline float WriteScale(const Coding& coding, const Rounder& rounder, float extreme, Bytes row, char* scales,
                        int64_t n) {
  const int32_t encoding = coding.encoding;
  const float peak = std::fabs(extreme);
  if (encoding == ATTNFUZZ_KV_Q8_0 || encoding == ATTNFUZZ_KV_Q4_0) {
    const float scale = std::clamp(encoding == ATTNFUZZ_KV_Q8_0 ? peak / 127 : extreme / -8, -65504.0F, 65504.0F);
    const Bytes block = row.From(n * BlocksOf(encoding, 0).bytes);
    block[0] = static_cast<uint8_t>(FloatToF16(scale));
    block[1] = static_cast<uint8_t>(FloatToF16(scale) >> 8);
    return scale;
  }
  if (encoding == ATTNFUZZ_KV_NVFP4) {
    scales[n] = static_cast<char>(Rounder().Minifloat(kE4M3Values, 127, peak / 6 / *coding.global));
  } else if (encoding == ATTNFUZZ_KV_MXFP4) {
    scales[n] = static_cast<char>(peak > 0x1p-120F ? std::ilogb(peak) - 2 + 127 : 0);
  } else if (coding.by_row) {
    const float largest = encoding == ATTNFUZZ_KV_E4M3 ? 448 : encoding == ATTNFUZZ_KV_E5M2 ? 57344 : 127;
    const float scale = std::max(peak / largest, 0x1p-100F);
    *reinterpret_cast<float*>(scales) = rounder.power_of_two ? std::ldexp(2.0F, std::ilogb(scale)) : scale;
  }
  return ReadScale(encoding, row, scales, n) * GlobalScale(coding);
}

inline void WriteCodes(int32_t encoding, const Rounder& rounder, std::span<const float> values, float scale,
                       Bytes block) {
  const auto at = [&](int64_t c) { return scale == 0 ? 0 : values[c] / scale; };
  const auto nibble = [&](int64_t c) {
    return encoding == ATTNFUZZ_KV_Q4_0 ? (rounder.Integer(at(c), -8, 7) + 8) & 15
                                        : rounder.Minifloat(kE2M1Values, 8, at(c));
  };
  for (int64_t c = 0; c < std::ssize(values); ++c) {
    switch (encoding) {
      case ATTNFUZZ_KV_E4M3: block[c] = rounder.Minifloat(kE4M3Values, 127, at(c)); break;
      case ATTNFUZZ_KV_E5M2: block[c] = rounder.Minifloat(kE5M2Values, 124, at(c)); break;
      case ATTNFUZZ_KV_I8: block[c] = rounder.Integer(at(c), -127, 127); break;
      case ATTNFUZZ_KV_Q8_0: block[2 + c] = rounder.Integer(at(c), -127, 127); break;
      case ATTNFUZZ_KV_Q4_0:
        if (c < 16) block[2 + c] = static_cast<uint8_t>(nibble(c) | nibble(c + 16) << 4);
        break;
      default:
        if (c % 2 == 0) block[c / 2] = static_cast<uint8_t>(nibble(c) | nibble(c + 1) << 4);
    }
  }
}

inline void Quantize(const Coding& coding, std::span<const float> values, Bytes row, char* scales,
                     const Rounder& rounder = {}) {
  const Blocks blocks = BlocksOf(coding.encoding, std::ssize(values));
  for (int64_t n = 0; n * blocks.channels < std::ssize(values); ++n) {
    const std::span<const float> block = values.subspan(n * blocks.channels, blocks.channels);
    const float extreme = std::ranges::max(block, {}, [](float x) { return std::fabs(x); });
    WriteCodes(coding.encoding, rounder, block, WriteScale(coding, rounder, extreme, row, scales, n),
               row.From(n * blocks.bytes));
  }
}

}  // namespace attnfuzz::kernel
