#include "fuzz/triage.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "cases/case_text.h"
#include "cases/lower.h"
#include "fuzz/causes.h"
#include "fuzz/error_map.h"
#include "fuzz/needs.h"
#include "harness/entry.h"
#include "harness/interrupt.h"

namespace attnfuzz {
namespace {

constexpr int kMaxRounds = 3;
constexpr size_t kHistory = 256, kMaxWaiting = 16, kMaxRegions = 32;
constexpr double kFailureShare = 0.05;  // Of all effort, for the failures of one finding.
constexpr double kWasteShare = 0.3;     // Likewise for shrinking failures that turn out to be known.

// One rule broken, or one message, is one cause wherever it shows.
bool HasNoRegion(Verdict kind) {
  return kind == Verdict::kEmptyRow || kind == Verdict::kNanHidden || kind == Verdict::kError ||
         kind == Verdict::kRefused || kind == Verdict::kInaccurate;
}

bool SameMessage(const Finding& finding, const Result& result) {
  return (finding.kind != Verdict::kError && finding.kind != Verdict::kRefused) ||
         Signature(finding.detail) == Signature(result.message);
}

bool IsNoNews(const Finding& failure, const Finding& listed) {
  return listed.kind == failure.kind && (failure.corner || !listed.corner);
}

bool IsUnconfirmed(const Finding& finding) { return finding.reruns > 0 && finding.recurred == 0; }

// The ways in which a region may hold a case: as drawn, as the kernel got it, or by one of its sequences or steps.
std::vector<Case> Views(const Case& c, const Domain& native) {
  constexpr int64_t kMaxSequences = 8;
  std::vector<Case> views = {c};
  if (!native.Contains(c)) views.push_back(Lower(c, native).value_or(c));
  for (int64_t b = 0; (!c.q_lens.empty() || !c.kv_lens.empty()) && b < std::min(c.batch, kMaxSequences); ++b) {
    Case& sequence = views.emplace_back(c);
    if (!c.q_lens.empty()) sequence.q_len = c.q_lens[b];
    if (!c.kv_lens.empty()) sequence.kv_len = c.kv_lens[b];
  }
  for (Case step = c; !step.steps.empty(); views.push_back(step)) {
    step.kv_len -= std::exchange(step.q_len, step.steps.back());
    step.steps.pop_back();
  }
  return views;
}

double MaxScore(const Case& c, const Kernel& kernel) {
  if (c.storage.invalid != Invalid::kNone) return 0;
  Trial trial(c);
  return trial.Answer(trial.calls().size() - 1, 0, kernel).max_score;
}

}  // namespace

Triage::Triage(Kernel& kernel, TriageOptions options)
    : kernel_(kernel),
      options_(std::move(options)),
      generator_(kernel.descriptor().domain & kernel.settings().only, kernel.settings().params) {}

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
  const std::vector<Case> views = Views(c, kernel_.descriptor().domain);
  for (const bool same_kind : {true, false}) {
    for (Cause& cause : causes_) {
      const Finding& finding = cause.finding;
      const bool explains = same_kind ? finding.kind == result.verdict : KindExplains(finding.kind, result.verdict);
      if (!explains || !finding.fits.empty() || IsUnconfirmed(finding) || !SameMessage(finding, result)) continue;
      if (finding.corner && result.message.empty() && !IsCorner(c, result.max_score)) continue;
      if (HasNoRegion(finding.kind) && (!finding.corner || IsCorner(c, result.max_score))) return &cause;
      const auto contains = [&](const Domain& region) {
        return std::ranges::any_of(views, [&](const Case& view) { return region.Contains(view); });
      };
      if (std::ranges::any_of(cause.regions, contains)) return &cause;
    }
  }
  return nullptr;
}

void Triage::UpdateReading() {
  reading_ = {};
  for (const Cause& cause : causes_) {
    if (!cause.finding.fits.empty()) reading_ = reading_ | Reading::FromNames(cause.finding.fits.front());
  }
}

// A failure that the present reading does not cover may still tell two tied readings apart.
bool Triage::SwitchReading(Trial& trial, const Result& result) {
  for (Cause& cause : causes_) {
    auto remaining = cause.finding.fits;
    std::erase_if(remaining, [&](const auto& names) {
      return IsFailure(Rejudge(trial, kernel_, result, Reading::FromNames(names)).result.verdict);
    });
    if (remaining.empty()) continue;
    cause.finding.fits = remaining;
    ++cause.finding.count;
    NameFinding(cause.finding);
    UpdateReading();
    options_.changed();
    return true;
  }
  return false;
}

void Triage::Report(Trial& trial, const Result& own, bool pinned) {
  const Result result = Rejudge(trial, kernel_, own, reading_).result;
  if (result.verdict < Verdict::kRefused) {
    // It counts under the first fitting finding that covers it alone.
    const auto fitting = [&](const Cause& cause) {
      return !cause.finding.fits.empty() &&
             !IsFailure(Rejudge(trial, kernel_, own, Reading::FromNames(cause.finding.fits.front())).result.verdict);
    };
    const auto has_fits = [](const Cause& cause) { return !cause.finding.fits.empty(); };
    auto cause = std::ranges::count_if(causes_, has_fits) > 1 ? std::ranges::find_if(causes_, fitting) : causes_.end();
    if (cause == causes_.end()) cause = std::ranges::find_if(causes_, has_fits);
    ++cause->finding.count;
    cause->finding.corner &= !pinned;
    return;
  }
  if (Cause* cause = Explaining(trial.c(), result)) {
    ++cause->finding.count;
    cause->finding.corner &= !pinned;
    const bool restarts = result.verdict == Verdict::kCrash || result.verdict == Verdict::kHang;
    cause->effort +=
        trial.work() + (restarts ? kernel_.RestartOverhead(result.verdict == Verdict::kHang) : kernel_.CallOverhead());
    return;
  }
  if (result.verdict == Verdict::kOverBudget && SwitchReading(trial, own)) return;
  trial.Confirm(kernel_, own);
  if (wasted_ <= kWasteShare * effort_) {
    return Investigate(trial.c(), result, pinned, {history_.begin(), history_.end() - !history_.empty()});
  }
  // A finding that was cut short has no reliable region. Until there is effort to spare, its kind stands for one.
  for (Cause& cause : causes_) {
    Finding& finding = cause.finding;
    if (finding.minimal || finding.corner || finding.kind != result.verdict) continue;
    ++finding.count;
    return;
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
    if (const auto result = trial.Run(kernel_); result && IsFailure(result->verdict)) Report(trial, *result, pinned);
  }
}

Finding Triage::Describe(const Case& c, const Result& failure) const {
  const bool reread = reading_ && failure.message.empty();
  const std::string under = reread ? fmt::format(" (read with {})", fmt::join(reading_.Names(), ", ")) : "";
  return {.kernel = kernel_.name(),
          .kind = failure.verdict,
          .ratio = OutcomeOf(failure).figures.ratio,
          .c = c,
          .detail = failure.Detail() + under,
          .settings = kernel_.settings().Stored(),
          .count = 1};
}

void Triage::AddFits(Finding& finding, const std::function<bool(const Case&)>& known,
                     std::optional<Case>* over_budget) {
  if (finding.kind < Verdict::kNonfinite || finding.kind > Verdict::kNanHidden) return;
  Trial trial(finding.c);
  std::optional<Result> result = trial.Run(kernel_);
  if (!result || !IsFailure(result->verdict)) return;
  if (finding.reruns > 0) return;
  const Fits fits = FindFits(kernel_, finding.c, *result, reading_, generator_, known);
  for (const Reading& reading : fits.readings) finding.fits.push_back(reading.Names());
  if (over_budget != nullptr) *over_budget = fits.over_budget;
}

Finding Triage::Unshrunk(const Case& c, const Result& failure, bool pinned) const {
  Finding finding = Describe(c, failure);
  finding.minimal = false;
  finding.corner = !pinned && IsCorner(c, failure.max_score);
  finding.id = IdText(CaseId(c)).substr(0, 8);
  return finding;
}

void Triage::Announce(const Case& c, const Result& failure, bool pinned) {
  pending_ = Unshrunk(c, failure, pinned);
  options_.changed();
}

void Triage::KeepUnexplained(std::vector<std::string> features, int64_t reruns) {
  Finding finding = *std::exchange(pending_, std::nullopt);
  finding.features = std::move(features), finding.reruns = reruns;
  NameFinding(finding);
  Add(std::move(finding));
}

Triage::Allowed Triage::Candidates(const Case& first) const {
  // They stay as native as the first case was, and within --only if it did.
  const Domain& native = kernel_.descriptor().domain;
  const Domain only = kernel_.settings().only.Without({"earlier_calls"});
  return [&native, lowered = !native.Contains(first), only = only.Contains(first) ? only : Domain()](const Case& c) {
    return (lowered ? Lower(c, native).has_value() : native.Contains(c)) && only.Contains(c);
  };
}

void Triage::Investigate(Case c, const Result& failure, bool pinned, const std::vector<Case>& history) {
  const auto out_of_time = [this, end = Now() + options_.max_seconds] { return options_.out_of_time() || Now() > end; };
  Reproducer reproducer(kernel_, reading_, failure, options_.max_effort, out_of_time);
  const Allowed valid = Candidates(c), known = [&](const Case& other) { return Explaining(other, failure) != nullptr; };
  const Allowed allowed = [&](const Case& other) { return valid(other) && !known(other); };
  Announce(c, failure, pinned);

  std::optional<Shrunk> shrunk;
  if (options_.max_effort > 0 && reproducer.Recurs(c)) shrunk = reproducer.TryShrink(c, allowed);
  if (!shrunk) {
    const std::optional<Case> confirmed = reproducer.Confirm(c, history);
    if (!confirmed) {
      wasted_ += reproducer.effort();
      return KeepUnexplained({"flaky"}, reproducer.reruns());
    }
    Announce(c = *confirmed, failure, pinned);
    if (options_.max_effort == 0)
      return KeepUnexplained({}, 0);  // With nothing to tell causes apart by, each kind is one.
    shrunk = reproducer.Shrink(c, allowed);
  }

  // If the first case lacks what the small one needs, shrinking has slid to another fault. Then go back for this one,
  // and list it first.
  for (int round = 1;; ++round) {
    const bool has_region = Explain(reproducer, c, *shrunk, valid, pinned);
    if (round > 1 && causes_.size() >= static_cast<size_t>(round))
      std::rotate(causes_.end() - round, causes_.end() - 1, causes_.end());
    if (!has_region || round == kMaxRounds || known(c) || out_of_time()) break;
    shrunk = reproducer.Shrink(c, allowed);
  }
  effort_ += reproducer.effort();
}

bool Triage::Explain(Reproducer& reproducer, const Case& first, const Shrunk& shrunk, const Allowed& valid,
                     bool pinned) {
  Finding finding = Describe(shrunk.c, reproducer.failure());
  const auto [reruns, recurred] = reproducer.Count(shrunk.c);
  finding.reruns = reruns, finding.recurred = std::max<int64_t>(recurred, reruns > 0), finding.minimal = shrunk.minimal;
  FindNeeds(finding, MaxScore(shrunk.c, kernel_), reproducer.Problem(valid, 0.5));
  finding.corner &= !pinned;

  std::optional<Case> plainer;
  AddFits(finding, [&](const Case& other) { return Explaining(other, reproducer.failure()) != nullptr; }, &plainer);
  if (!finding.fits.empty() && finding.kind != Verdict::kOverBudget && plainer) {
    // A convention shows more plainly in a wrong value than in the empty rows that it leads to.
    Trial trial(*plainer);
    const Result result = Rejudge(trial, kernel_, trial.Run(kernel_).value(), reading_).result;
    if (result.verdict == Verdict::kOverBudget) return Investigate(*plainer, result, pinned, {}), false;
  }
  if (finding.kind == Verdict::kError || finding.kind == Verdict::kRefused) {
    const std::string signature = Signature(finding.detail);
    finding.features = {"message " + IdText(HashBytes(signature.data(), signature.size()))};
  }
  NameFinding(finding);
  options_.ask_others(finding);
  if (Trial trial(first); reproducer.failure().message.empty())
    finding.error_map = ErrorMap(trial, kernel_, trial.Run(kernel_).value());
  const bool has_region = finding.fits.empty() && !HasNoRegion(finding.kind) && shrunk.minimal;
  pending_.reset();
  const bool is_new = Add(std::move(finding));
  if (!is_new || !shrunk.minimal) wasted_ += reproducer.effort();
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
    cause.finding = joined.front();
    cause.effort += other->effort;
    cause.regions.insert(cause.regions.end(), other->regions.begin(), other->regions.end());
    other = causes_.erase(other);
  }
  cause.regions.resize(std::min(cause.regions.size(), kMaxRegions));
  if (cause.finding.fits.empty()) cause.outside = Outside(Domain::Parse(cause.finding.region));
  causes_.push_back(std::move(cause));
  UpdateReading();
  options_.changed();
  return is_new;
}

void Triage::ReportUnshrunk(Trial& trial, const Result& result) {
  trial.Confirm(kernel_, result);
  Finding finding = Describe(trial.c(), result);
  finding.id = IdText(CaseId(trial.c()));
  finding.minimal = false;
  AddFits(finding, [](const Case&) { return false; });
  options_.ask_others(finding);
  causes_.push_back({std::move(finding)});
  options_.changed();
}

bool Triage::Adopt(Finding finding, Trial& trial, const Result& own, int64_t count) {
  const Result result = finding.fits.empty() ? Rejudge(trial, kernel_, own, reading_).result : own;
  if (!KindExplains(finding.kind, result.verdict) || !SameMessage(finding, result)) return false;
  if (!finding.fits.empty()) {
    const Reading reading = reading_ | Reading::FromNames(finding.fits.front());
    if (Rejudge(trial, kernel_, own, reading).result.verdict == Verdict::kOverBudget) return false;
  }
  trial.Confirm(kernel_, own);
  finding.ratio = OutcomeOf(result).figures.ratio, finding.detail = result.Detail(),
  finding.settings = kernel_.settings().Stored();
  finding.count = count, finding.fixed = false;
  finding.corner = IsCorner(finding.c, MaxScore(finding.c, kernel_));  // A replay may have stored it as none.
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
