// What the report shows, as JSON.
#pragma once

#include <string>
#include <vector>

#include "base/json_text.h"
#include "db/database.h"

namespace attnfuzz {

// {database, version, runs, results, side_by_side, kernels}. A kernel has its `name`, its `entries` with the oldest
// code first, what it `covered`, its `lengths` (latest.h) and the members of timeline.h. An entry is named elsewhere by
// its place in `entries`.
//
// `patterns` are names or globs, and none means every kernel. Throws InputError if one fits no kernel, or if there is
// no run. The time taken does not grow with the number of fuzzed results.
json ReportData(const Database& database, const std::vector<std::string>& patterns);

}  // namespace attnfuzz
