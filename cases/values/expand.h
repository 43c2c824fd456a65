#pragma once

#include <vector>

#include "cases/recipe/case.h"

namespace attnfuzz {

// The call of a normalized case, with the same bits on every machine, compiler and release.
// Ignores `before` and `steps`.
Call Expand(const Case& c);

// The calls of a case that are judged, in order: one for each of its `steps`, then Expand(c).
std::vector<Call> ExpandSteps(const Case& c);

}  // namespace attnfuzz
