#include "cli/output/summary_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "cli/output/finding_text.h"
#include "cli/output/text.h"
#include "harness/process.h"
#include "history/drift/ancestry.h"

namespace attnfuzz {
namespace {

constexpr size_t kShownRefusals = 5, kShownMissing = 3;

std::string FiguresText(const Figures& figures) {
  std::string text = fmt::format("rms {:.4g}, bias {:.4g}, max_error {:.4g}", figures[kOut].rms, figures[kOut].bias,
                                 figures[kOut].max_error);
  if (!std::isnan(figures[kLse].max_error)) text += fmt::format(", lse_error {:.4g}", figures[kLse].max_error);
  for (const Output& output : kGradients)
    if (!std::isnan(figures[output.id].rms))
      text += fmt::format(", {}_rms {:.4g}", output.name, figures[output.id].rms);
  return text;
}

std::string CoveredText(const Covered& covered) {
  std::vector<std::string> parts;
  const auto add = [&](const char* field) {
    std::vector<std::string> words;
    for (const auto& [word, count] : covered.counts.at(field)) words.push_back(word);
    parts.push_back(fmt::format("{}={}", field, fmt::join(words, ",")));
  };
  for (const char* field : {"dtype", "form", "causal", "mask"}) {
    if (!covered.counts.contains(field)) return "";
    add(field);
  }
  for (const char* name : {"backward", "kv_dtype", "q_dtype", "alibi", "sinks", "indices", "v_in_k"}) {
    const auto is_on = [&](const auto& entry) { return entry.first != GetField(name).words.front(); };
    if (covered.counts.contains(name) && std::ranges::any_of(covered.counts.at(name), is_on)) add(name);
  }
  for (const char* size : {"batch", "q_heads", "q_len", "kv_len", "head_dim"})
    parts.push_back(fmt::format("{}<={}", size, covered.largest.at(size)));
  return Join(parts, " ");
}

// A search tries every invariant, and any other run only those that are promised.
std::vector<std::pair<const char*, std::string>> InvariantLines(const Covered& covered) {
  std::vector<std::string> held, broken, untried;
  std::string hint;
  for (const Invariant& invariant : kInvariants) {
    const PairTally& tally = covered.invariants[invariant.id];
    const std::string pairs = Counted(tally.pairs, "pair");
    if (tally.differ > 0) {
      broken.push_back(fmt::format("{} ({} of {}{})", invariant.name, Grouped(tally.differ), pairs,
                                   tally.in_gradients == tally.differ ? ", in gradients only" : ""));
      if (!tally.promised) hint = "; --invariant NAME finds the smallest pair";
    } else if (tally.pairs > 0) {
      held.push_back(fmt::format("{} ({})", invariant.name, pairs));
    } else if (tally.promised || covered.coverage) {
      untried.emplace_back(invariant.name);
    }
  }
  return {
      {"bits held", Join(held, ", ")}, {"bits broke", Join(broken, ", ") + hint}, {"no pairs", Join(untried, ", ")}};
}

std::string CombinedText(const json& combinations) {
  const auto percent = [&](const char* name) {  // Rounded down, so that 100% is all.
    const int64_t met = combinations.at(name).at("met"), possible = combinations.at(name).at("possible");
    return possible == 0 ? 100 : std::floor(1000 * static_cast<double>(met) / static_cast<double>(possible)) / 10;
  };
  return fmt::format(
      "{:g}% of the pairs and {:g}% of the triples of classes{}; {}", percent("pairs"), percent("triples"),
      combinations.at("with_earlier_runs") ? ", with earlier runs of this code" : "",
      combinations.at("rising") ? "more time will add to that" : "more time would only vary the sizes and values");
}

}  // namespace

std::string TotalsText(const Totals& totals) {
  const int64_t passed = totals.Count(Verdict::kPass);
  std::string text =
      fmt::format("{} passed, {} failed, {} undecided, {} refused", Grouped(passed), Grouped(totals.Failed()),
                  Grouped(totals.Count(Verdict::kUndecided)), Grouped(totals.Count(Verdict::kRefused)));
  if (totals.skipped > 0) text += fmt::format(", {} skipped", Grouped(totals.skipped));
  if (passed > 0) text += fmt::format("; highest passing ratio {:.3g}", totals.max_ratios[0]);
  return text;
}

std::string KernelText(const KernelReport& kernel) {
  const Totals& totals = kernel.totals;
  std::string text = fmt::format("{} at {}: {}\n", Paint(Printable(kernel.entry.kernel), Colour::kBold),
                                 Printable(ShortCommit(kernel.entry.commit_id)), TotalsText(totals));
  const auto line = [&](std::string_view name, const std::string& value) {
    if (!value.empty()) text += fmt::format("  {:<10} {}\n", name, Printable(value));
  };

  line("allows", kernel.entry.allow);
  for (const std::string& note : kernel.notes) line("note", note);
  line("covered", CoveredText(kernel.covered));
  if (kernel.covered.coverage) {
    const json combinations = CoveredJson(kernel.covered).at("combinations");
    line("combined", CombinedText(combinations));
    const auto missing = combinations.at("missing").get<std::vector<std::string>>();
    for (size_t n = 0; n < std::min(missing.size(), kShownMissing); ++n)
      line(n == 0 ? "missing" : "", "--only " + ShellQuote(missing[n]));
  }
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const auto& [option, reason] : kernel.never_drawn) by_reason[reason].push_back(option);
  const char* label = "never drew";
  for (const auto& [reason, options] : by_reason)
    line(std::exchange(label, ""), fmt::format("{} ({})", fmt::join(options, " "), reason));
  if (!kernel.never_varied.empty())
    line("constant",
         fmt::format("{} (never varied; --param NAME=A,B draws one)", fmt::join(kernel.never_varied, ", ")));
  line("not tested", kernel.backward);
  for (const auto& [name, value] : InvariantLines(kernel.covered)) line(name, value);
  for (const auto& [id, outcome] : kernel.results) {
    if (!std::isnan(outcome.figures[kOut].rms))
      line("figures", (kernel.results.size() > 1 ? IdText(id) + ": " : "") + FiguresText(outcome.figures));
  }
  for (const auto& [reason, count] : kernel.skipped)
    line("skipped", fmt::format("{}: {}", Counted(count, "case"), reason));

  std::vector<Refusal> refusals = kernel.refusals;
  std::ranges::sort(refusals, std::greater(), &Refusal::count);
  for (const Refusal& refusal : std::span(refusals).first(std::min(refusals.size(), kShownRefusals))) {
    line("refused", fmt::format("{}: {}", Counted(refusal.count, "case"), refusal.message));
    line("", "such as " + Describe(refusal.example));
  }
  if (refusals.size() > kShownRefusals)
    line("refused",
         fmt::format("with {} more; --json lists all", Counted(std::ssize(refusals) - kShownRefusals, "message")));
  if (kernel.sampled > 0)
    line("sampled", fmt::format("only some rows of {}; --all-rows judges all", Counted(kernel.sampled, "large case")));
  if (2 * totals.Count(Verdict::kUndecided) > totals.Judged())
    line("warning", "over half of the cases were undecided: their inputs can show little");
  for (const std::string& id : kernel.fixed) line("fixed", fmt::format("finding {} no longer fails", id));
  if (!kernel.passes_only.value_or("").empty()) {
    line("passes", "--only " + ShellQuote(*kernel.passes_only));
  } else if (!kernel.learned.empty()) {
    line("takes", "--only " + ShellQuote(kernel.learned));
  }
  return text;
}

std::vector<std::pair<const Finding*, const Settings*>> OrderedFindings(const RunPlan& plan, const Summary& summary) {
  std::vector<std::pair<const Finding*, const Settings*>> findings;
  for (int rank = 0; rank < 3; ++rank) {
    for (size_t n = 0; n < summary.kernels.size(); ++n) {
      for (const Finding& finding : summary.kernels[n].findings) {
        if ((finding.corner ? 2 : finding.known ? 1 : 0) == rank) findings.emplace_back(&finding, &plan.kernels[n]);
      }
    }
  }
  return findings;
}

std::string ReproCommand(const Finding& finding, const Settings& settings) {
  std::string command =
      fmt::format("attnfuzz repro {} -k {}", ShellQuote(CaseLine(finding.c)), ShellQuote(settings.kernel));
  for (const SettingInfo& info : SettingInfos()) {
    const bool about_the_run = info.name == "only" || info.name == "no-corners" || info.name == "known";
    if (about_the_run || !settings.texts.contains(info.name)) continue;
    for (const std::string& text : settings.texts.at(info.name)) {
      if (info.kind != SettingInfo::kSwitch) command += fmt::format(" --{} {}", info.name, ShellQuote(text));
      if (info.kind == SettingInfo::kSwitch && text == "true") command += " --" + info.name;
    }
  }
  return command;
}

std::string LastLine(const RunPlan& plan, const Summary& summary) {
  int64_t failing = 0, others = 0;
  for (const auto& [finding, settings] : OrderedFindings(plan, summary))
    ++(FailsRun(*finding, *settings) ? failing : others);
  return fmt::format("run {}{}: {} in {}{}, {}{}", summary.run, summary.interrupted ? " (interrupted)" : "",
                     Counted(summary.Cases(), "case"), Duration(summary.seconds),
                     plan.search ? fmt::format(" from seed {}", plan.seed) : "",
                     failing > 0 ? Paint(Counted(failing, "finding"), Colour::kRed) : "no findings",
                     others > 0 ? fmt::format(", {} known or in a corner", others) : "");
}

std::string SamplingText(const Sampling& sampling) {
  return fmt::format(
      "to stay within {}, the database keeps 1 in {} of the fuzzed results, {} and each kernel's {} worst passes; its "
      "totals, findings and pinned results are whole",
      sampling.limit, Grouped(sampling.one_in),
      sampling.failures_one_in == 1 ? "every failure"
                                    : fmt::format("1 in {} of the failures", Grouped(sampling.failures_one_in)),
      kWorstPasses);
}

std::string SummaryText(const RunPlan& plan, const Summary& summary, const std::string& database) {
  std::string text;
  for (const auto& [finding, settings] : OrderedFindings(plan, summary)) {
    text += FindingText(*finding, database, settings->strict);
    if (!summary.findings_saved)
      text +=
          fmt::format("  unsaved its id may be unknown; then use: {}\n", Printable(ReproCommand(*finding, *settings)));
    text += "\n";
  }
  for (const KernelReport& kernel : summary.kernels) text += KernelText(kernel);
  if (!summary.sampling.limit.empty()) text += fmt::format("\n{}", SamplingText(summary.sampling));
  return fmt::format("{}\n{}\n", text, LastLine(plan, summary));
}

}  // namespace attnfuzz
