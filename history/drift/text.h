// Comparisons in words.
#pragma once

#include <string>
#include <vector>

#include "history/drift/snapshot.h"

namespace attnfuzz {

// What differs between two runs besides the kernel's code and results, a sentence each.
std::vector<std::string> Differences(const Snapshot& before, const Snapshot& after);

}  // namespace attnfuzz
