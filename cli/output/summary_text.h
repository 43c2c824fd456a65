// What a run found and covered, for people.
#pragma once

#include <string>
#include <vector>

#include "campaign/supervisor.h"

namespace attnfuzz {

// Each finding with its kernel's settings: failures first, then known ones, then corners.
std::vector<std::pair<const Finding*, const Settings*>> OrderedFindings(const RunPlan& plan, const Summary& summary);

// The command that reruns a finding without the database.
std::string ReproCommand(const Finding& finding, const Settings& settings);

std::string TotalsText(const Totals& totals);  // "1,312 passed, 0 failed, ..."
std::string SamplingText(const Sampling& sampling);
std::string KernelText(const KernelReport& kernel);
std::string LastLine(const RunPlan& plan, const Summary& summary);  // "run 3f9a: 1,312 cases in 5.0s, no findings"
std::string SummaryText(const RunPlan& plan, const Summary& summary, const std::string& database);

}  // namespace attnfuzz
