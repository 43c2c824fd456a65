// What a run is asked to do.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cases/recipe/case.h"
#include "db/sampler.h"
#include "harness/settings.h"
#include "search/feedback.h"

namespace attnfuzz {

struct RunPlan {
  std::string command;  // For the log.
  std::string database;
  std::vector<Settings> kernels;
  int jobs = 1;
  bool fits_jobs = false;  // Takes fewer if a GPU's memory asks for it.
  Room room;

  std::vector<Case> pinned;  // Run first, each once.
  bool shrink = true;        // Whether their failures are minimized and kept as findings, or only explained.
  double effort = 1;         // Multiplies the minimizer's limit.
  int tries = 1;             // Runs of each, until one fails.
  Invariants invariants = Invariants().set();  // Those that each is tried under, if the kernel promises them.
  bool may_be_undecided = false;               // That verdict answers what the run asks.

  bool search = false;
  std::optional<double> seconds;  // From when the kernels have loaded.
  std::optional<int64_t> runs;    // Cases drawn, by all jobs together.
  int64_t seed = 0;
  Feedback feedback;
  bool first = false;  // Stop at the first finding that fails the run.
};

}  // namespace attnfuzz
