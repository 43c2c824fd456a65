#pragma once

#include <string>

#include "cli/output/checks.h"
#include "db/finding.h"

namespace attnfuzz {

// "over-budget, 214x"
std::string KindText(const Finding& finding);

// What it means that an output passes under these allowances and conventions.
std::string FitText(const std::vector<std::string>& names);

// The lines that explain a finding. `database` is named in the command that reruns it, unless it is the default.
std::string FindingText(const Finding& finding, const std::string& database, bool strict = false);

// One that does not fail its run is known, or lies in a corner.
Check FindingCheck(const Finding& finding, const std::string& database, bool fails);

}  // namespace attnfuzz
