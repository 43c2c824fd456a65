#pragma once

#include <vector>

#include "harness/trial.h"

namespace attnfuzz {

// See Finding::error_map. A value that is not finite, or a row that breaks a rule, counts as a ratio of a million.
std::vector<std::vector<float>> ErrorMap(Trial& trial, const Kernel& kernel, const Result& result,
                                         std::optional<OutputId> gradient);

}  // namespace attnfuzz
