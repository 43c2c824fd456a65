#include "triage/triage.h"

#include <algorithm>
#include <utility>

#include "cases/recipe/case_text.h"
#include "cases/recipe/footprint.h"
#include "cases/values/patterns.h"
#include "harness/entry.h"
#include "harness/interrupt.h"
#include "triage/causes.h"
#include "triage/error_map.h"
#include "triage/needs.h"
#include "triage/regions.h"

namespace attnfuzz {
namespace {

constexpr int kMaxRounds = 3;
constexpr size_t kHistory = 256, kMaxWaiting = 16, kMaxRegions = 32;
constexpr double kFailureShare = 0.05;  // Of all effort, for the failures of one finding.
constexpr double kWasteShare = 0.3;     // Likewise for shrinking failures that turn out to be known.

// One rule broken, or one message, is one cause wherever it shows.
bool HasNoRegion(const Finding& finding) {
  return finding.kind == Verdict::kEmptyRow || finding.kind == Verdict::kNanHidden || finding.invariant ||
         GoesByMessage(finding.kind, finding.detail) || IsUnwrittenGradient(finding);
}

// A call that did not return has no scores to go by.
bool IsCornerFailure(const Case& c, const Result& failure) {
  return IsCorner(c, failure.outputs.empty() ? ScoreBound(c) : failure.max_score);
}

bool HasFits(const Finding& finding) { return !finding.fits.empty() && !finding.known; }

bool IsNoNews(const Finding& failure, const Finding& listed) {
  return listed.kind == failure.kind && listed.invariant == failure.invariant && !listed.known &&
         (failure.corner || !listed.corner);
}

bool IsUnconfirmed(const Finding& finding) { return finding.reruns > 0 && finding.recurred == 0; }

bool IsFromDevice(const Finding& finding) {
  const std::vector<std::string> device = Settings::ParseStored(finding.settings)["device"];
  return !device.empty() && device.back() != "cpu";
}

}  // namespace

Triage::Triage(Kernel& kernel, std::string code, TriageOptions options)
    : kernel_(kernel), options_(std::move(options)), code_(std::move(code)), explainer_(kernel, code_) {}

std::vector<Finding> Triage::Findings() const {
  std::vector<Finding> findings;
  for (const Cause& cause : causes_) findings.push_back(cause.finding);
  if (pending_) findings.push_back(*pending_);
  for (const auto& [failure, pinned] : waiting_) {
    if (std::ranges::none_of(findings, std::bind_front(IsNoNews, std::cref(failure)))) findings.push_back(failure);
  }
  return findings;
}

void Triage::Remember(const Case& c, double effort) {
  effort_ += effort;
  history_.push_back(c);
  if (history_.size() > kHistory + 1) history_.pop_front();
}

Triage::Cause* Triage::Explaining(const Case& c, const Result& result) {
  std::vector<Case> views = Views(c, kernel_.descriptor().domain);
  if (result.IsCrashOrHang()) views.insert(views.end(), c.before.begin(), c.before.end());  // Any call may be the one.
  for (const bool same_kind : {true, false}) {
    for (Cause& cause : causes_) {
      const Finding& finding = cause.finding;
      const auto is_alike = [&](Verdict kind) { return IsAlike(kind, finding.invariant, finding.detail, result); };
      if (same_kind && finding.kind != result.verdict) continue;
      if (!is_alike(finding.kind) && std::ranges::none_of(cause.kinds, is_alike)) continue;
      if (!finding.fits.empty() || finding.known || IsUnconfirmed(finding)) continue;
      if (finding.corner && !IsCornerFailure(c, result)) continue;
      if (finding.spoils.any() && !finding.spoils[result.FailedGradient().value()]) continue;
      const auto contains = [&](const Domain& region) { return HoldsAny(region, views); };
      if (HasNoRegion(finding) || std::ranges::any_of(cause.regions, contains)) return &cause;
      if (IsLossOfPrecision(finding) && IsSlight(c, result)) return &cause;
    }
  }
  return nullptr;
}

bool Triage::Knows(Trial& trial, const Result& result) {
  return options_.known.Covering(trial, kernel_, result) != nullptr || Explaining(trial.c(), result) != nullptr;
}

// What an entry of --known does not cover must not go by its id.
void Triage::SetId(Finding& finding) const {
  finding.id = FindingId(finding, options_.id_name);
  while (options_.known.Lists(finding.id)) finding.id = ShortId(finding.id);
}

void Triage::Extend(Cause& cause, const Case& c, const Result& result) const {
  Finding& finding = cause.finding;
  finding.error = std::max(finding.error, result.error.total);
  if (cause.reach.Contains(c) || HoldsAny(cause.reach, Views(c, kernel_.descriptor().domain))) return;
  SetReach(finding, Widened(cause.reach, c));
  cause.reach = Domain::Parse(finding.reach);
}

void Triage::Count(Cause& cause, const Trial& trial, const Result& result, bool pinned) {
  ++cause.finding.count;
  cause.finding.corner &= !pinned;
  if (!cause.finding.known) Extend(cause, trial.c(), result);
  if (result.invariant) return;  // Its cases still show other faults, so the search need not keep away from them.
  const bool hung = result.verdict == Verdict::kHang;
  cause.effort += trial.work() + (result.IsCrashOrHang() ? kernel_.RestartOverhead(hung) : kernel_.CallOverhead());
}

// The entry has explained these failures already, so the simplest one stands for them unshrunk.
void Triage::CountKnown(const KnownEntry& entry, const Trial& trial, const Result& result, bool pinned) {
  const auto cause = std::ranges::find(causes_, entry.id, [](const Cause& other) { return other.finding.id; });
  if (cause != causes_.end()) {
    Count(*cause, trial, result, pinned);
    if (cause->finding.minimal || Work(trial.c()) > Work(cause->finding.c) / 2) return;
  }
  Finding finding = Unshrunk(trial.c(), result, pinned);
  finding.id = entry.id;
  finding.known = entry.reason;
  finding.error = entry.error;
  finding.spoils = entry.gradients;
  if (!entry.fits.empty()) finding.fits = {entry.fits};
  SetReach(finding, finding.region = entry.region.Text());
  if (cause == causes_.end()) return void(Add(std::move(finding)));
  finding.count = cause->finding.count;
  cause->finding = std::move(finding);
}

// A failure that passes under the present reading counts under the first fitting finding that covers it alone.
void Triage::CountFitting(Trial& trial, const Result& own, bool pinned) {
  const auto has_fits = [](const Cause& cause) { return HasFits(cause.finding); };
  const auto fitting = [&](const Cause& cause) {
    return has_fits(cause) &&
           !IsFailure(Rejudge(trial, kernel_, own, Reading::FromNames(cause.finding.fits.front())).result.verdict);
  };
  auto cause = std::ranges::count_if(causes_, has_fits) > 1 ? std::ranges::find_if(causes_, fitting) : causes_.end();
  if (cause == causes_.end()) cause = std::ranges::find_if(causes_, has_fits);
  if (!cause->finding.corner || IsCornerFailure(trial.c(), own)) return Count(*cause, trial, own, pinned);
  // It was first met in a corner, but needs none.
  const int64_t count = cause->finding.count;
  causes_.erase(cause);
  UpdateReading();
  Report(trial, own, pinned);
  if (!causes_.empty()) causes_.back().finding.count += count;
}

void Triage::UpdateReading() {
  reading_ = {};
  for (const Cause& cause : causes_) {
    if (HasFits(cause.finding)) reading_ = reading_ | Reading::FromNames(cause.finding.fits.front());
  }
}

// A failure that the present reading does not cover may still tell two tied readings apart.
bool Triage::SwitchReading(Trial& trial, const Result& result) {
  for (Cause& cause : causes_) {
    if (cause.finding.known || cause.finding.corner) continue;
    auto remaining = cause.finding.fits;
    std::erase_if(remaining, [&](const auto& names) {
      return IsFailure(Rejudge(trial, kernel_, result, Reading::FromNames(names)).result.verdict);
    });
    if (remaining.empty()) continue;
    cause.finding.fits = remaining;
    Count(cause, trial, result, false);
    SetId(cause.finding);
    UpdateReading();
    options_.changed();
    return true;
  }
  return false;
}

void Triage::Report(Trial& trial, const Result& failure, bool pinned) {
  if (failure.culprit) {
    Trial related(*failure.culprit);
    Result own = failure;
    own.culprit.reset();
    Remember(related.c(), 0);
    return Report(related, own, pinned);
  }
  if (const KnownEntry* entry = options_.known.Covering(trial, kernel_, failure))
    return CountKnown(*entry, trial, failure, pinned);
  const Result own = options_.known.WithoutCovered(trial, kernel_, failure);
  if (own.reruns > 0) {  // It does not depend on its case, so there is nothing to shrink.
    pending_ = Unshrunk(trial.c(), own, true);
    pending_->recurred = own.recurred;
    SetReach(*pending_, "");
    return KeepUnexplained({"flaky"}, own.reruns);
  }
  const Result result = Rejudge(trial, kernel_, own, reading_).result;
  if (result.verdict < Verdict::kRefused) return CountFitting(trial, own, pinned);
  if (Cause* cause = Explaining(trial.c(), result)) return Count(*cause, trial, result, pinned);
  if (result.IsBeyondBudget() && SwitchReading(trial, own)) return;
  trial.Confirm(kernel_, own);
  if (wasted_ <= kWasteShare * effort_) {
    return Investigate(trial.c(), result, pinned, {history_.begin(), history_.end() - !history_.empty()});
  }
  // A finding that was cut short has no reliable region. Until there is effort to spare, its kind stands for one.
  for (Cause& cause : causes_) {
    const Finding& finding = cause.finding;
    if (!finding.minimal && !finding.corner && !finding.known && finding.kind == result.verdict &&
        finding.invariant == result.invariant)
      return Count(cause, trial, result, pinned);
  }
  Postpone(trial.c(), result, pinned);
}

// The cheapest failures wait their turn, and one of each kind. The rest are most likely more of the latest cause.
void Triage::Postpone(const Case& c, const Result& failure, bool pinned) {
  const size_t listed = Findings().size();
  waiting_.emplace_back(Unshrunk(c, failure, pinned), pinned);
  if (Findings().size() > listed) options_.changed();
  if (waiting_.size() <= kMaxWaiting) return;
  waiting_.erase(std::ranges::max_element(waiting_, {}, [&](const auto& entry) {
    const auto covers = [&](const auto& other) { return &other != &entry && IsNoNews(entry.first, other.first); };
    return std::pair(std::ranges::any_of(waiting_, covers), Work(entry.first.c));
  }));
  if (!causes_.empty()) ++causes_.back().finding.count;
}

void Triage::Finish() {
  while (!waiting_.empty() && !options_.out_of_time()) {
    const auto [failure, pinned] = waiting_.back();
    waiting_.pop_back();
    wasted_ = 0;
    Trial trial(failure.c);
    if (const auto result = trial.Run(kernel_, {}, Only(failure.invariant)); result && IsFailure(result->verdict)) {
      Report(trial, *result, pinned);
    } else if (std::ranges::none_of(Findings(), std::bind_front(IsNoNews, std::cref(failure)))) {
      pending_ = failure;
      KeepUnexplained({"flaky"}, 1);
    }
  }
}

Finding Triage::Unshrunk(const Case& c, const Result& failure, bool pinned) const {
  Finding finding = explainer_.Describe(c, failure, reading_);
  finding.minimal = false;
  finding.corner = !pinned && IsCornerFailure(c, failure);
  finding.id = ShortId(options_.id_name + "\n" + CaseLine(c));
  SetReach(finding, RegionAround(c));
  return finding;
}

void Triage::Announce(const Case& c, const Result& failure, bool pinned) {
  pending_ = Unshrunk(c, failure, pinned);
  options_.changed();
}

void Triage::KeepUnexplained(std::vector<std::string> features, int64_t reruns) {
  Finding finding = *std::exchange(pending_, std::nullopt);
  finding.features = std::move(features);
  finding.reruns = reruns;
  SetId(finding);
  Add(std::move(finding));
}

void Triage::Investigate(Case c, const Result& failure, bool pinned, const std::vector<Case>& history) {
  const auto out_of_time = [this, end = Now() + options_.max_seconds] { return options_.out_of_time() || Now() > end; };
  Rerunner rerunner(kernel_, options_.known, reading_, failure, options_.max_effort, out_of_time);
  const CaseFilter valid = explainer_.StandIns(c),
                   known = [&](const Case& other) { return Explaining(other, failure) != nullptr; };
  // A failure outside the corners must not shrink into one, where it would be a mere warning.
  bool ordinary = !IsCornerFailure(c, failure);
  const CaseFilter allowed = [&](const Case& other) {
    // A simpler case may be far larger, as one without its groups is.
    return valid(other) && IsRunnable(other) && !(ordinary && IsCorner(other, 0)) && !known(other);
  };
  Announce(c, failure, pinned);

  std::optional<Shrunk> shrunk;
  if (options_.max_effort > 0 && rerunner.Recurs(c)) shrunk = rerunner.TryShrink(c, allowed);
  if (!shrunk) {
    const std::optional<Case> confirmed = rerunner.Confirm(c, history);
    if (!confirmed) {
      wasted_ += rerunner.effort();
      return KeepUnexplained({"flaky"}, rerunner.reruns());
    }
    Announce(c = *confirmed, failure, pinned);
    ordinary = !IsCornerFailure(c, failure);  // It may have gained earlier calls.
    if (options_.max_effort == 0)
      return KeepUnexplained({}, 0);  // With nothing to tell causes apart by, each kind is one.
    shrunk = rerunner.Shrink(c, allowed);
  }

  // If the first case lacks what the small one needs, shrinking has slid to another fault. Then go back for this one,
  // and list it first.
  for (int round = 1;; ++round) {
    const bool has_region = AddShrunk(rerunner, c, *shrunk, valid, pinned || ordinary);
    const bool has_slid = has_region && round < kMaxRounds && !known(c) && !out_of_time();
    if (has_slid) --causes_.back().finding.count;  // The failure counts once, under its own fault.
    if (round > 1 && causes_.size() >= static_cast<size_t>(round))
      std::rotate(causes_.end() - round, causes_.end() - 1, causes_.end());
    if (!has_slid) break;
    shrunk = rerunner.Shrink(c, allowed);
  }
  Cause* cause = Explaining(c, failure);
  Extend(cause != nullptr ? *cause : causes_.back(), c, failure);
  effort_ += rerunner.effort();
}

bool Triage::AddShrunk(Rerunner& rerunner, const Case& first, const Shrunk& shrunk, const CaseFilter& valid,
                       bool pinned) {
  const auto known = [&](const Case& other) { return Explaining(other, rerunner.failure()) != nullptr; };
  auto [finding, plainer] = explainer_.Explain(rerunner, shrunk, reading_, valid, known);
  finding.corner &= !pinned;
  if (!finding.fits.empty() && finding.kind != Verdict::kOverBudget && plainer) {
    // A convention shows more plainly in a wrong value than in the empty rows that it leads to.
    Trial trial(*plainer);
    const Result own = trial.WithGradients(trial.Run(kernel_).value(), finding.spoils, kernel_);
    const Result result = Rejudge(trial, kernel_, own, reading_).result;
    if (result.verdict == Verdict::kOverBudget) {
      Investigate(*plainer, result, pinned, {});
      return false;
    }
  }
  if (!finding.fits.empty() && reading_) {  // Once shrunk, it may fit one of an earlier finding's tied readings.
    Trial trial(shrunk.c);
    const Result own = trial.Run(kernel_).value();
    const std::optional<Finding> announced = std::exchange(pending_, std::nullopt);
    if (Rejudge(trial, kernel_, own, reading_).result.IsBeyondBudget() && SwitchReading(trial, own)) return false;
    pending_ = announced;
  }
  SetId(finding);
  options_.ask_others(finding);
  if (Trial trial(first); rerunner.failure().message.empty())
    finding.error_map = ErrorMap(trial, kernel_, trial.Run(kernel_).value(), GradientOf(finding.detail));
  const bool has_region = finding.fits.empty() && !HasNoRegion(finding) && shrunk.minimal;
  pending_.reset();
  const bool is_new = Add(std::move(finding));
  if (!is_new || !shrunk.minimal) wasted_ += rerunner.effort();
  return is_new && has_region;
}

// Returns whether it is a new cause.
bool Triage::Add(Finding finding) {
  Cause cause{std::move(finding)};
  if (cause.finding.minimal || !cause.finding.region.empty())
    cause.regions.push_back(Domain::Parse(cause.finding.region));
  bool is_new = true;
  for (auto other = causes_.begin(); other != causes_.end();) {
    std::vector<Finding> joined = {other->finding};
    JoinFinding(joined, cause.finding);
    if (joined.size() > 1) {
      ++other;
      continue;
    }
    is_new = false;
    cause.kinds.insert({cause.finding.kind, other->finding.kind});
    cause.kinds.merge(other->kinds);
    cause.finding = joined.front();
    cause.effort += other->effort;
    cause.regions.insert(cause.regions.end(), other->regions.begin(), other->regions.end());
    other = causes_.erase(other);
  }
  cause.regions.resize(std::min(cause.regions.size(), kMaxRegions));
  cause.reach = Domain::Parse(cause.finding.reach);
  if (cause.finding.fits.empty()) cause.outside = Outside(Domain::Parse(cause.finding.region));
  causes_.push_back(std::move(cause));
  UpdateReading();
  options_.changed();
  return is_new;
}

void Triage::ReportUnshrunk(Trial& trial, const Result& result) {
  trial.Confirm(kernel_, result);
  Finding finding = explainer_.Describe(result.CaseOf(trial.c()), result, reading_);
  finding.id = IdText(CaseId(trial.c()));
  finding.minimal = false;
  explainer_.AddFits(finding, reading_, [](const Case&) { return false; });
  options_.ask_others(finding);
  causes_.push_back({std::move(finding)});
  options_.changed();
}

bool Triage::Adopt(Finding finding, Trial& trial, const Result& failure, int64_t count) {
  const std::optional<OutputId> gradient = GradientOf(finding.detail);
  const Result own = trial.WithGradients(failure, gradient ? OutputSet().set(*gradient) : OutputSet(), kernel_);
  const KnownEntry* entry = options_.known.Covering(trial, kernel_, own);
  if (entry != nullptr ? entry->id != finding.id : options_.known.Lists(finding.id)) return false;
  const Result result = finding.fits.empty() && entry == nullptr ? Rejudge(trial, kernel_, own, reading_).result : own;
  if (!IsAlike(finding, result)) return false;
  if (!finding.fits.empty()) {
    const Reading reading = Reading::FromNames(finding.fits.front());
    if (Rejudge(trial, kernel_, own, reading_ | reading).result.IsBeyondBudget()) return false;
    const Reading rest = reading_ | Reading{0, reading.conventions};
    if (reading.allow && SizeAgainst(trial, kernel_, own, rest, reading.allow) == ErrorSize::kLarger) return false;
  }
  trial.Confirm(kernel_, own);
  if (entry != nullptr) {
    finding.known = entry->reason;
    finding.error = entry->error;
    SetReach(finding, entry->region.Text());
  } else {  // What was seen of other code says nothing of this.
    finding.error = std::max(finding.code == code_ ? finding.error : 0, own.error.total);
    SetReach(finding, finding.code == code_ ? finding.reach : finding.region);
  }
  finding.ratio = OutcomeOf(result).figures.ratio;
  finding.detail = result.Detail();
  finding.kernel = kernel_.name();
  // What an interpreter shows of a finding from a GPU must not let an interpreter fix it.
  if (kernel_.descriptor().interpreter.empty() || !IsFromDevice(finding))
    finding.settings = kernel_.settings().Stored();
  finding.code = code_;
  finding.count = count;
  finding.fixed = false;
  finding.corner = IsCorner(finding.c, explainer_.MaxScore(finding.c));  // A replay may have stored it as none.
  Add(std::move(finding));
  return true;
}

const std::string& Triage::Steering() {
  bool changed = false;
  for (Cause& cause : causes_) {
    const bool avoided = !cause.outside.empty() && cause.effort > kFailureShare * effort_;
    changed |= std::exchange(cause.avoided, avoided) != avoided;
  }
  if (changed || causes_.empty()) steering_.clear();
  for (const Cause& cause : causes_) {
    if (changed && cause.avoided) steering_ += cause.outside + " ";
  }
  return steering_;
}

bool Triage::Avoids(const Case& c) const {
  return std::ranges::any_of(causes_, [&](const Cause& cause) {
    return cause.effort > kFailureShare * effort_ && !cause.regions.empty() && cause.regions.front().Contains(c);
  });
}

std::vector<std::string> Triage::Exclusions() const {
  std::vector<std::string> clauses;
  for (const Cause& cause : causes_) {
    for (const Domain& region : cause.regions) {
      const std::string outside = Outside(region);
      if (!outside.empty() && std::ranges::count(clauses, outside) == 0) clauses.push_back(outside);
    }
  }
  std::ranges::sort(clauses, {},
                    [](const std::string& clause) { return std::pair(std::ranges::count(clause, '|'), clause); });
  return clauses;
}

}  // namespace attnfuzz
