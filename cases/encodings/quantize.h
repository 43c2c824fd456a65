// From f32, f16 or bf16 to codes and scales, with the same bits on every machine.
#pragma once

#include <functional>

#include "cases/encodings/scales.h"

namespace attnfuzz {

// How many times larger than the usual choice each scale is to be.
struct Headroom {
  std::function<float(int64_t b, int64_t h, int64_t token, int64_t block)> of_scale;  // Empty: 1.
  float of_global = 1;
};

// Each scale follows the largest finite magnitude among its values. `group` heads share one under ScalesPer::kHead.
Scales FitScales(const Tensor& values, Encoded encoded, ScalesPer per, const Headroom& headroom = {},
                 int64_t group = 1);

// Only those of blocks and tokens, under the global scale that `scales` has.
void FitRowScales(const Tensor& values, const Scales& scales, const Headroom& headroom = {});

Tensor Encode(const Tensor& values, const Scales& scales);

}  // namespace attnfuzz
