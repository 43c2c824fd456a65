// The committed list of findings that do not fail a run.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "db/finding.h"
#include "harness/settings.h"

namespace attnfuzz {

class KnownFindings {
 public:
  KnownFindings() = default;

  // Each line is an id, or at least six of its digits, and then the reason. # starts a comment. Throws InputError.
  static KnownFindings Read(const std::string& path);

  std::optional<std::string> Reason(const std::string& id) const;

 private:
  std::map<std::string, std::string> reasons_;
};

// Whether a finding of a kernel makes the run fail. Its `known` must have been filled in.
bool FailsRun(const Finding& finding, const Settings& settings);

}  // namespace attnfuzz
