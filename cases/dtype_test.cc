#include "cases/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

namespace attnfuzz {
namespace {

struct Format {
  DType dtype;
  int fraction_bits, bias;
  uint16_t infinity;
};
constexpr Format kFormats[] = {{DType::kF16, 10, 15, 0x7C00}, {DType::kBF16, 7, 127, 0x7F80}};

// By the definition of the format. The bits of infinity give the power of two that follows the largest number.
double Magnitude(const Format& format, int bits) {
  const int exponent = bits >> format.fraction_bits, fraction = bits & ((1 << format.fraction_bits) - 1);
  return std::ldexp(fraction + (exponent > 0 ? 1 << format.fraction_bits : 0),
                    std::max(exponent, 1) - format.bias - format.fraction_bits);
}

uint16_t Bits(DType dtype, double value) {
  uint16_t bits = 0;
  Store(dtype, &bits, value);
  return bits;
}

TEST(DType, ReadsEverySixteenBitPattern) {
  for (const Format& format : kFormats) {
    for (int n = 0; n < 0x10000; ++n) {
      const auto bits = static_cast<uint16_t>(n);
      const int magnitude = n & 0x7FFF;
      const double value = Load(format.dtype, &bits);
      ASSERT_EQ(std::isnan(value), magnitude > format.infinity) << n;
      if (std::isnan(value)) {
        ASSERT_GT(Bits(format.dtype, value) & 0x7FFF, format.infinity) << n;
        continue;
      }
      ASSERT_EQ(std::abs(value), magnitude == format.infinity ? INFINITY : Magnitude(format, magnitude)) << n;
      ASSERT_EQ(std::signbit(value), n >= 0x8000) << n;
      ASSERT_EQ(Bits(format.dtype, value), bits);
    }
  }
}

// The doubles next to a tie round to the tie in f32, so they also catch double rounding.
TEST(DType, RoundsToNearestEvenAroundEveryTie) {
  for (const Format& format : kFormats) {
    for (int below = 0; below < format.infinity; ++below) {
      const double tie = (Magnitude(format, below) + Magnitude(format, below + 1)) / 2;
      ASSERT_EQ(Bits(format.dtype, tie), below + below % 2);
      ASSERT_EQ(Bits(format.dtype, std::nextafter(tie, 0.0)), below);
      ASSERT_EQ(Bits(format.dtype, -std::nextafter(tie, INFINITY)), 0x8000 + below + 1);
    }
    EXPECT_EQ(Bits(format.dtype, 1e300), format.infinity);
    EXPECT_EQ(Bits(format.dtype, 1e-300), 0);
  }
}

TEST(DType, TakesTheUsualSpellings) {
  for (const char* text : {"f16", "FP16", " float16 ", "Half", "torch.float16", "np.float16"})
    EXPECT_EQ(ParseDType(text), DType::kF16) << text;
  EXPECT_EQ(ParseDType("jnp.bfloat16"), DType::kBF16);
  EXPECT_EQ(ParseDType("f8"), std::nullopt);
}

}  // namespace
}  // namespace attnfuzz
