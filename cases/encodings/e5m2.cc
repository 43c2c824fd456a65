// The OCP's 8-bit float with two bits of fraction: the upper byte of an f16.
#include "cases/encodings/encoding.h"

namespace attnfuzz {

constexpr Encoding kE5M2Encoding = {
    .name = "e5m2",
    .code = DType::kE5M2,
    .largest = 57344,
    .fraction_bits = 2,
    .least_step = 0x1p-16F,
    .coarse_below = 0x1p-14F,
    .encode = EncodeE5M2,
    .reach = 61440,
    .full = 57344,
};

}  // namespace attnfuzz
