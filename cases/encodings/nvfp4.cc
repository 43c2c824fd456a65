// NVIDIA's 4-bit floats: an e4m3 scale for each 16 channels, and one f32 scale for the whole tensor.
#include "cases/encodings/e2m1.h"

namespace attnfuzz {

constexpr Encoding kNvFp4Encoding = {
    .name = "nvfp4",
    .code = DType::kE4M3,
    .largest = 6,
    .fraction_bits = 1,
    .least_step = 0.5,
    .coarse_below = 1,
    .encode = EncodeEach<FloatToE2M1>,
    .reach = 7,
    .full = 6,
    .block = 16,
    .scale = DType::kE4M3,
    .has_global_scale = true,
    .block_bytes = 8,
    .pack = PackE2M1<16>,
    .unpack = UnpackE2M1<16>,
};

}  // namespace attnfuzz
