#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/words.h"
#include "harness/entry.h"
#include "harness/interrupt.h"
#include "history/bench/bench.h"
#include "history/bisect/criterion.h"
#include "history/drift/compare.h"

namespace attnfuzz {
namespace {

void Replay(const std::vector<Case>& cases, const Domain& slice, Kernel& kernel, RunWriter& run) {
  for (const Case& c : cases) {
    if (!slice.Contains(c)) continue;
    if (!c.before.empty()) kernel.Restart();
    const auto result = kernel.settings().only.Contains(c)
                            ? Trial(c).Run(kernel, {.patience = Patience::kLong}, kernel.invariants())
                            : std::nullopt;
    result ? run.AddPinned(0, c, OutcomeOf(*result)) : run.AddSkipped(0);
    run.FlushIfDue();
  }
}

Snapshot SnapshotOf(const Database& database, RunWriter& run) {
  run.Flush();
  const std::vector<Entry> entries = LoadEntries(database);
  return SnapshotReader(database).Read(*std::ranges::find(entries, run.entry_id(0), &Entry::id));
}

void Narrow(Snapshot& snapshot, const Domain& slice) {
  std::erase_if(snapshot.samples, [&](const auto& item) { return !slice.Contains(*item.second.c); });
}

bool Passed(const Sample& sample) { return sample.outcome && sample.outcome->verdict == Verdict::kPass; }

int64_t CountPassed(const Snapshot& snapshot) {
  return std::ranges::count_if(snapshot.samples, [](const auto& item) { return Passed(item.second); });
}

// Whether a new worker gives other bits, as under an autotuner. Tiles show most in f32, and over many keys.
bool IsUnsteady(Kernel& kernel, const Snapshot& snapshot) {
  constexpr int kStarts = 4;
  const auto telling = std::ranges::max_element(snapshot.samples, {}, [](const auto& item) {
    const Sample& sample = item.second;
    return std::tuple(Passed(sample), sample.c->dtype == DType::kF32, sample.c->kv_len);
  });
  Trial trial(*telling->second.c);
  for (int start = 0; start < kStarts; ++start) {
    kernel.Restart();
    if (trial.Run(kernel, {.patience = Patience::kLong}).value().output_hash !=
        telling->second.outcome.value().output_hash)
      return true;
  }
  return false;
}

// A new failure comes first, then accuracy. Among equals, the larger change does.
bool MattersMore(const Change& a, const Change& b) {
  const auto rank = [](const Change& c) {
    return std::tuple(c.metric == "verdict", c.metric.ends_with("rms"), c.factor, c.slice);
  };
  return rank(a) > rank(b);
}

class Drifts : public Criterion {
 public:
  Drifts(std::vector<Case> cases, std::string metric, double threshold)
      : cases_(std::move(cases)), metric_(std::move(metric)), threshold_(threshold) {}

  Assessment Assess(Place place, Kernel& kernel, const Database& database, RunWriter& run) override {
    // Timing keeps every case, since a time depends on what runs around it.
    if (!timed()) Replay(cases_, slice_, kernel, run);
    if (timed() && Bench({&kernel}, cases_, {}, database, run).interrupted) throw Interrupted();
    Snapshot snapshot = SnapshotOf(database, run);
    Narrow(snapshot, slice_);
    if (place == Place::kBadEnd) return ChooseChange(snapshot);
    if (place == Place::kBetween) return AssessStep(snapshot);
    good_ = std::move(snapshot);
    const int64_t passed = CountPassed(good_);
    if (passed == 0) return {Assessment::kSkip, "it passes none of the cases; name others with --cases"};
    unsteady_ = !timed() && IsUnsteady(kernel, good_);
    return {Assessment::kGood,
            fmt::format("the baseline for {} (cases that pass: {}){}", timed() ? "time" : "error", passed,
                        unsteady_ ? "; its bits differ from start to start, so small changes count as noise" : "")};
  }

  std::string Advice() const override {
    return "`attnfuzz drift` shows the size of a change: lower --threshold, or name its cases with --cases";
  }

 private:
  bool timed() const { return metric_ == "time"; }

  // The changes for the worse in the metric sought, the one that matters most first.
  std::vector<Change> Worse(const Snapshot& snapshot) const {
    std::vector<Change> changes =
        Compare(good_, snapshot, {.error = !timed(), .time = timed(), .unsteady = unsteady_}).changes;
    std::erase_if(changes, [&](const Change& change) {
      return !change.worse || (!metric_.empty() && change.metric != metric_) || (!to_.empty() && change.to != to_);
    });
    for (Change& change : changes) {  // Compare takes what is left of a narrowed snapshot for all cases.
      if (!slice_text_.empty()) change.slice = Trim(slice_text_ + " " + change.slice);
    }
    std::ranges::sort(changes, MattersMore);
    return changes;
  }

  Assessment Within(const std::vector<Change>& worse) const {
    if (!worse.empty()) return {Assessment::kGood, "within the threshold: " + ChangeText(worse.front())};
    return {Assessment::kGood, fmt::format("no worse in {}", metric_.empty() ? "error" : metric_)};
  }

  Assessment ChooseChange(const Snapshot& bad) {
    std::vector<Change> worse = Worse(bad);
    const auto alerts = [&](const Change& change) { return change.Alerts(threshold_); };
    const auto chosen = std::ranges::find_if(worse, alerts);
    if (chosen == worse.end()) return Within(worse);
    std::string detail = ChangeText(*chosen);
    if (const int64_t count = std::ranges::count_if(worse, alerts); count > 1)
      detail += fmt::format(" (one of {} changes; --metric and --only choose another)", count);
    metric_ = chosen->metric;
    to_ = chosen->to;
    slice_text_ = chosen->slice;
    slice_ = Domain::Parse(chosen->slice);
    // Times are noisy, so a step is judged by the end that it is nearer to.
    if (timed()) threshold_ = std::sqrt(chosen->factor) - 1;
    Narrow(good_, slice_);
    return {Assessment::kBad, detail};
  }

  Assessment AssessStep(const Snapshot& snapshot) const {
    const std::vector<Change> worse = Worse(snapshot);
    const bool alerts = !worse.empty() && worse.front().Alerts(threshold_);
    // Figures say little where another fault has broken most of the slice.
    if (2 * CountPassed(snapshot) < CountPassed(good_) && !(alerts && metric_ == "verdict"))
      return {Assessment::kSkip, "most cases of the slice do not pass, for another reason"};
    return alerts ? Assessment{Assessment::kBad, ChangeText(worse.front())} : Within(worse);
  }

  std::vector<Case> cases_;
  std::string metric_, to_, slice_text_;
  double threshold_;
  bool unsteady_ = false;
  Domain slice_;
  Snapshot good_;
};

}  // namespace

std::unique_ptr<Criterion> DriftCriterion(std::vector<Case> cases, std::string metric, double threshold) {
  return std::make_unique<Drifts>(std::move(cases), std::move(metric), threshold);
}

}  // namespace attnfuzz
