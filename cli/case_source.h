// The cases that a command's argument names.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "db/finding.h"

namespace attnfuzz {

struct NamedCases {
  std::vector<Case> cases;  // Never empty.

  // Set for a stored id.
  std::optional<Finding> finding;
  std::string kernel, settings;
};

// A line of JSON, a file of cases, a pinned suite, or the id of a finding or a case in the database. Throws InputError.
NamedCases FindCases(const std::string& argument, const std::string& database);

// One of the suites in corpus/.
std::vector<Case> ReadSuite(const std::string& name);

}  // namespace attnfuzz
