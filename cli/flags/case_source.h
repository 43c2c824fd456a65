// The cases that a command's argument names.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "db/finding.h"

namespace attnfuzz {

struct NamedCases {
  std::vector<Case> cases;  // Never empty.

  // Set for a stored id.
  std::optional<Finding> finding;
  std::string kernel, settings;
};

// A line of JSON, a file of cases, a pinned suite, a recording or a folder of them, or the id of a finding or a case in
// the database. The recordings that the cases name are then on the shelf. Throws InputError.
NamedCases FindCases(const std::string& argument, const std::string& database);

// The arguments of a command that takes any number of sources.
struct CaseSources {
  std::vector<std::string> sources, dtypes, kv_dtypes;

  void Define(Command& command);
  std::vector<Case> Resolve(const std::string& database) const;  // Never empty. Throws InputError.

  // The part of each that is about --dtype and --kv-dtype.
  void DefineTypes(Command& command);
  std::vector<Case> InEachType(std::vector<Case> cases) const;
};

}  // namespace attnfuzz
