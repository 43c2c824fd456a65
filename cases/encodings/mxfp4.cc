// The OCP's microscaling 4-bit floats: a power of two for each 32 channels. Rounding that down leaves the largest
// magnitude between 4 and 8.
#include "cases/encodings/e2m1.h"

namespace attnfuzz {

constexpr Encoding kMxFp4Encoding = {
    .name = "mxfp4",
    .code = DType::kE4M3,
    .largest = 6,
    .fraction_bits = 1,
    .least_step = 0.5,
    .coarse_below = 1,
    .encode = EncodeEach<FloatToE2M1>,
    .reach = 8,
    .full = 4,
    .block = 32,
    .scale = DType::kE8M0,
    .block_bytes = 16,
    .pack = PackE2M1<32>,
    .unpack = UnpackE2M1<32>,
};

}  // namespace attnfuzz
