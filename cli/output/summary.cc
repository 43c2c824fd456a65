#include "cli/output/summary.h"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "cli/output/finding_text.h"
#include "cli/output/progress.h"
#include "cli/output/summary_text.h"
#include "cli/output/text.h"

namespace attnfuzz {
namespace {

json KernelJson(const KernelReport& kernel) {
  json verdicts = json::object(), refusals = json::array(), results = json::array();
  for (int verdict = 0; verdict < kVerdictCount; ++verdict) {
    if (kernel.totals.counts[verdict] > 0)
      verdicts[std::string(Name(static_cast<Verdict>(verdict)))] = kernel.totals.counts[verdict];
  }
  for (const Refusal& refusal : kernel.refusals)
    refusals.push_back({{"message", refusal.message}, {"count", refusal.count}, {"case", CaseJson(refusal.example)}});
  for (const auto& [id, outcome] : kernel.results) results.emplace_back(OutcomeJson(outcome))["case_id"] = IdText(id);
  const bool failed = kernel.first_failure_case >= 0;
  return {{"kernel", kernel.entry.kernel},
          {"commit_id", kernel.entry.commit_id},
          {"cases", kernel.totals.Cases()},
          {"passed", kernel.totals.Count(Verdict::kPass)},
          {"undecided", kernel.totals.Count(Verdict::kUndecided)},
          {"refused", kernel.totals.Count(Verdict::kRefused)},
          {"failed", kernel.totals.Failed()},
          {"verdicts", verdicts},
          {"max_passing_ratio", kernel.totals.max_ratios[0]},
          {"max_passing_row_ratio", kernel.max_row_ratio},
          {"results", results},
          {"skipped", kernel.skipped},
          {"sampled", kernel.sampled},
          {"refusals", refusals},
          {"covered", CoveredJson(kernel.covered)},
          {"never_drawn", kernel.never_drawn},
          {"never_varied", kernel.never_varied},
          {"untested_backward", kernel.backward.empty() ? json() : json(kernel.backward)},
          {"takes_only", kernel.learned},
          {"passes_only", kernel.passes_only ? json(*kernel.passes_only) : json()},
          {"fixed", kernel.fixed},
          {"repeats", kernel.covered.invariants[kRepeat].pairs},
          {"unrepeatable", kernel.covered.invariants[kRepeat].differ},
          {"first_failure",
           failed ? json{{"seconds", kernel.first_failure_seconds}, {"cases", kernel.first_failure_case}} : json()},
          {"notes", kernel.notes}};
}

json SummaryJson(const RunPlan& plan, const Summary& summary, const Context& context) {
  json findings = json::array(), kernels = json::array();
  for (const auto& [finding, settings] : OrderedFindings(plan, summary)) {
    findings.push_back(FindingJson(*finding));
    findings.back()["fails_run"] = FailsRun(*finding, *settings);
    if (!summary.findings_saved) findings.back()["rerun"] = ReproCommand(*finding, *settings);
  }
  for (const KernelReport& kernel : summary.kernels) kernels.push_back(KernelJson(kernel));
  return {{"run", summary.run},
          {"cases", summary.Cases()},
          {"seconds", summary.seconds},
          {"seed", plan.search ? json(plan.seed) : json()},
          {"interrupted", summary.interrupted},
          {"error", summary.error.empty() ? json() : json(summary.error)},
          {"one_in", summary.sampling.one_in},
          {"failures_one_in", summary.sampling.failures_one_in},
          {"findings", findings},
          {"kernels", kernels},
          {"text", Unpainted(SummaryText(plan, summary, context.db))}};
}

// Whether standard output is a terminal that has closed.
bool HasHungUp() {
  pollfd output = {STDOUT_FILENO};
  return poll(&output, 1, 0) == 1 && (output.revents & POLLHUP) != 0;
}

// Why a run with no failing finding still says nothing good of a kernel.
std::optional<std::string> Doubt(const RunPlan& plan, const Summary& summary, const KernelReport& kernel) {
  const Totals& totals = kernel.totals;
  const std::string& name = kernel.entry.kernel;
  if (kernel.unjudged > 0) {
    return fmt::format(
        "the GPU had too little free memory to judge {} of {}; free some, use fewer jobs, or add --only "
        "'strides!=far,farther page_order!=far'",
        Counted(kernel.unjudged, "call"), name);
  }
  if (!kernel.Decided() && !plan.may_be_undecided) {
    if (totals.Count(Verdict::kUndecided) > 0)
      return fmt::format(
          "nothing was decided on {}: on every {}case that it took, the verdict is undecided", name,
          totals.Cases() > totals.Count(Verdict::kUndecided) + totals.Count(Verdict::kRefused) ? "ordinary " : "");
    const char* reason = totals.Cases() > totals.Count(Verdict::kRefused) ? "it refused every ordinary case"
                         : totals.Cases() > 0                             ? "it refused every case"
                         : totals.skipped > 0                             ? "every case was skipped"
                                                                          : "no case was run";
    return fmt::format("nothing was judged on {}: {}", name, reason);
  }
  if (auto gap = kernel.Gap(plan.search ? plan.kernels[&kernel - summary.kernels.data()].invariants : Invariants()))
    return gap;
  // Ctrl-C is how a person ends a search. Nobody chose what another signal leaves untested.
  if (!summary.interrupted || (plan.search && summary.signal == SIGINT)) return std::nullopt;
  return summary.signal == SIGINT
             ? "interrupted"
             : fmt::format("interrupted by {} before its end", summary.signal == SIGHUP    ? "SIGHUP"
                                                               : summary.signal == SIGTERM ? "SIGTERM"
                                                                                           : "a signal");
}

// A kernel that has a failing finding needs no check of its own.
void AddChecks(const RunPlan& plan, const Summary& summary, const Context& context) {
  context.checks->headline = LastLine(plan, summary);
  for (size_t n = 0; n < summary.kernels.size(); ++n) {
    const KernelReport& kernel = summary.kernels[n];
    bool fails = false;
    for (const Finding& finding : kernel.findings) {
      context.checks->items.push_back(FindingCheck(finding, context.db, FailsRun(finding, plan.kernels[n])));
      fails |= FailsRun(finding, plan.kernels[n]);
    }
    if (fails) continue;
    const std::optional<std::string> doubt = Doubt(plan, summary, kernel);
    context.checks->items.push_back({kernel.entry.kernel, plan.command, doubt ? Check::kError : Check::kPassed,
                                     (doubt ? *doubt + "; " : "") + TotalsText(kernel.totals), KernelText(kernel)});
  }
}

}  // namespace

json OutcomeJson(const Outcome& outcome) {
  static const std::vector<std::string> kNames = FigureNames();
  json object = {{"verdict", Name(outcome.verdict)}};
  for (size_t n = 0; n < kNames.size(); ++n) object[kNames[n]] = std::bit_cast<FigureList>(outcome.figures)[n];
  return object;
}

ExitCode Conclude(const RunPlan& plan, const Summary& summary, const Context& context) {
  if (context.checks != nullptr) AddChecks(plan, summary, context);
  try {
    context.json ? PrintJson(SummaryJson(plan, summary, context))
                 : fmt::print("{}", SummaryText(plan, summary, context.db));
    FinishOutput();
  } catch (const std::system_error& error) {
    const std::string problem =
        fmt::format("cannot print the summary of run {}: {}", summary.run, error.code().message());
    // A reader that has left wanted no more, and the exit code still says what was found.
    if (error.code().value() != EPIPE && !(error.code().value() == EIO && HasHungUp())) throw InputError(problem);
    Show(fmt::format("attnfuzz: {}\n", problem));
    std::freopen("/dev/null", "w", stdout);
  }
  if (!summary.error.empty())
    summary.error_is_ours ? throw InternalError(summary.error) : throw InputError(summary.error);
  for (const auto& [finding, settings] : OrderedFindings(plan, summary)) {
    if (FailsRun(*finding, *settings)) return kExitFound;
  }
  // One kernel's passes must not cover for another that was never tested.
  for (const KernelReport& kernel : summary.kernels) {
    if (const auto doubt = Doubt(plan, summary, kernel)) throw InputError(*doubt);
  }
  return kExitClean;
}

}  // namespace attnfuzz
