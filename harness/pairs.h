// Running the calls that invariants relate to a case.
#pragma once

#include "harness/trial.h"

namespace attnfuzz {

// `result` is the trial's, and is no failure. This adds the pairs to it, and the first failure among them.
void RunPairs(Trial& trial, Kernel& kernel, const CallOptions& options, Invariants invariants, Result& result);

// Whether the kernel's rows that see no key may hold anything.
inline bool LeavesEmptyRowsOpen(const Kernel& kernel) { return kernel.rules().empty_rows == EmptyRows::kAny; }

}  // namespace attnfuzz
