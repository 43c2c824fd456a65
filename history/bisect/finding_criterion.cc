#include <fmt/format.h>

#include "harness/entry.h"
#include "history/bisect/criterion.h"

namespace attnfuzz {
namespace {

constexpr int64_t kTriesPerWorker = 20;

// One fault may give any kind of wrong number.
Verdict FamilyOf(Verdict verdict) {
  return verdict == Verdict::kNonfinite || IsBeyondBudget(verdict) ? Verdict::kOverBudget : verdict;
}

class CaseFails : public Criterion {
 public:
  CaseFails(Case c, Invariants invariants, int64_t tries)
      : trial_(std::move(c)), invariants_(invariants), tries_(tries) {}

  Assessment Assess(Place place, Kernel& kernel, const Database& /*database*/, RunWriter& run) override {
    std::optional<Result> result;
    int64_t tried = 0;
    do {
      // A failure may depend on how the worker started, or on what it ran before.
      if (tried > 0 && (tried % kTriesPerWorker == 0 || !trial_.c().before.empty())) kernel.Restart();
      result = trial_.Run(kernel, {.patience = Patience::kLong}, invariants_ & kernel.invariants());
      run.FlushIfDue();
    } while (++tried < tries_ && result && !result->Fails(kernel.settings()));
    if (!result) {
      run.AddSkipped(0);
      return {Assessment::kGood, "the case is outside its domain"};
    }
    run.AddPinned(0, trial_.c(), OutcomeOf(*result));
    if (result->verdict == Verdict::kUndecided) return {Assessment::kSkip, "the verdict is undecided"};
    if (result->no_room) return {Assessment::kSkip, result->message};
    if (result->verdict == Verdict::kPass)
      return {Assessment::kGood, fmt::format("passes {} of {} tries", tried, tried)};
    const std::string detail = fmt::format("{}: {}", Name(result->verdict), result->Detail());
    if (!result->Fails(kernel.settings())) return {Assessment::kGood, detail};
    trial_.Confirm(kernel, *result);
    if (place == Place::kBadEnd) sought_ = FamilyOf(result->verdict);
    if (place == Place::kBetween && FamilyOf(result->verdict) != sought_)
      return {Assessment::kSkip, "fails in another way, " + detail};
    return {Assessment::kBad, tried == 1 ? detail : fmt::format("{}, on try {}", detail, tried)};
  }

  std::string Advice() const override {
    return "check with `attnfuzz repro` that the case fails and that the fault is committed, or raise --tries";
  }

 private:
  Trial trial_;
  Invariants invariants_;
  int64_t tries_;
  Verdict sought_ = Verdict::kPass;
};

}  // namespace

std::unique_ptr<Criterion> FindingCriterion(Case c, const std::optional<Finding>& finding,
                                            std::optional<int64_t> tries) {
  return std::make_unique<CaseFails>(std::move(c), finding ? Only(finding->invariant) : Invariants().set(),
                                     tries.value_or(TriesFor(finding.value_or(Finding()))));
}

}  // namespace attnfuzz
