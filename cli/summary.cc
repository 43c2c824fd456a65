#include "cli/summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <system_error>

#include "cases/case_text.h"
#include "cli/finding_text.h"
#include "cli/progress.h"
#include "cli/summary_text.h"
#include "cli/text.h"
#include "harness/interrupt.h"

namespace attnfuzz {
namespace {

using nlohmann::json;

json KernelJson(const KernelReport& kernel) {
  json verdicts = json::object(), refusals = json::array();
  for (int verdict = 0; verdict < kVerdictCount; ++verdict) {
    if (kernel.totals.counts[verdict] > 0)
      verdicts[std::string(Name(static_cast<Verdict>(verdict)))] = kernel.totals.counts[verdict];
  }
  for (const Refusal& refusal : kernel.refusals)
    refusals.push_back({{"message", refusal.message}, {"count", refusal.count}, {"case", CaseJson(refusal.example)}});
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
          {"skipped", kernel.skipped},
          {"sampled", kernel.sampled},
          {"refusals", refusals},
          {"covered", CoveredJson(kernel.covered)},
          {"never_drawn", kernel.never_drawn},
          {"takes_only", kernel.learned},
          {"passes_only", kernel.passes_only ? json(*kernel.passes_only) : json()},
          {"fixed", kernel.fixed},
          {"repeats", kernel.repeats},
          {"unrepeatable", kernel.unrepeatable},
          {"first_failure",
           failed ? json{{"seconds", kernel.first_failure_seconds}, {"cases", kernel.first_failure_case}} : json()},
          {"notes", kernel.notes}};
}

json SummaryJson(const Plan& plan, const Summary& summary, const Context& context) {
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
          {"findings", findings},
          {"kernels", kernels},
          {"text", Unpainted(SummaryText(plan, summary, context.db))}};
}

// A kernel that has a failing finding needs no check of its own.
void AddChecks(const Plan& plan, const Summary& summary, const Context& context) {
  context.checks->headline = LastLine(plan, summary);
  for (size_t n = 0; n < summary.kernels.size(); ++n) {
    const KernelReport& kernel = summary.kernels[n];
    bool fails = false;
    for (const Finding& finding : kernel.findings) {
      context.checks->items.push_back(FindingCheck(finding, context.db, FailsRun(finding, plan.kernels[n])));
      fails |= FailsRun(finding, plan.kernels[n]);
    }
    if (fails) continue;
    const bool tested = kernel.totals.Judged() > 0;
    context.checks->items.push_back({kernel.entry.kernel, plan.command, tested ? Check::kPassed : Check::kError,
                                     (tested ? "" : "nothing was judged: ") + TotalsText(kernel.totals),
                                     KernelText(kernel)});
  }
}

}  // namespace

ExitCode Conclude(const Plan& plan, const Summary& summary, const Context& context) {
  if (context.checks != nullptr) AddChecks(plan, summary, context);
  try {
    context.json ? PrintJson(SummaryJson(plan, summary, context))
                 : fmt::print("{}", SummaryText(plan, summary, context.db));
    if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category());
  } catch (const std::system_error& error) {  // The exit code still says what was found.
    Show(fmt::format("attnfuzz: cannot print the summary of run {}: {}\n", summary.run, error.code().message()));
  }
  if (!summary.error.empty())
    summary.error_is_ours ? throw InternalError(summary.error) : throw InputError(summary.error);
  for (const auto& [finding, settings] : OrderedFindings(plan, summary)) {
    if (FailsRun(*finding, *settings)) return kExitFound;
  }
  // One kernel's passes must not cover for another that was never tested.
  for (const KernelReport& kernel : summary.kernels) {
    if (kernel.totals.Judged() > 0) continue;
    const char* reason = kernel.totals.Cases() > 0   ? "it refused every case"
                         : kernel.totals.skipped > 0 ? "every case was skipped"
                                                     : "no case was run";
    throw InputError(fmt::format("nothing was judged on {}: {}", kernel.entry.kernel, reason));
  }
  if (summary.interrupted && !plan.search) throw Interrupted();  // Some pinned cases never ran.
  return kExitClean;
}

}  // namespace attnfuzz
