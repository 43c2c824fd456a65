// The end of a run.
#pragma once

#include "base/json_text.h"
#include "campaign/supervisor.h"
#include "cli/command.h"

namespace attnfuzz {

// Prints the summary as text or JSON, and any error after it. Returns the run's exit code.
ExitCode Conclude(const RunPlan& plan, const Summary& summary, const Context& context);

// Its verdict and figures.
json OutcomeJson(const Outcome& outcome);

}  // namespace attnfuzz
