#include "search/pace.h"

#include <algorithm>
#include <cmath>

namespace attnfuzz {
namespace {

constexpr double kSlowFactor = 30, kLeastSlowSeconds = 0.1, kTile = 64;
constexpr double kFirstWork = 1e7;  // As if it had run at the oracle's pace, so that a few tiny cases decide little.

double Tiles(const Case& c) {
  const auto along = [](int64_t length) { return std::max(std::ceil(static_cast<double>(length) / kTile), 1.0); };
  const auto calls = static_cast<double>(1 + c.steps.size() + c.before.size());
  return calls * static_cast<double>(std::max<int64_t>(c.batch * c.q_heads, 1)) * along(c.q_len) * along(c.kv_len);
}

}  // namespace

void Pace::Add(const Case& c, double effort, double seconds) {
  seconds_ += seconds;
  effort_ += effort;
  work_ += Work(c);
  tiles_ += Tiles(c);
}

bool Pace::IsSlow() const { return seconds_ > kLeastSlowSeconds && seconds_ * kWorkPerSecond > kSlowFactor * effort_; }

double Pace::Cost(const Case& c) const { return IsSlow() ? std::max(Work(c), Tiles(c) * work_ / tiles_) : Work(c); }

double Pace::SecondsPerCost() const { return 1 / kWorkPerSecond + seconds_ / (work_ + (IsSlow() ? 0 : kFirstWork)); }

}  // namespace attnfuzz
