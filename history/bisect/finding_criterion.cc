#include <fmt/format.h>

#include <algorithm>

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
  CaseFails(Case c, const std::optional<Finding>& finding, int64_t tries)
      : trial_(std::move(c)),
        invariants_(finding ? Only(finding->invariant) : Invariants().set()),
        tries_(tries),
        sought_(finding ? FamilyOf(finding->kind) : Verdict::kPass) {}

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
    // Bits can be compared where the budget decides nothing.
    const bool is_about_bits = sought_ == Verdict::kBitsDiffer && result->pairs &&
                               std::ranges::any_of(result->pairs->tallies, &PairTally::pairs);
    if (result->verdict == Verdict::kUndecided && !is_about_bits)
      return {Assessment::kSkip, "the verdict is undecided"};
    if (result->no_room) return {Assessment::kSkip, result->message};
    if (result->verdict <= Verdict::kUndecided)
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
  Verdict sought_;
};

}  // namespace

std::unique_ptr<Criterion> FindingCriterion(Case c, const std::optional<Finding>& finding,
                                            std::optional<int64_t> tries) {
  return std::make_unique<CaseFails>(std::move(c), finding, tries.value_or(TriesFor(finding.value_or(Finding()))));
}

}  // namespace attnfuzz
