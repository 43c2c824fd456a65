// Showing a run while it lasts.
#pragma once

#include <string>

#include "campaign/supervisor.h"

namespace attnfuzz {

// Runs the plan with a progress line on standard error.
Summary RunWithProgress(const RunPlan& plan);

// A run outlives its terminal, so it neither waits for standard error nor minds that it has gone.
void Show(const std::string& text);

}  // namespace attnfuzz
