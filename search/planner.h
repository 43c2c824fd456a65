// Choosing the next case for one kernel.
#pragma once

#include <optional>

#include "search/combiner.h"
#include "search/feedback.h"
#include "search/models.h"
#include "search/pace.h"
#include "search/shares.h"

namespace attnfuzz {

// Where a search stands.
struct Situation {
  const Kernel& kernel;
  const Generator& generator;
  const Pace& pace;
  double seconds_spent = 0, seconds_left = kInfinity;
  std::function<std::optional<Case>()> parent;               // libFuzzer's pick from its corpus.
  std::function<std::optional<Case>(double limit)> missing;  // A case with a triple of classes that no run has met.
};

// Others may be drawn before this case has run, so its tier is charged an estimate at once.
struct Planned {
  Case c;
  const Tier* tier = nullptr;  // Null if it is charged to none.
  double estimate = 0;
  bool compiles = false;  // The first case of a shape that is to be reused.
};

class Planner {
 public:
  Planner(const Feedback& feedback, Models models);

  // Empty if this attempt came to nothing.
  std::optional<Planned> Next(const Situation& now, Random& random);

  // What became of that case. `effort` is charged to its tier. `sound` is whether it was neither refused nor failed.
  void Spent(const Planned& planned, double effort, bool sound);

  // Whether the kernel tells the paths that it takes.
  void SawEdges() { has_edges_ = true; }

 private:
  std::optional<Case> NextShape(const Situation& now, Random& random, const Tier*& charged);
  std::optional<Case> NextAlone(const Generator& generator, Random& random);
  std::optional<Case> Combine(const Situation& now, Random& random, double limit);

  Feedback feedback_;
  Shares shares_;
  Models models_;
  Combiner lean_{false}, crowded_{true};
  std::vector<size_t> alone_;  // The classes that have yet to be tried alone, the next one last.
  bool has_edges_ = false;
  int64_t cases_ = 0, next_model_;
  Case shape_;  // The last one drawn for a kernel that compiles, and how many more times to use it.
  int reuses_ = 0;
  const Tier* shape_tier_ = nullptr;
  double reuse_effort_ = 0;  // Spent on that shape since it was compiled.
};

}  // namespace attnfuzz
