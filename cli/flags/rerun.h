#pragma once

#include "campaign/plan.h"
#include "cli/flags/case_source.h"
#include "cli/flags/kernel_flags.h"

namespace attnfuzz {

// The plan that runs named cases once more: on the kernels of the flags, or else on the one that a stored id remembers.
RunPlan RerunPlan(const std::string& command, const NamedCases& named, const KernelFlags& flags,
                  const Context& context);

}  // namespace attnfuzz
