// The flags of a search, on one machine or on many.
#pragma once

#include <optional>
#include <string>

#include "campaign/plan.h"
#include "cli/flags/kernel_flags.h"

namespace attnfuzz {

struct SearchFlags {
  KernelFlags kernels;
  std::string time, feedback, max_db;
  std::optional<int64_t> runs, jobs, seed, effort;
  bool first = false;

  void Define(Command& command);

  // Without pinned cases. Throws InputError.
  RunPlan Resolve(const Context& context) const;
};

// A long search replays the suite `drift` first, so that nights compare. Empty for a short one.
std::vector<Case> NightlySuite(const RunPlan& plan);

}  // namespace attnfuzz
