// The mask, the block list and the key lists of a case. Their bits are part of the case format.
#pragma once

#include "cases/recipe/case.h"

namespace attnfuzz {

DType MaskDType(const Case& c);

// [B, H, Sq, Sk] with size 1 on each broadcast axis.
std::vector<int64_t> MaskShape(const Case& c);

Tensor MakeMask(const Case& c);
Tensor MakeBlocks(const Case& c);
Tensor MakeKeyLists(const Case& c);

}  // namespace attnfuzz
