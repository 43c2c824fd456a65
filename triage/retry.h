// When a finding is fixed: once its own case passes, under its own settings, on changed code.
#pragma once

#include <optional>
#include <string>

#include "db/finding.h"
#include "harness/trial.h"
#include "oracles/record.h"

namespace attnfuzz {

// Whether a result shows that a failure of this kind is gone. Some cases, such as one without keys, are never decided.
bool Clears(Verdict kind, Verdict verdict, const Figures& figures);

// Runs the case in a fresh worker, and in another kernel if the finding's settings differ. Empty if it is fixed.
std::optional<std::string> WhyStillOpen(const Finding& finding, Kernel& kernel, const EntryInfo& entry);

}  // namespace attnfuzz
