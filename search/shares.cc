#include "search/shares.h"

namespace attnfuzz {

const Tier& Shares::Next() {
  // Each counts as having spent half of its limit already, so that a run begins with small cases.
  const auto due = [&](size_t n) { return (spent_[n] + tiers_[n].limit / 2) / tiers_[n].share; };
  for (size_t n = 0; n < tiers_.size(); ++n) current_ = due(n) < due(current_) ? n : current_;
  return tiers_[current_];
}

}  // namespace attnfuzz
