// Signed bytes with no zero point. The usual scale leaves -128 unused, and some kernels give that to the lowest value.
#include "cases/encodings/encoding.h"

namespace attnfuzz {

constexpr Encoding kI8Encoding = {
    .name = "i8",
    .code = DType::kI8,
    .largest = 127,
    .fraction_bits = 7,
    .least_step = 1,
    .coarse_below = 4,
    .encode = EncodeEach<FloatToInteger<-128, 127>>,
    .reach = 128,
    .full = 127,
};

}  // namespace attnfuzz
