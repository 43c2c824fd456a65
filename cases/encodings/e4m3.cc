// The OCP's 8-bit float with three bits of fraction, PyTorch's float8_e4m3fn. It has NaN, but no infinity.
#include "cases/encodings/encoding.h"

namespace attnfuzz {

constexpr Encoding kE4M3Encoding = {
    .name = "e4m3",
    .code = DType::kE4M3,
    .largest = 448,
    .fraction_bits = 3,
    .least_step = 0x1p-9F,
    .coarse_below = 0x1p-6F,
    .encode = EncodeE4M3,
    .reach = 464,
    .full = 448,
};

}  // namespace attnfuzz
