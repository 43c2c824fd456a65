#pragma once

#include <vector>

#include "cases/recipe/case.h"

namespace attnfuzz {

// The call of a normalized case, with the same bits on every machine, compiler and release.
// Ignores `before` and `steps`.
Call Expand(const Case& c);

// The calls of a case that are judged, in order: one for each of its `steps`, then Expand(c).
std::vector<Call> ExpandSteps(const Case& c);

// One of a case's calls, and what is asked of it. Its tensors are made when its turn comes.
struct Step {
  enum Check { kNothing, kRejected, kWithinBudget };

  Check check;
  std::optional<size_t> earlier;  // The case in `before` that makes the call, if it is not the case itself.
  size_t index;                   // In ExpandSteps of that case.
};

// In the order in which they run.
std::vector<Step> StepsOf(const Case& c);

}  // namespace attnfuzz
