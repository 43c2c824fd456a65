// Choosing what to compare, and keeping the accepted mark.
#pragma once

#include <string>
#include <vector>

#include "cases/recipe/domain.h"
#include "history/drift/compare.h"
#include "history/drift/invariants.h"

namespace attnfuzz {

struct DriftRequest {
  std::string old_name, new_name;    // Runs or commits. Both empty: each kernel's latest run, and the one before it.
  std::vector<std::string> kernels;  // Names or globs. Empty: all.
  std::string baseline;              // A file that holds the mark in place of the database.
  bool accept = false;
  Domain only;  // The cases to compare.
};

struct DriftStep {
  // What `before` is: "given", "previous", "accepted", "earliest" or "baseline".
  std::string since;
  Entry before, after;
  bool accepted = false;  // `after` is the mark, so nothing in it alerts.
  Comparison comparison;
};

struct Drift {
  std::vector<DriftStep> steps;
  std::vector<InvariantChange> invariants;  // They alert nobody: a broken promise has failed its search already.
  std::vector<Entry> accepted;              // By this request.
  std::vector<std::string> notes;           // What could not be compared, and what to run.
  // Likewise, where so much of a reference was not run that the lack of an alert proves nothing.
  std::vector<std::string> gaps;
};

// Throws InputError if there is nothing to compare, or with `accept`, nothing to accept.
Drift TrackDrift(const Database& database, const DriftRequest& request);

}  // namespace attnfuzz
