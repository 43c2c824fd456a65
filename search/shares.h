// Dividing a search's effort between its kinds of cases.
#pragma once

#include <span>
#include <vector>

namespace attnfuzz {

struct Tier {
  double limit;  // On the Work of a case.
  double share;  // Of the effort.
  bool of_models = false;
};

// Rare large cases get a steady part of the effort, and never starve the small.
class Shares {
 public:
  explicit Shares(std::span<const Tier> tiers) : tiers_(tiers), spent_(tiers.size()) {}

  // The one that is furthest behind.
  const Tier& Next();
  void Spend(const Tier& tier, double effort) { spent_[&tier - tiers_.data()] += effort; }

 private:
  std::span<const Tier> tiers_;
  std::vector<double> spent_;
  size_t current_ = 0;
};

}  // namespace attnfuzz
