// The tensors of a case that names a recording. They start at its origin, and wrap round where the case is larger.
// Like the patterns, their bits are part of the case format. Each throws InputError if the recording is not at hand.
#pragma once

#include "cases/case.h"

namespace attnfuzz {

// Shaped as those of patterns.h and masks.h.
Tensor CropQueries(const Case& c);
Tensor CropKeys(const Case& c);
Tensor CropValues(const Case& c);
Tensor CropMask(const Case& c);

}  // namespace attnfuzz
