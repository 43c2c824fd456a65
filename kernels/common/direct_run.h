// For tests only: runs a kernel in this process and judges it, and draws cases of every form to do that on.
#pragma once

#include <string>

#include "attnfuzz_plugin.h"
#include "cases/recipe/case.h"
#include "oracles/verdict.h"

namespace attnfuzz::kernel {

struct DirectRun {
  Verdict verdict = Verdict::kUndecided;
  double ratio = 0;
  std::string detail;
};

// Runs the earlier calls, then each step up to the first that fails. A rejected invalid call passes.
DirectRun Try(const attnfuzz_kernel& kernel, const Case& c);

// A normalized case of at most this much Work. With `serving`, it may have the options of kServingOptions.
Case DrawCase(uint64_t seed, double max_work, bool serving = false);
Case DrawTrainingCase(uint64_t seed, double max_work);  // Likewise, with a backward pass.

}  // namespace attnfuzz::kernel
