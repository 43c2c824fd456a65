// Choosing what to compare, and keeping the accepted mark.
#pragma once

#include <string>
#include <vector>

#include "history/drift/compare.h"

namespace attnfuzz {

struct DriftRequest {
  std::string old_name, new_name;    // Runs or commits. Both empty: each kernel's last two runs.
  std::vector<std::string> kernels;  // Names or globs. Empty: all.
  std::string baseline;              // A file that holds the mark in place of the database.
  bool accept = false;
};

struct Step {
  // What `before` is: "given", "previous", "accepted", "earliest" or "baseline".
  std::string since;
  Entry before, after;
  bool accepted = false;  // `after` is the mark, so nothing in it alerts.
  Comparison comparison;
};

struct Drift {
  std::vector<Step> steps;
  std::vector<Entry> accepted;     // By this request.
  std::vector<std::string> notes;  // What could not be compared, and what to run.
};

// Throws InputError if there is nothing to compare, or with `accept`, nothing to accept.
Drift TrackDrift(const Database& database, const DriftRequest& request);

}  // namespace attnfuzz
