#include "triage/rerunner.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <csignal>
#include <utility>

#include "cases/recipe/case_text.h"
#include "cases/recipe/footprint.h"
#include "triage/causes.h"

namespace attnfuzz {
namespace {

constexpr int64_t kReruns = 40, kSteadyReruns = 6;
constexpr int64_t kRepeatTries = 8;
constexpr double kConfirmEffort = 1.5e11;

// The case after one call that is like it, but far shorter or longer in one way.
std::vector<Case> AfterOtherSizes(const Case& c) {
  std::vector<Case> cases;
  for (const char* name : {"kv_len", "q_len", "batch"}) {
    const Field& field = GetField(name);
    for (const double size : {1.0, 4 * field.get(c) + 128}) {
      Case later = c;
      later.before = {c};
      Steer(later.before[0], field, size);
      Normalize(later);
      if (IsRunnable(later)) cases.push_back(later);
    }
  }
  return cases;
}

}  // namespace

bool IsDoubtful(const Result& result) { return result.verdict == Verdict::kHang || result.signal == SIGKILL; }

Rerunner::Rerunner(Kernel& kernel, const KnownFindings& known, Reading reading, const Result& failure,
                   double max_effort, std::function<bool()> out_of_time)
    : kernel_(kernel),
      known_(known),
      reading_(reading),
      failure_(failure),
      gradient_(failure.FailedGradient()),
      max_effort_(max_effort),
      first_overhead_(kernel.overhead()),
      out_of_time_(std::move(out_of_time)) {}

std::optional<Result> Rerunner::RunOnce(const Case& c, Patience patience) {
  Trial trial(c);
  work_ += trial.work();
  std::optional<Result> own = trial.Run(kernel_, {.patience = patience}, Only(failure_.invariant));
  // Other gradients may have other faults. The forward pass is still judged, and a failure there takes this one's
  // place.
  const OutputSet judged = gradient_ ? OutputSet().set(*gradient_) : OutputSet();
  if (own && (own->failed & kEveryGradient & ~judged).any()) own = trial.WithGradients(*own, judged, kernel_);
  const Verdict verdict = own ? own->verdict : Verdict::kRefused;
  // Bits can agree where the budget decides nothing.
  verdicts_[CaseId(c)] = failure_.invariant && verdict == Verdict::kUndecided ? Verdict::kPass : verdict;
  if (!own || own->verdict < Verdict::kRefused || known_.Covering(trial, kernel_, *own) != nullptr) return std::nullopt;
  Result result = Rejudge(trial, kernel_, *own, reading_).result;
  // Only long rows of noise have a budget of their own, so a smaller case shows such a fault in an element.
  const bool sharper = failure_.IsBeyondBudget() && result.verdict == Verdict::kOverBudget;
  if (result.verdict != failure_.verdict && !sharper) return std::nullopt;
  // The text of a hang holds only its time, and that of a crash may hold anything after the signal.
  const auto cause = [](const Result& r) {
    if (r.invariant) return std::string();
    // Where, not how. A misplaced token shows in its scale alone if the codes happen to be equal.
    if (r.verdict == Verdict::kMemory)
      return boost::replace_first_copy(Signature(r.message.substr(0, r.message.find(':'))), "descale", "cache");
    return Signature(r.verdict == Verdict::kCrash ? r.message.substr(0, r.message.find(" after")) : r.message);
  };
  // Which output shows unwritten first depends on the sizes.
  if (cause(result) != cause(failure_) && !(result.is_unwritten && failure_.is_unwritten)) return std::nullopt;
  if (result.FailedGradient() && !failure_.FailedGradient()) return std::nullopt;
  if (patience == Patience::kLong) trial.Confirm(kernel_, *own);
  return result;
}

// Two calls whose bits are left to chance agree the more often, the smaller they are.
int64_t Rerunner::Tries(const Case& c) const {
  return failure_.invariant == kRepeat && c.before.empty() ? std::max(tries_, kRepeatTries) : tries_;
}

std::optional<Result> Rerunner::Run(const Case& c, Patience patience) {
  std::optional<Result> result;
  for (int64_t n = 0; !result && n < Tries(c); ++n) result = RunOnce(c, patience);
  return result;
}

bool Rerunner::FailsFresh(const Case& c) {
  kernel_.Restart();
  const std::optional<Result> result = Run(c, Patience::kLong);
  if (result) {
    failure_ = *result;
    confirmed_ = c;
  }
  return result.has_value();
}

std::optional<Case> Rerunner::Confirm(const Case& c, const std::vector<Case>& history) {
  if (IsDoubtful(failure_)) return confirmed_ = c;
  const auto affordable = [&] { return effort() < kConfirmEffort && !out_of_time_(); };
  const bool at_once = FailsFresh(c);
  if (at_once && failure_.verdict == Verdict::kCrash) return c;

  int64_t reruns = 0, recurred = 0;
  for (; reruns < kReruns && affordable() && !(at_once && recurred == reruns && reruns >= kSteadyReruns); ++reruns) {
    if (const std::optional<Result> result = RunOnce(c, Patience::kLong)) {
      ++recurred;
      failure_ = *result;
    }
  }
  reruns_ = reruns + 1;
  if (at_once && recurred == 0) restart_ = reruns > 0;  // Only a worker's first call fails.
  if (recurred > 0 && recurred < reruns) tries_ = std::clamp<int64_t>(5 * reruns / recurred, 8, 2 * kReruns);
  if (!at_once && recurred == reruns && recurred > 0) {  // The case leaves behind what makes it fail.
    Case twice = c;
    twice.before.push_back(c);
    Normalize(twice);
    if (FailsFresh(twice)) return twice;
    tries_ = 2;
  }
  if (at_once || recurred > 0) return c;

  // What a kernel tuned for good may stem from a call older than any history, but one of another size will do.
  for (const Case& later : failure_.invariant == kRepeat ? AfterOtherSizes(c) : std::vector<Case>())
    if (affordable() && FailsFresh(later)) return later;

  for (size_t count = 1; !history.empty() && affordable(); count *= 16) {
    Case later = c;
    later.before.clear();
    for (auto earlier = history.end() - std::min(count, history.size()); earlier != history.end(); ++earlier) {
      later.before.insert(later.before.end(), earlier->before.begin(), earlier->before.end());
      later.before.push_back(*earlier);
    }
    later.before.insert(later.before.end(), c.before.begin(), c.before.end());
    Normalize(later);
    if (FailsFresh(later)) return later;
    if (count >= history.size()) break;
  }
  return std::nullopt;
}

ShrinkProblem Rerunner::Problem(std::function<bool(const Case&)> allowed, double share) {
  const double limit = effort() + share * max_effort_;
  const auto fails = [this](const Case& c) {
    if (restart_ || (failure_.invariant == kRepeat && !c.before.empty())) kernel_.Restart();
    return Run(c, failure_.verdict == Verdict::kHang ? Patience::kShort : Patience::kUsual).has_value();
  };
  return {std::move(allowed),
          fails,
          [this, limit] { return effort() > limit || out_of_time_(); },
          kernel_.settings().params,
          kernel_.compiles(),
          [this](const Case& c) { return verdicts_.at(CaseId(c)); },
          failure_.invariant ? WithOtherNoise : WithRevealingValues};
}

bool Rerunner::Recurs(const Case& c) {
  if (!c.before.empty() || failure_.IsCrashOrHang()) return false;
  for (int n = 0; n < kSteadyReruns; ++n) {
    if (!RunOnce(c, Patience::kUsual)) return false;
  }
  return true;
}

std::optional<Shrunk> Rerunner::TryShrink(const Case& c, const std::function<bool(const Case&)>& allowed) {
  const Shrunk shrunk = Minimize(c, Problem(allowed, 1));
  return shrunk.c == confirmed_ || FailsFresh(shrunk.c) ? std::optional(shrunk) : std::nullopt;
}

Shrunk Rerunner::Shrink(const Case& c, const std::function<bool(const Case&)>& allowed) {
  // Restarting Python for every candidate takes seconds, so that is tried only if the quick way misleads.
  restart_ |= !c.before.empty() && !kernel_.target().python;
  std::optional<Shrunk> shrunk = TryShrink(c, allowed);
  if (!shrunk && !std::exchange(restart_, true)) shrunk = TryShrink(c, allowed);
  return shrunk.value_or(Shrunk{c, false});
}

void Rerunner::CountRecurrences(Finding& finding) {
  for (; Tries(finding.c) > 1 && finding.reruns < 100 && !out_of_time_(); ++finding.reruns)
    finding.recurred += RunOnce(finding.c, Patience::kUsual).has_value();
  finding.recurred = std::max<int64_t>(finding.recurred, finding.reruns > 0);
  if (tries_ == 1 && finding.recurred == finding.reruns) finding.recurred = finding.reruns = 0;
}

}  // namespace attnfuzz
