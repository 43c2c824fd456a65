#include "search/pairing.h"

#include <algorithm>

namespace attnfuzz {
namespace {

constexpr double kShare = 0.01;         // For each invariant that is not promised.
constexpr double kPromisedShare = 0.1;  // For the failures of one that is, and for its fresh workers.
constexpr double kLargestPart = 0.1;
constexpr double kSteeredShare = 0.25;
constexpr double kSharpenedForPromise = 0.25, kSharpenedOtherwise = 0.005;  // Such a case is of little other use.
// Starting a worker costs more as the job grows, and what it can show is most likely to show early.
constexpr double kFreshWorkersToDouble = 50;
constexpr double kCompilesBeforeReshaping = 20;

bool NeedsFreshWorker(InvariantId id, const Case& c) { return id == kRepeat && !c.before.empty(); }

}  // namespace

Invariants Pairing::Choose(const Case& c, const Kernel& kernel, double effort) const {
  const double work = Work(c);
  Invariants chosen;
  for (const Invariant& invariant : kInvariants) {
    const InvariantId id = invariant.id;
    const bool is_promised = kernel.invariants()[id];
    const double allowed = (is_promised ? kPromisedShare : kShare) * effort;
    // A short run on a kernel that compiles has no time for the shapes of relatives.
    const bool is_early = invariant.reshapes && effort < kCompilesBeforeReshaping * kernel.CompileOverhead();
    const bool is_sharp = c.values == Values::kMirrored && !(invariant.reshapes && kernel.compiles());
    // One large case must not use up the share for long.
    const bool fits = (is_sharp || on_pairs_[id] + kernel.CallOverhead() <= allowed) && work <= kLargestPart * allowed;
    chosen[id] = is_promised ? on_failures_[id] <= allowed : fits && !is_early;
    if (NeedsFreshWorker(id, c) && on_fresh_workers_ + kernel.RestartOverhead(false) > allowed) chosen.reset(id);
  }
  return chosen;
}

std::string Pairing::Steering(const PairTallies& tallies, Random& random) {
  const auto is_open = [](const PairTally& tally) { return tally.promised && tally.differ == 0; };
  const auto* fewest = std::ranges::min_element(
      tallies, {}, [&](const PairTally& tally) { return std::pair(!is_open(tally), tally.pairs); });
  return is_open(*fewest) && random.Chance(kSteeredShare) ? kInvariants[fewest - tallies.data()].suits : "";
}

void Pairing::Sharpen(Case& c, bool tests_promise, const Domain& domain, Random& random) {
  if (c.dtype == DType::kF32 || !random.Chance(tests_promise ? kSharpenedForPromise : kSharpenedOtherwise)) return;
  Case sharper = c;
  sharper.scores = Scores::kNormal;
  sharper.values = Values::kMirrored;
  sharper.value_gain = sharper.score_gain = sharper.dout_gain = 0;
  Normalize(sharper);
  if (domain.Contains(sharper)) c = std::move(sharper);
}

void Pairing::Spend(const Case& c, const Result& result, double effort) {
  if (result.invariant) on_failures_[*result.invariant] += effort;
  for (const Invariant& invariant : kInvariants) {
    const double spent = result.pairs ? result.pairs->efforts[invariant.id] : 0;
    if (spent > 0 && NeedsFreshWorker(invariant.id, c)) {
      on_fresh_workers_ += spent * (1 + static_cast<double>(fresh_workers_++) / kFreshWorkersToDouble);
    } else {
      on_pairs_[invariant.id] += spent;
    }
  }
}

}  // namespace attnfuzz
