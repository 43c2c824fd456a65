// Finding what an id, or any unique prefix of one, names.
#pragma once

#include <optional>
#include <string>

#include "db/finding.h"

namespace attnfuzz {

bool LooksLikeId(std::string_view text);

// Each throws InputError if the prefix fits more than one.
std::optional<Finding> FindFinding(const Database& database, const std::string& prefix);

struct StoredCase {
  Case c;
  std::string kernel, settings;  // Of its latest result.
};

// Fuzzed cases have no index, so looking for one reads them all.
std::optional<StoredCase> FindCase(const Database& database, const std::string& prefix);

}  // namespace attnfuzz
