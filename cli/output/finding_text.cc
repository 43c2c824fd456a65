#include "cli/output/finding_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cases/recipe/case_text.h"
#include "cli/output/text.h"
#include "harness/process.h"
#include "recordings/shelf.h"
#include "triage/causes.h"
#include "triage/reading.h"

namespace attnfuzz {

std::string FitText(const std::vector<std::string>& names) {
  std::vector<std::string> conventions, allowances;
  for (const std::string& name : names) {
    const std::string_view meaning = ExplainConvention(name);
    (meaning.empty() ? allowances : conventions).push_back(meaning.empty() ? name : std::string(meaning));
  }
  std::string text = conventions.empty() ? "" : fmt::format("passes if {}", fmt::join(conventions, " and "));
  if (allowances.empty()) return text;
  return fmt::format("{}{}within the budget of {} (--allow {})", text, text.empty() ? "" : ", ",
                     fmt::join(allowances, " and "), fmt::join(allowances, ","));
}

std::string KindText(const Finding& finding) {
  if (finding.invariant)
    return fmt::format("{}, breaking {}", Name(finding.kind), kInvariants[*finding.invariant].name);
  if (finding.kind != Verdict::kOverBudget) return std::string(Name(finding.kind));
  const bool round = finding.ratio >= 100 && finding.ratio < 1e9;
  return fmt::format("over-budget, {}x",
                     round ? Grouped(static_cast<int64_t>(finding.ratio)) : fmt::format("{:.3g}", finding.ratio));
}

std::string FindingText(const Finding& finding, const std::string& database, bool strict) {
  const std::string label = finding.fixed               ? Paint("FIXED", Colour::kGreen)
                            : finding.known             ? Paint("KNOWN", Colour::kYellow)
                            : finding.corner && !strict ? Paint("WARN", Colour::kYellow)
                                                        : Paint("FAIL", Colour::kRed);
  std::string text = fmt::format("{} {}  {}  {}{}{}\n", label, finding.id, Printable(finding.kernel), KindText(finding),
                                 finding.corner ? ", in a corner" : "",
                                 finding.count > 1 ? fmt::format("  (seen {} times)", Grouped(finding.count)) : "");
  const auto line = [&](std::string_view name, const std::string& value) {
    if (!value.empty()) text += fmt::format("  {:<7} {}\n", name, Printable(value));
  };
  line("case", Describe(finding.c));
  line("from", ShelvedPath(finding.c.recording));
  line("needs", finding.needs.empty() && finding.minimal ? "nothing special" : finding.needs);
  const size_t place = finding.detail.find(kRaisedAt);
  line(finding.invariant || (IsNumeric(finding.kind) && !IsPastMaxRms(finding.kind, finding.detail)) ? "worst" : "why",
       finding.detail.substr(0, place));
  if (place != std::string::npos) line("raised", finding.detail.substr(place + kRaisedAt.size()));
  if (finding.kind == Verdict::kError && !finding.leave_out.empty())
    line("avoid", "--only " + ShellQuote(finding.leave_out));
  for (const auto& names : finding.fits) line(&names == finding.fits.data() ? "fits" : "or", FitText(names));
  if (finding.kind == Verdict::kEmptyRow && !finding.detail.ends_with(kInPaddedRow))
    line("hint", "if the kernel is meant to do that, declare it: --empty-rows nan or any");
  const bool never_recurred = finding.reruns > 0 && finding.recurred == 0;
  if (finding.reruns > 0)
    line("flaky",
         fmt::format("failed in {} of {} reruns{}", finding.recurred, finding.reruns,
                     never_recurred && finding.kind == Verdict::kHang ? ", but it was not the run's first hang" : ""));
  if (!finding.others.empty()) {
    const std::span first(finding.others.data(), finding.others.size() - 1);
    line("others", first.empty()
                       ? finding.others.back() + " passes this case"
                       : fmt::format("{} and {} pass this case", fmt::join(first, ", "), finding.others.back()));
  }
  line("known", finding.known.value_or(""));
  const std::string arguments = finding.id + DatabaseFlag(database);
  if (!finding.minimal && !finding.known && !never_recurred) line("shrink", "attnfuzz minimize " + arguments);
  line("rerun", "attnfuzz repro " + arguments);
  return text;
}

Check FindingCheck(const Finding& finding, const std::string& database, bool fails) {
  const std::string needs = finding.needs.empty() ? "" : "; needs " + finding.needs;
  return {.group = finding.kernel,
          .name = "finding " + finding.id,
          .state = fails ? Check::kFailed : Check::kWarned,
          .message = (fails           ? ""
                      : finding.known ? "known: "
                                      : "in a corner: ") +
                     KindText(finding) + needs,
          .text = FindingText(finding, database, fails)};
}

}  // namespace attnfuzz
