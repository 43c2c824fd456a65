#include "cli/summary.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <nlohmann/json.hpp>
#include <system_error>

#include "cases/case_text.h"
#include "cli/finding_text.h"
#include "cli/text.h"
#include "harness/interrupt.h"

namespace attnfuzz {
namespace {

using nlohmann::json;

constexpr double kQuietProgressSeconds = 60;  // Where standard error is no terminal.
constexpr size_t kShownRefusals = 5;

int64_t Judged(const Totals& totals) { return totals.Cases() - totals.Count(Verdict::kRefused); }

std::string ProgressText(const Summary& summary) {
  int64_t findings = 0, undecided = 0, refused = 0;
  for (const KernelReport& kernel : summary.kernels) {
    findings += std::ssize(kernel.findings);
    undecided += kernel.totals.Count(Verdict::kUndecided), refused += kernel.totals.Count(Verdict::kRefused);
  }
  const double cases = static_cast<double>(summary.Cases()), percent = 100 / std::max(cases, 1.0);
  return fmt::format("{}  {}  {}/s  {:.0f}% undecided  {:.0f}% refused  {}{}", Duration(summary.seconds),
                     Counted(summary.Cases(), "case"),
                     Grouped(static_cast<int64_t>(cases / std::max(summary.seconds, 0.1))),
                     percent * static_cast<double>(undecided), percent * static_cast<double>(refused),
                     Counted(findings, "finding"), summary.locked ? "  waiting for the database" : "");
}

// A run outlives its terminal, so it neither waits for standard error nor minds that it has gone.
void Show(const std::string& text) {
  pollfd errors = {STDERR_FILENO, POLLOUT};
  if (poll(&errors, 1, 0) == 1 && errors.revents == POLLOUT) std::fputs(text.c_str(), stderr);
}

void SurviveClosedStreams() {
  std::signal(SIGPIPE, [](int) {});  // SIG_IGN would be inherited by the kernels.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);  // Or one of our pipes would get its number.
  }
}

// Reruns a finding without the database.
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

std::string CoveredText(const Covered& covered) {
  std::vector<std::string> parts;
  for (const char* field : {"dtype", "form", "causal", "mask"}) {
    if (!covered.counts.contains(field)) return "";
    std::vector<std::string> words;
    for (const auto& [word, count] : covered.counts.at(field)) words.push_back(word);
    parts.push_back(fmt::format("{}={}", field, fmt::join(words, ",")));
  }
  for (const char* size : {"batch", "q_heads", "q_len", "kv_len", "head_dim"})
    parts.push_back(fmt::format("{}<={}", size, covered.largest.at(size)));
  return fmt::to_string(fmt::join(parts, " "));
}

void PrintKernel(const KernelReport& kernel) {
  const Totals& totals = kernel.totals;
  const auto line = [](std::string_view name, const std::string& value) {
    if (!value.empty()) fmt::print("  {:<10} {}\n", name, Printable(value));
  };
  std::vector<std::string> counts = {Grouped(totals.Count(Verdict::kPass)) + " passed"};
  for (const auto& [count, name] : {std::pair(totals.Failed(), "failed"),
                                    {totals.Count(Verdict::kUndecided), "undecided"},
                                    {totals.Count(Verdict::kRefused), "refused"},
                                    {totals.skipped, "skipped"}}) {
    if (count > 0 || name != std::string_view("skipped")) counts.push_back(fmt::format("{} {}", Grouped(count), name));
  }
  const std::string& commit = kernel.entry.commit_id;
  const std::string short_commit =
      commit.size() >= 40 && !kernel.entry.repo.empty() ? commit.substr(0, 10) + commit.substr(40) : commit;
  fmt::print("{} at {}: {}", Paint(Printable(kernel.entry.kernel), Colour::kBold), Printable(short_commit),
             fmt::join(counts, ", "));
  fmt::print("{}\n", totals.Count(Verdict::kPass) == 0
                         ? ""
                         : fmt::format("; highest passing ratio {:.3g}", totals.max_ratios[0]));

  line("allows", kernel.entry.allow);
  for (const std::string& note : kernel.notes) line("note", note);
  line("covered", CoveredText(kernel.covered));
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const auto& [option, reason] : kernel.never_drawn) by_reason[reason].push_back(option);
  const char* label = "never drew";
  for (const auto& [reason, options] : by_reason)
    line(std::exchange(label, ""), fmt::format("{} ({})", fmt::join(options, " "), reason));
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
  if (kernel.unrepeatable > 0)
    line("varies", fmt::format("{} of {} gave other bits, within the budget", Grouped(kernel.unrepeatable),
                               Counted(kernel.repeats, "repeated call")));
  if (2 * totals.Count(Verdict::kUndecided) > Judged(totals))
    line("warning", "over half of the cases were undecided: their inputs can show little");
  for (const std::string& id : kernel.fixed) line("fixed", fmt::format("finding {} no longer fails", id));
  if (!kernel.passes_only.value_or("").empty()) {
    line("passes", "--only " + ShellQuote(*kernel.passes_only));
  } else if (!kernel.learned.empty()) {
    line("takes", "--only " + ShellQuote(kernel.learned));
  }
}

// Failures first, then known ones, then corners.
std::vector<std::pair<const Finding*, const Settings*>> OrderedFindings(const Plan& plan, const Summary& summary) {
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

void PrintSummary(const Plan& plan, const Summary& summary, const Context& context) {
  int64_t failing = 0, others = 0;
  for (const auto& [finding, settings] : OrderedFindings(plan, summary)) {
    fmt::print("{}", FindingText(*finding, context.db, settings->strict));
    if (!summary.findings_saved)
      fmt::print("  unsaved its id may be unknown; then use: {}\n", Printable(ReproCommand(*finding, *settings)));
    fmt::print("\n");
    ++(FailsRun(*finding, *settings) ? failing : others);
  }
  for (const KernelReport& kernel : summary.kernels) PrintKernel(kernel);
  fmt::print("\nrun {}{}: {} in {}{}, {}{}\n", summary.run, summary.interrupted ? " (interrupted)" : "",
             Counted(summary.Cases(), "case"), Duration(summary.seconds),
             plan.search ? fmt::format(" from seed {}", plan.seed) : "",
             failing > 0 ? Paint(Counted(failing, "finding"), Colour::kRed) : "no findings",
             others > 0 ? fmt::format(", {} known or in a corner", others) : "");
}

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

}  // namespace

Summary RunWithProgress(const Plan& plan) {
  CatchInterrupts();
  SurviveClosedStreams();
  const bool live = isatty(STDERR_FILENO) != 0;
  double next_line = kQuietProgressSeconds;
  bool was_locked = false;
  Summary summary = RunCampaign(plan, [&](const Summary& so_far) {
    if (live) {
      Show(fmt::format("\r{}\033[K", ProgressText(so_far)));
    } else if (so_far.seconds >= next_line || so_far.locked != was_locked) {
      next_line = so_far.seconds + kQuietProgressSeconds, was_locked = so_far.locked;
      Show(ProgressText(so_far) + "\n");
    }
  });
  if (live) Show("\r\033[K");
  return summary;
}

json SummaryJson(const Plan& plan, const Summary& summary) {
  json findings = json::array(), kernels = json::array();
  for (const auto& [finding, settings] : OrderedFindings(plan, summary)) {
    findings.push_back(FindingJson(*finding));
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
          {"kernels", kernels}};
}

ExitCode Conclude(const Plan& plan, const Summary& summary, const Context& context) {
  try {
    context.json ? PrintJson(SummaryJson(plan, summary)) : PrintSummary(plan, summary, context);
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
    if (Judged(kernel.totals) > 0) continue;
    const char* reason = kernel.totals.Cases() > 0   ? "it refused every case"
                         : kernel.totals.skipped > 0 ? "every case was skipped"
                                                     : "no case was run";
    throw InputError(fmt::format("nothing was judged on {}: {}", kernel.entry.kernel, reason));
  }
  if (summary.interrupted && !plan.search) throw Interrupted();  // Some pinned cases never ran.
  return kExitClean;
}

}  // namespace attnfuzz
