#include "history/bisect/bisect.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "base/paths.h"
#include "cli/flags/case_source.h"
#include "cli/flags/kernel_flags.h"
#include "cli/output/text.h"
#include "harness/interrupt.h"
#include "harness/suites.h"
#include "history/drift/ancestry.h"
#include "history/drift/compare.h"

namespace attnfuzz {
namespace {

struct Arguments {
  KernelFlags kernels;
  std::string source, good, bad = "HEAD", build, threshold, metric;
  std::vector<std::string> cases;
  std::optional<int64_t> tries;
  bool drift = false, incremental = false;
};

void CheckUsage(const Arguments& arguments) {
  if (arguments.drift != arguments.source.empty())
    throw InputError("bisect takes either the id of a finding (`attnfuzz findings` lists them) or --drift");
  if (arguments.good.empty()) throw InputError("name a commit from before the change with --good");
  if (arguments.drift && arguments.tries) throw InputError("--tries is for a finding, not for --drift");
  if (!arguments.drift && !(arguments.threshold.empty() && arguments.metric.empty() && arguments.cases.empty()))
    throw InputError("--threshold, --metric and --cases are for --drift");
  if (arguments.kernels.Texts().contains("commit"))
    throw InputError("bisect logs each step under its own commit: leave out --commit");
  const std::vector<std::string> metrics = MetricNames();
  if (!arguments.metric.empty() && std::ranges::count(metrics, arguments.metric) == 0)
    throw InputError("--metric is one of {}, not '{}'", fmt::join(metrics, ", "), arguments.metric);
}

Settings TheOne(const std::vector<Settings>& kernels) {
  if (kernels.size() != 1) throw InputError("bisect takes one kernel: name it with -k");
  return kernels.front();
}

// A kernel that the database tracks in a repository keeps the settings of its last run. If it is the only one, it
// needs no -k.
Settings DriftingKernel(const KernelFlags& flags, const std::string& database) {
  std::map<std::string, Entry> tracked;
  if (Database::Exists(database)) {
    for (const Entry& entry : LoadEntries(Database(database, Database::kExisting))) {
      if (IsTracked(entry) && !entry.info.repo.empty() && entry.command != "judge") tracked[entry.info.kernel] = entry;
    }
  }
  const auto recalled = [&](const Entry& entry) {
    return TheOne(flags.ResolveStored(entry.name, entry.info.settings));
  };
  if (!flags.HasKernels() && tracked.size() == 1) return recalled(tracked.begin()->second);
  const Settings named = TheOne(flags.Resolve());
  for (const auto& [kernel, entry] : tracked) {
    if (IsSameKernel(entry.name, entry.info.settings, named)) return recalled(entry);
  }
  return named;
}

void PlanDrift(const Arguments& arguments, BisectPlan& plan) {
  const double threshold = ParseThreshold(arguments.threshold.empty() ? "5%" : arguments.threshold);
  std::vector<Case> given;
  if (!arguments.cases.empty()) given = CaseSources{arguments.cases}.Resolve(plan.database);
  const auto add = [&](const std::string& metric, const std::string& suite) {
    plan.criteria.push_back(DriftCriterion(given.empty() ? ReadSuite(suite) : given, metric, threshold));
  };
  if (arguments.metric != "time") add(arguments.metric, "drift");
  if (arguments.metric == "time" || arguments.metric.empty()) add("time", "bench");
  plan.settings = DriftingKernel(arguments.kernels, plan.database);
}

void PlanFinding(const Arguments& arguments, BisectPlan& plan) {
  const NamedCases named = FindCases(arguments.source, plan.database);
  if (named.cases.size() != 1) {
    throw InputError("{} holds {}; name one, or pass them with --drift --cases", arguments.source,
                     Counted(std::ssize(named.cases), "case"));
  }
  plan.criteria.push_back(FindingCriterion(named.cases.front(), named.finding, arguments.tries));
  plan.settings = TheOne(arguments.kernels.ResolveFor(named));
}

std::string CommitText(const Revision& commit) { return ShortCommit(commit.id) + " " + Printable(commit.subject); }

void PrintStep(const BisectStep& step) {
  fmt::print(stderr, "{:<5} {}\n      {}\n", Name(step.assessment.mark), CommitText(step.commit),
             Printable(step.assessment.detail));
}

void PrintBlame(const Blame& blame) {
  if (blame.candidates.size() == 1) {
    fmt::print("The first bad commit is {}\n", Paint(CommitText(blame.candidates.front()), Colour::kBold));
  } else {
    fmt::print("The first bad commit is one of these {}, since all but the newest were skipped:\n",
               blame.candidates.size());
    for (const Revision& commit : blame.candidates) fmt::print("  {}\n", CommitText(commit));
  }
  fmt::print("  sought  {}\n", Printable(blame.reason));
  fmt::print("  steps   {}, each logged as a run\n", blame.steps.size());
  if (const fs::path log = blame.steps.front().log; !log.empty())
    fmt::print("  logs    {}\n", Printable(log.parent_path().string()));
}

json BlameJson(const Blame& blame, const std::string& kernel) {
  const auto named = [](const Revision& commit) { return json{{"commit_id", commit.id}, {"subject", commit.subject}}; };
  json value = blame.candidates.size() == 1 ? named(blame.candidates.front())
                                            : json{{"commit_id", nullptr}, {"subject", nullptr}};
  value["kernel"] = kernel;
  value["sought"] = blame.reason;
  for (const Revision& commit : blame.candidates) value["candidates"].push_back(named(commit));
  for (const BisectStep& step : blame.steps) {
    json& item = value["steps"].emplace_back(named(step.commit));
    item["result"] = Name(step.assessment.mark);
    item["detail"] = step.assessment.detail;
    item["run"] = step.run;
    item["log"] = step.log.empty() ? json() : json(step.log);
  }
  return value;
}

ExitCode RunBisect(const Arguments& arguments, const Context& context) {
  CheckUsage(arguments);
  BisectPlan plan{.database = context.db,
                  .good = arguments.good,
                  .bad = arguments.bad,
                  .build = arguments.build,
                  .incremental = arguments.incremental,
                  .on_step = PrintStep};
  arguments.drift ? PlanDrift(arguments, plan) : PlanFinding(arguments, plan);
  CatchInterrupts();
  const Blame blame = Bisect(plan);
  context.json ? PrintJson(BlameJson(blame, plan.settings.kernel)) : PrintBlame(blame);
  if (blame.candidates.size() == 1) return kExitClean;
  throw InputError("skipped commits hide the first bad one; run it again with a --build that works on them");
}

}  // namespace

Action DefineBisect(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Positional("ID|CASE", arguments.source, Command::kOptional, "A finding, or any case that fails at --bad");
  command.Flag("--drift", arguments.drift, "Look for a change in verdicts, error or time instead");
  command.Option("--good", arguments.good, "COMMIT", "A commit from before the change");
  command.Option("--bad", arguments.bad, "COMMIT", "A later commit that has it. Default: HEAD");
  command.Option("--build", arguments.build, "CMD",
                 "A shell command that builds the kernel, run at the top of the tree");
  command.Flag("--incremental", arguments.incremental, "Keep ignored files from one build to the next");
  command.Option("--tries", arguments.tries, 1, "Passes that make a commit good. Default: 3, or 200 or more if flaky");
  command.Option("--threshold", arguments.threshold, "X%", "How much worse than --good is bad. Default: 5%");
  command.Option(
      "--metric", arguments.metric, "M",
      "verdict, rms, bias, lse_error, time, or dq_rms, dk_bias and the like. Default: the first that got worse");
  command.Repeated("--cases", arguments.cases, "SUITE|FILE", "What --drift runs. Default: drift, or bench for time");
  arguments.kernels.Define(command);
  command.Examples({"attnfuzz bisect 3f9a1c --good v1.2 --bad HEAD",
                    "attnfuzz bisect --drift -k build/libmine.so --good v1.2 --build 'make -j8' --threshold 2%"});
  return [&](const Context& context) { return RunBisect(arguments, context); };
}

}  // namespace attnfuzz
