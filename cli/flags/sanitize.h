// The flag --sanitize of repro and replay.
#pragma once

#include <functional>
#include <string>

#include "campaign/plan.h"
#include "cli/command.h"

namespace attnfuzz {

void DefineSanitize(Command& command, std::string& tool);

// Calls `run`, with the plan's kernels under that tool of compute-sanitizer unless it is empty. Then prints the tool's
// report on standard error. Its errors fail the run.
ExitCode UnderSanitizer(const std::string& tool, RunPlan& plan, const std::function<ExitCode()>& run);

}  // namespace attnfuzz
