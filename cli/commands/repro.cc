#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/json_text.h"
#include "base/words.h"
#include "cli/flags/kernel_flags.h"
#include "cli/flags/sanitize.h"
#include "cli/output/progress.h"
#include "cli/output/summary.h"
#include "db/disk.h"
#include "emit/emit.h"
#include "harness/identity.h"
#include "harness/interrupt.h"
#include "harness/process.h"
#include "recordings/disk.h"
#include "triage/retry.h"

namespace attnfuzz {
namespace {

struct Arguments {
  KernelFlags kernels;
  std::string source, emit, output, sanitize;
};

// A stored finding that fails as it did keeps its id and its explanation.
void Recognize(const Finding& stored, RunPlan& plan, Summary& summary) {
  for (size_t n = 0; n < summary.kernels.size(); ++n) {
    KernelReport& kernel = summary.kernels[n];
    if (!IsSameKernel(stored.kernel, stored.settings, plan.kernels[n])) continue;
    const bool clears = kernel.results.size() == 1 &&
                        Clears(stored.kind, kernel.results[0].second.verdict, kernel.results[0].second.figures);
    plan.may_be_undecided = clears && plan.kernels.size() == 1;
    if (clears && !stored.fixed) {
      kernel.notes.push_back(
          fmt::format("finding {} passes here; `attnfuzz fuzz -k {}` marks it as fixed if the code has changed",
                      stored.id, ShellQuote(kernel.entry.kernel)));
    }
    for (Finding& finding : kernel.findings) {
      if (finding.kind != stored.kind) continue;
      Finding recognized = stored;
      recognized.ratio = finding.ratio;
      recognized.detail = finding.detail;
      recognized.count = 1;
      recognized.fixed = false;
      if (!finding.others.empty()) recognized.others = finding.others;
      finding = recognized;
    }
  }
}

Language ParseLanguage(const std::string& text) {
  const std::string word = Lowercase(text);
  if (word == "python" || word == "py") return Language::kPython;
  if (word == "cpp" || word == "c++") return Language::kCpp;
  throw InputError("--emit takes python or cpp, not '{}'", text);
}

// The keys of a run's report, though none is logged, and what was written.
json EmittedJson(const Emitted& emitted, const Finding& finding, const std::string& file, double seconds) {
  json report = {{"run", nullptr},
                 {"cases", 1},
                 {"seconds", seconds},
                 {"findings", json::array()},
                 {"verdict", Name(emitted.result.verdict)}};
  if (IsFailure(emitted.result.verdict)) report["findings"].push_back(FindingJson(finding));
  report[file.empty() ? "program" : "file"] = file.empty() ? emitted.text : file;
  return report;
}

// Succeeds if the program is written, whether or not the case fails.
ExitCode EmitProgram(const Arguments& arguments, const Context& context) {
  const double start = Now();
  const Language language = ParseLanguage(arguments.emit);
  const NamedCases named = FindCases(arguments.source, context.db);
  const std::vector<Settings> kernels = arguments.kernels.RerunPlan("repro", named, context).kernels;
  if (named.cases.size() != 1)
    throw InputError("--emit takes one case, but {} holds {}", arguments.source, named.cases.size());
  if (kernels.size() != 1) throw InputError("--emit takes one kernel: name it with -k");
  CheckNotDatabase(arguments.output, context.db);
  const std::string& kernel = kernels.front().kernel;
  const std::optional<Finding> stored =
      named.finding && IsSameKernel(named.kernel, named.settings, kernels.front()) ? named.finding : std::nullopt;
  const Emitted emitted = Emit(language, kernels.front(), named.cases.front(), stored, arguments.output);

  const Result& result = emitted.result;
  if (!arguments.output.empty()) WriteTextFile(arguments.output, emitted.text);
  if (context.json) {
    const bool same = stored && stored->kind == result.verdict;
    Finding finding = same ? *stored : Finding{.kernel = kernel, .kind = result.verdict, .c = named.cases.front()};
    finding.invariant = result.invariant;
    finding.ratio = result.figures.ratio;
    finding.detail = result.Detail();
    PrintJson(EmittedJson(emitted, finding, arguments.output, Now() - start));
  } else if (arguments.output.empty()) {
    fmt::print("{}", emitted.text);
  }
  fmt::print(stderr, "Wrote {} for {}, whose verdict on the case is {}{}\n",
             arguments.output.empty() ? "a program" : arguments.output, kernel, Name(result.verdict),
             IsFailure(result.verdict) ? "" : ": there is no failure to show");
  return kExitClean;
}

ExitCode Rerun(RunPlan& plan, const NamedCases& named, const Context& context) {
  Summary summary = RunWithProgress(plan);
  if (named.finding) Recognize(*named.finding, plan, summary);
  // Whenever its case fails, so does repro.
  for (Settings& settings : plan.kernels) settings.strict = true;

  return Conclude(plan, summary, context);
}

ExitCode Repro(const Arguments& arguments, const Context& context) {
  if (!arguments.emit.empty() && !arguments.sanitize.empty())
    throw InputError("--sanitize and --emit do not go together: run the emitted program under compute-sanitizer");
  if (!arguments.emit.empty() && context.checks != nullptr)
    throw InputError("--emit writes a program, and has no outcome for --junit or --markdown");
  if (!arguments.emit.empty()) return EmitProgram(arguments, context);
  if (!arguments.output.empty()) throw InputError("-o names the program that --emit writes: add --emit python or cpp");
  const NamedCases named = FindCases(arguments.source, context.db);
  RunPlan plan = arguments.kernels.RerunPlan("repro", named, context);
  plan.shrink = false;
  return UnderSanitizer(arguments.sanitize, plan, [&] { return Rerun(plan, named, context); });
}

}  // namespace

Action DefineRepro(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Positional("ID|CASE", arguments.source, Command::kRequired,
                     "The id of a finding or a case, a line of JSON, or a file of it");
  command.Option("--emit", arguments.emit, "python|cpp",
                 "Write a program that needs no attnfuzz and fails while the kernel gets the case wrong");
  command.Option("-o,--output", arguments.output, "FILE", "Where --emit writes. Default: standard output");
  DefineSanitize(command, arguments.sanitize);
  arguments.kernels.Define(command);
  command.ReportsChecks();
  command.Examples({"attnfuzz repro 3f9a1c", "attnfuzz repro 3f9a1c --emit python -o bug.py",
                    "attnfuzz repro 3f9a1c --sanitize=racecheck",
                    R"(attnfuzz repro '{"dtype":"f16","q_len":8,"kv_len":65,"head_dim":64}' -k cpu.flash)"});
  return [&](const Context& context) { return Repro(arguments, context); };
}

}  // namespace attnfuzz
