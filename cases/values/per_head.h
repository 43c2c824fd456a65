// The ALiBi slopes and the sinks of a case, in f32. Their bits are part of the case format.
#pragma once

#include "cases/recipe/case.h"

namespace attnfuzz {

// [H], or [B, H] for Alibi::kPerSequence.
Tensor MakeSlopes(const Case& c);

// [H]
Tensor MakeSinks(const Case& c);

}  // namespace attnfuzz
