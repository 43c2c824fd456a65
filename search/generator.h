// Drawing and mutating cases inside a domain. It knows how kernels tend to fail, but nothing of any kernel.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cases/recipe/domain.h"

namespace attnfuzz {

using ParamChoices = std::map<std::string, std::vector<std::string>>;

class Generator {
 public:
  explicit Generator(Domain domain, ParamChoices params = {});

  const Domain& domain() const { return domain_; }

  // A case whose Work is at most about `max_work`, unless the domain has none so small. Empty if the domain seems to
  // be.
  std::optional<Case> Draw(Random& random, double max_work) const;

  // A neighbour of `parent`, likewise.
  std::optional<Case> Mutate(const Case& parent, Random& random, double max_work) const;

  // `parent` with other values in the same tensors, so that a kernel need not compile again.
  std::optional<Case> Revalue(const Case& parent, Random& random) const;

 private:
  void DrawParams(Case& c, Random& random) const;
  std::optional<Case> Finish(Case c, Random& random) const;

  Domain domain_;
  ParamChoices params_;
  std::vector<Form> forms_;
};

// Shares a search's effort between sizes, so that rare large cases get a steady part of it and never starve the small.
class SizeShares {
 public:
  // The limit on Work of the size that is furthest behind.
  double NextLimit();
  void Spend(double effort) { spent_[current_] += effort; }

  // Expects a case to cost up to this many times its Work, which puts off the large sizes.
  void SlowDown(double factor) { slowness_ = std::max(slowness_, factor); }

 private:
  static constexpr size_t kSizes = 4;
  double spent_[kSizes] = {};
  double slowness_ = 1;
  size_t current_ = 0;
};

}  // namespace attnfuzz
