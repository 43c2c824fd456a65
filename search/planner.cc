#include "search/planner.h"

#include <algorithm>

#include "search/draws.h"

namespace attnfuzz {
namespace {

constexpr Tier kTiers[] = {{1e6, 0.2}, {5e6, 0.3}, {1e8, 0.17}, {2e9, 0.08}, {2e9, 0.25, true}};
constexpr int64_t kCasesPerModel = 200;
constexpr int kCasesPerCompiledShape = 128;
constexpr double kMostReuseSeconds = 10;  // By then the cases of a shape have outweighed its compilation.
constexpr double kMaxCompiledWork = 1e8, kMaxExactWork = 2e6;

// Fresh cases find the shallow faults soonest, so the others take their shares only over this many.
constexpr double kWarmUpCases = 2000;
constexpr double kEdgeMutationShare = 0.5, kMutationShare = 0.1, kMissingShare = 0.1, kLargeMissingShare = 0.3;
constexpr double kCornerShare = 0.12, kLeanShare = 0.35;

// A candidate takes about as long as this much Work. After the warm-up, choosing is kept to a small part of the time.
constexpr double kCandidateWork = 2e5, kChoosingShare = 0.2;
constexpr int kMostCandidates = 32;

// A slow kernel's case may take this share of the time so far, which counts as ten seconds at least.
constexpr double kSlowCaseShare = 1.0 / 40, kLeastSeconds = 10, kLeastLimit = 3e5;

// The first of each option and choice, then the second of each, and so on.
std::vector<size_t> ClassesToTryAlone() {
  std::vector<size_t> order;
  for (size_t n = 0; n < Classes().size(); ++n)
    if (Aspects()[Classes()[n].aspect].kind != Aspect::kSize) order.push_back(n);
  std::ranges::sort(order, {}, [](size_t n) { return std::pair(n - Aspects()[Classes()[n].aspect].begin, n); });
  // What the typical case has, or lacks, it shows once.
  std::erase_if(order, [](size_t n) {
    return n > 0 && n == Aspects()[Classes()[n].aspect].begin && !Classes()[n].domain.Names(GetField("dtype"));
  });
  std::ranges::reverse(order);
  return order;
}

double Limit(const Tier& tier, const Situation& now) {
  double limit = tier.limit, seconds = now.seconds_left / 2;
  if (now.kernel.compiles())
    limit = std::min(10 * limit, kMaxCompiledWork);  // Beside a compilation, a small case saves nothing.
  if (now.kernel.settings().exact) limit = std::min(limit / 10, kMaxExactWork);
  if (now.pace.IsSlow()) seconds = std::min(seconds, kSlowCaseShare * std::max(now.seconds_spent, kLeastSeconds));
  return std::min(limit, std::max(seconds / now.pace.SecondsPerCost(), kLeastLimit));
}

}  // namespace

Planner::Planner(const Feedback& feedback, Models models)
    : feedback_(feedback),
      shares_(kTiers),
      models_(std::move(models)),
      alone_(ClassesToTryAlone()),
      next_model_(kCasesPerModel) {}

void Planner::Spent(const Planned& planned, double effort, bool sound) {
  ++cases_;
  if (planned.tier != nullptr) shares_.Spend(*planned.tier, effort - planned.estimate);
  reuse_effort_ = planned.compiles ? 0 : reuse_effort_ + effort;
  if (!sound && planned.compiles) reuses_ = 0;  // This shape is refused, or fails already.
  if (reuse_effort_ > kMostReuseSeconds * kWorkPerSecond) reuses_ = 0;
}

std::optional<Planned> Planner::Next(const Situation& now, Random& random) {
  const bool reuses = reuses_ > 0;
  reuses_ -= reuses ? 1 : 0;
  std::optional<Case> c = reuses ? now.generator.Revalue(shape_, random) : NextShape(now, random, shape_tier_);
  if (!c) return std::nullopt;
  const double estimate = Work(*c) + now.kernel.CallOverhead();
  Planned planned{std::move(*c), shape_tier_, estimate, !reuses && now.kernel.compiles()};
  if (planned.tier != nullptr) shares_.Spend(*planned.tier, estimate);
  if (planned.compiles) {
    shape_ = planned.c;
    reuses_ = kCasesPerCompiledShape;
    reuse_effort_ = 0;
  }
  return planned;
}

std::optional<Case> Planner::NextShape(const Situation& now, Random& random, const Tier*& charged) {
  const Generator& generator = now.generator;
  // Where a case costs more than choosing it does, the simplest ones tell the most.
  const bool is_costly = now.kernel.compiles() || now.pace.IsSlow();
  charged = nullptr;
  // On any kernel the first case is one of them, so that even the shortest run decides something.
  if (feedback_.shape && (is_costly || now.kernel.target().python || cases_ == 0)) {
    if (std::optional<Case> c = NextAlone(generator, random)) return c;
  }
  const bool takes_models = !is_costly && !now.kernel.settings().exact;
  if (takes_models && cases_ >= next_model_) {
    next_model_ += kCasesPerModel;
    return models_.DrawSmall(generator, random);
  }

  const Tier& tier = shares_.Next();
  charged = &tier;
  const double limit = Limit(tier, now), warmth = std::min(static_cast<double>(cases_) / kWarmUpCases, 1.0);
  std::optional<Case> c;
  if (tier.of_models && limit >= kMaxCompiledWork) {
    c = models_.DrawLarge(generator, random, limit);
  } else if (!is_costly && random.Chance(warmth * (has_edges_ ? kEdgeMutationShare : kMutationShare))) {
    if (const std::optional<Case> parent = now.parent()) c = generator.Mutate(*parent, random, limit);
  } else if (feedback_.shape && random.Chance(limit < kMaxCompiledWork ? kMissingShare : kLargeMissingShare)) {
    c = now.missing(limit);
  }
  // The large tiers are for stretching one axis, which only a free draw does.
  if (!c && feedback_.shape && random.Chance(limit < kMaxCompiledWork ? 0.88 : 0.3)) c = Combine(now, random, limit);
  if (!c) c = generator.Draw(random, limit);
  // A domain may have no case that is cheap enough.
  if (c && now.pace.IsSlow() && now.pace.Cost(*c) > 4 * limit && random.Chance(0.99)) return std::nullopt;
  return c;
}

std::optional<Case> Planner::NextAlone(const Generator& generator, Random& random) {
  while (!alone_.empty()) {
    const size_t index = alone_.back();
    alone_.pop_back();
    Case c = Typical(random);
    Enter(index, c, random);
    if (c.storage.form != Form::kDense) c.storage.fill = Fill::kNan;
    const std::optional<Case> alone = generator.Complete(std::move(c), random);
    if (alone && (index == 0 || ClassesOf(*alone)[index])) return alone;
  }
  return std::nullopt;
}

std::optional<Case> Planner::Combine(const Situation& now, Random& random, double limit) {
  const Generator& generator = now.generator;
  const bool is_cheap = static_cast<double>(cases_) > kWarmUpCases && !now.pace.IsSlow();
  const double affordable = is_cheap ? 2 + kChoosingShare * limit / kCandidateWork : kInfinity;
  const bool in_corner = random.Chance(kCornerShare);
  const Form form = generator.DrawForm(random);
  Combiner& combiner = in_corner || random.Chance(kLeanShare) ? lean_ : crowded_;
  std::optional<Case> c = combiner.Next(
      generator.domain(), form, random, limit, [&](const Case& other) { return now.pace.Cost(other); },
      in_corner ? 1 : static_cast<int>(std::min<double>(affordable, kMostCandidates)));
  if (!c) return c;
  random.Chance(0.7) ? DrawRevealingValues(*c, random) : DrawValues(*c, random);
  if (!c->before.empty()) DrawEarlierCall(*c, random);
  if (in_corner) DrawCorner(*c, random);
  return generator.Complete(std::move(*c), random);
}

}  // namespace attnfuzz
