// ggml's blocks of an f16 scale and 32 codes from -8 to 7, each stored plus 8. Byte n holds channel n in its low half
// and channel n + 16 in its high half. The scale has a sign, so that the largest magnitude gets the code -8.
#include <algorithm>

#include "cases/encodings/encoding.h"

namespace attnfuzz {
namespace {

constexpr int64_t kHalf = 16, kScaleBytes = 2;

void Pack(const std::byte* codes, const std::byte* scale, std::byte* block) {
  block = std::copy_n(scale, kScaleBytes, block);
  for (int64_t n = 0; n < kHalf; ++n) block[n] = ((codes[n] & std::byte{15}) | codes[n + kHalf] << 4) ^ std::byte{0x88};
}

void Unpack(const std::byte* block, std::byte* codes, std::byte* scale) {
  std::copy_n(block, kScaleBytes, scale);
  for (int64_t n = 0; n < kHalf; ++n) {
    const int pair = std::to_integer<int>(block[kScaleBytes + n]);
    codes[n] = static_cast<std::byte>(pair % 16 - 8);
    codes[n + kHalf] = static_cast<std::byte>(pair / 16 - 8);
  }
}

}  // namespace

constexpr Encoding kQ4Encoding = {
    .name = "q4_0",
    .code = DType::kI8,
    .largest = 7,
    .fraction_bits = 3,
    .least_step = 1,
    .coarse_below = 1.5,
    .encode = EncodeEach<FloatToInteger<-8, 7>>,
    .reach = 8,
    .full = -8,
    .block = 2 * kHalf,
    .scale = DType::kF16,
    .block_bytes = kScaleBytes + kHalf,
    .holds_scale = true,
    .pack = Pack,
    .unpack = Unpack,
};

}  // namespace attnfuzz
