// Showing a run: its progress while it lasts, and what it found and covered when it ends.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "cli/command.h"
#include "fuzz/campaign.h"

namespace attnfuzz {

// Runs the plan with a progress line on standard error.
Summary RunWithProgress(const Plan& plan);

nlohmann::json SummaryJson(const Plan& plan, const Summary& summary);

// Prints the summary as text or JSON, and any error after it. Returns the run's exit code.
ExitCode Conclude(const Plan& plan, const Summary& summary, const Context& context);

}  // namespace attnfuzz
