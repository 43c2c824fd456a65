// Other ways to say what a failing case says. One that fails too ties its finding to any that needs that other way.
#pragma once

#include <vector>

#include "harness/trial.h"

namespace attnfuzz {

// Those that get the verdict of `failure`, as the kernel got them.
std::vector<Case> FailingTwins(Kernel& kernel, const Case& c, const Result& failure);

}  // namespace attnfuzz
