// Finding the commit to blame with `git bisect`, in a tree of our own.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "harness/settings.h"
#include "history/bisect/criterion.h"

namespace attnfuzz {

struct Revision {
  std::string id, subject;
};

struct BisectStep {
  Revision commit;
  Assessment assessment;
  std::string run;
  std::string log;  // Of its build. Empty without one.
};

struct BisectPlan {
  Settings settings;
  std::string database;
  std::string good, bad;     // As the user named them.
  std::string build;         // A shell command. May be empty.
  bool incremental = false;  // Keeps ignored files from one build to the next.
  // The first that finds the bad end bad guides the search.
  std::vector<std::unique_ptr<Criterion>> criteria;
  std::function<void(const BisectStep&)> on_step;
};

struct Blame {
  // The first bad commit. If skipped commits hide it, all that it could be, newest first.
  std::vector<Revision> candidates;
  std::string reason;  // What is wrong at the bad end.
  std::vector<BisectStep> steps;
};

// Logs each step as a run. Throws InputError or Interrupted, having removed its tree.
Blame Bisect(const BisectPlan& plan);

}  // namespace attnfuzz
