// Building cases that bring classes together for the first time.
#pragma once

#include <functional>
#include <optional>
#include <unordered_set>
#include <vector>

#include "search/classes.h"
#include "search/generator.h"

namespace attnfuzz {

// In the unit of Work.
using Cost = std::function<double(const Case&)>;

class Combiner {
 public:
  // With `crowded`, options are combined like all else. Otherwise a case has two at most, so that the paths which
  // kernels keep for plain calls meet every combination of sizes too.
  explicit Combiner(bool crowded);

  // The best of so many candidates, each a change to the best before it: the one with the most quadruples of classes
  // that no earlier choice had, for its cost. Its values are yet to be drawn. The form is given, or those with the most
  // options would crowd out the others.
  std::optional<Case> Next(const Domain& domain, Form form, Random& random, double limit, const Cost& cost,
                           int candidates);

 private:
  Case Spread(const Domain& domain, Form form, Random& random, double limit, const Cost& cost) const;

  // Calls `visit` with the entry in `seen_` for each triple of the classes, and the classes after its last.
  template <typename Visit>
  void ForEachTriple(const ClassSet& classes, Visit visit);

  bool crowded_;
  ClassSet combined_;
  std::vector<ClassSet> seen_;  // For each triple, the later classes that it has met.
  std::unordered_set<ClassSet> chosen_sets_;
  int64_t chosen_ = 0, repeats_ = 0;
};

// A small, ordinary case with more than one of everything.
Case Typical(Random& random);

}  // namespace attnfuzz
