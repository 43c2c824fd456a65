#include "triage/explainer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "cases/recipe/case_text.h"
#include "cases/recipe/restate.h"
#include "harness/entry.h"
#include "triage/causes.h"
#include "triage/fits.h"
#include "triage/needs.h"
#include "triage/twins.h"

namespace attnfuzz {
namespace {

// An unwritten gradient stands for all, since only the first is reported.
OutputSet SpoiledBy(const Result& failure) {
  return !failure.FailedGradient() ? OutputSet() : failure.is_unwritten ? kEveryGradient : failure.failed;
}

}  // namespace

Explainer::Explainer(Kernel& kernel, std::string code)
    : kernel_(kernel),
      code_(std::move(code)),
      generator_(kernel.descriptor().domain & kernel.settings().only, kernel.settings().params) {}

Finding Explainer::Describe(const Case& c, const Result& failure, const Reading& reading) const {
  const bool reread = reading && failure.message.empty();
  const std::string under = reread ? fmt::format(" (read with {})", fmt::join(reading.Names(), ", ")) : "";
  return {.kernel = kernel_.name(),
          .kind = failure.verdict,
          .invariant = failure.invariant,
          .ratio = OutcomeOf(failure).figures.ratio,
          .c = c,
          .detail = failure.Detail() + under,
          .settings = kernel_.settings().Stored(),
          .code = code_,
          .error = failure.error.total,
          .spoils = SpoiledBy(failure),
          .count = 1};
}

CaseFilter Explainer::StandIns(const Case& first) const {
  const Domain& native = kernel_.descriptor().domain;
  const Domain only = kernel_.settings().only.Without({"earlier_calls"});
  return [&native, restated = !native.Contains(first), only = only.Contains(first) ? only : Domain()](const Case& c) {
    return (restated ? Restate(c, native).has_value() : native.Contains(c)) && only.Contains(c);
  };
}

Explainer::Explanation Explainer::Explain(Rerunner& rerunner, const Shrunk& shrunk, const Reading& reading,
                                          const CaseFilter& valid, const CaseFilter& known) {
  Finding finding = Describe(shrunk.c, rerunner.failure(), reading);
  rerunner.CountRecurrences(finding);
  finding.minimal = shrunk.minimal;
  FindNeeds(finding, MaxScore(shrunk.c), rerunner.Problem(valid, 0.5));
  SetReach(finding, finding.region);
  finding.slight = shrunk.minimal && IsSlight(shrunk.c, rerunner.failure());
  if (finding.reruns == 0) finding.twins = FailingTwins(kernel_, shrunk.c, rerunner.failure());
  if (IsNumeric(finding.kind)) MeasureOnLouderValues(finding, reading, valid);
  std::optional<Case> plainer = AddFits(finding, reading, known);
  if (!finding.fits.empty() && finding.spoils.any()) finding.spoils = OutputSet().set(*GradientOf(finding.detail));
  if (finding.kind == Verdict::kError || finding.kind == Verdict::kRefused) {
    const std::string signature = Signature(finding.detail);
    finding.features = {"message " + IdText(HashBytes(signature.data(), signature.size()))};
  }
  return {std::move(finding), std::move(plainer)};
}

// The smallest case has bland values, which make the least of a fault.
void Explainer::MeasureOnLouderValues(Finding& finding, const Reading& reading, const CaseFilter& valid) {
  for (const Case& louder : WithRevealingValues(finding.c)) {
    Trial trial(louder);
    const std::optional<Result> result = valid(louder) ? trial.Run(kernel_) : std::nullopt;
    if (!result || !IsAlike(finding, *result)) continue;
    finding.error = std::max(finding.error, result->error.total);
    finding.slight &= IsSlight(louder, *result);
    if (finding.spoils.any()) finding.spoils |= SpoiledBy(Rejudge(trial, kernel_, *result, reading).result);
  }
}

std::optional<Case> Explainer::AddFits(Finding& finding, const Reading& reading, const CaseFilter& known) {
  if (!IsNumeric(finding.kind)) return std::nullopt;
  Trial trial(finding.c);
  const std::optional<Result> result = trial.Run(kernel_);
  if (!result || !IsFailure(result->verdict) || finding.reruns > 0) return std::nullopt;
  const Fits fits = FindFits(kernel_, finding.c, *result, GradientOf(finding.detail), reading, generator_, known);
  for (const Reading& fitting : fits.readings) finding.fits.push_back(fitting.Names());
  return fits.over_budget;
}

double Explainer::MaxScore(const Case& c) const {
  if (c.storage.invalid != Invalid::kNone) return 0;
  Trial trial(c);
  return trial.Answer(trial.calls().size() - 1, kernel_).max_score;
}

}  // namespace attnfuzz
