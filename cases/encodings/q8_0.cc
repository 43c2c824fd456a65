// ggml's blocks of an f16 scale and 32 signed bytes. It never writes -128, and its dot products rely on that.
#include <algorithm>

#include "cases/encodings/encoding.h"

namespace attnfuzz {
namespace {

constexpr int64_t kBlock = 32, kScaleBytes = 2;

void Pack(const std::byte* codes, const std::byte* scale, std::byte* block) {
  std::copy_n(codes, kBlock, std::copy_n(scale, kScaleBytes, block));
}

void Unpack(const std::byte* block, std::byte* codes, std::byte* scale) {
  std::copy_n(block, kScaleBytes, scale);
  std::copy_n(block + kScaleBytes, kBlock, codes);
}

}  // namespace

constexpr Encoding kQ8Encoding = {
    .name = "q8_0",
    .code = DType::kI8,
    .largest = 127,
    .fraction_bits = 7,
    .least_step = 1,
    .coarse_below = 4,
    .encode = EncodeEach<FloatToInteger<-127, 127>>,
    .reach = 127.5,
    .full = 127,
    .block = kBlock,
    .scale = DType::kF16,
    .block_bytes = kScaleBytes + kBlock,
    .holds_scale = true,
    .pack = Pack,
    .unpack = Unpack,
};

}  // namespace attnfuzz
