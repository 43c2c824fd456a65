#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "cases/recipe/case_text.h"
#include "cli/command.h"
#include "cli/output/text.h"
#include "harness/git.h"
#include "harness/process.h"
#include "history/drift/ancestry.h"
#include "history/drift/track.h"

namespace attnfuzz {
namespace {

struct Arguments {
  DriftRequest request;
  std::string threshold = "5%";
  std::vector<std::string> only;
};

std::string RerunCommand(const Change& change, const DriftStep& step, const Context& context) {
  const std::string db = DatabaseFlag(context.db);
  if (!change.file.empty()) return "attnfuzz judge " + ShellQuote(change.file) + db;
  return fmt::format("attnfuzz {} {} -k {}{}", change.metric == "time" ? "bench" : "repro", IdText(change.case_id),
                     ShellQuote(step.after.info.kernel), db);
}

// Empty unless both runs are of commits in a repository, and the new one descends from the old.
std::string BisectCommand(const DriftStep& step, const Context& context) {
  const EntryInfo &good = step.before.info, &bad = step.after.info;
  if (bad.repo.empty() || good.commit_id == bad.commit_id) return "";
  if (good.commit_id.ends_with("-dirty") || bad.commit_id.ends_with("-dirty")) return "";
  if (!Git(bad.repo, {"merge-base", "--is-ancestor", "--end-of-options", good.commit_id, bad.commit_id})) return "";
  return fmt::format("attnfuzz bisect --drift -k {} --good {} --bad {}{}", ShellQuote(bad.kernel),
                     ShellQuote(ShortCommit(good.commit_id)), ShellQuote(ShortCommit(bad.commit_id)),
                     DatabaseFlag(context.db));
}

// Takes from each comparison with a mark what the one with the previous run has shown already. Returns how many.
std::vector<int64_t> DropRepeats(std::vector<DriftStep>& steps, double threshold) {
  std::vector<int64_t> dropped(steps.size());
  for (size_t i = 1; i < steps.size(); ++i) {
    const DriftStep& first = steps[i - 1];
    if (first.after.id != steps[i].after.id) continue;
    dropped[i] = static_cast<int64_t>(std::erase_if(steps[i].comparison.changes, [&](const Change& change) {
      return std::ranges::any_of(first.comparison.changes, [&](const Change& shown) {
        return shown.metric == change.metric && shown.slice == change.slice && shown.to == change.to &&
               shown.low <= change.factor && change.factor <= shown.high && first.accepted == steps[i].accepted &&
               shown.Alerts(threshold) == change.Alerts(threshold);
      });
    }));
  }
  return dropped;
}

json EntryJson(const Entry& entry) {
  return {{"kernel", entry.info.kernel},
          {"run", entry.run.empty() ? json() : json(entry.run)},
          {"commit_id", entry.info.commit_id}};
}

json ChangeJson(const Change& change, const DriftStep& step, double threshold, const Context& context) {
  json object = {{"kernel", change.kernel},
                 {"metric", change.metric},
                 {"slice", change.slice},
                 {"factor", change.factor},
                 {"interval", {change.low, change.high}},
                 {"worse", change.worse},
                 {"alert", !step.accepted && change.Alerts(threshold)},
                 {"cases", change.cases},
                 {"before", change.before},
                 {"after", change.after},
                 {"since", step.since},
                 {"old", EntryJson(step.before)},
                 {"new", EntryJson(step.after)},
                 {"case_id", IdText(change.case_id)},
                 {"case", CaseJson(ParseCase(change.case_line))},
                 {"rerun", RerunCommand(change, step, context)}};
  if (change.metric == "verdict") object.update({{"from", change.from}, {"to", change.to}, {"moved", change.moved}});
  return object;
}

// Shows the smallest case whose pair differed, on either side.
std::string RerunCommand(const InvariantChange& change, const Context& context) {
  const Case& c = (change.IsWorse() ? change.new_tally : change.old_tally).example.value();
  return fmt::format("attnfuzz {} {} -k {} --invariant {}{}{}", change.IsWorse() ? "minimize" : "repro",
                     ShellQuote(CaseLine(c)), ShellQuote(change.after.info.kernel), kInvariants[change.invariant].name,
                     change.after.info.device.starts_with("cuda") ? " --device cuda" : "", DatabaseFlag(context.db));
}

json InvariantJson(const InvariantChange& change, const Context& context) {
  const auto side = [](const Entry& entry, const PairTally& tally) {
    json object = EntryJson(entry);
    object.update({{"pairs", tally.pairs}, {"differ", tally.differ}});
    return object;
  };
  return {{"kernel", change.after.info.kernel},
          {"invariant", kInvariants[change.invariant].name},
          {"worse", change.IsWorse()},
          {"old", side(change.before, change.old_tally)},
          {"new", side(change.after, change.new_tally)},
          {"rerun", RerunCommand(change, context)}};
}

json DriftJson(const Drift& drift, double threshold, const Context& context) {
  json report = {{"threshold", threshold},    {"changes", json::array()}, {"comparisons", json::array()},
                 {"accepted", json::array()}, {"notes", drift.notes},     {"gaps", drift.gaps}};
  for (const DriftStep& step : drift.steps) {
    const Comparison& comparison = step.comparison;
    report["comparisons"].push_back({{"kernel", step.after.info.kernel},
                                     {"since", step.since},
                                     {"old", EntryJson(step.before)},
                                     {"new", EntryJson(step.after)},
                                     {"paired", comparison.paired},
                                     {"identical", comparison.identical},
                                     {"timed", comparison.timed},
                                     {"notes", comparison.notes}});
    for (const Change& change : comparison.changes)
      report["changes"].push_back(ChangeJson(change, step, threshold, context));
  }
  report["invariants"] = json::array();
  for (const InvariantChange& change : drift.invariants) report["invariants"].push_back(InvariantJson(change, context));
  for (const Entry& entry : drift.accepted) report["accepted"].push_back(EntryJson(entry));
  return report;
}

std::string EntryText(const Entry& entry) {
  return Printable(ShortCommit(entry.info.commit_id)) + (entry.run.empty() ? "" : " (run " + entry.run + ")");
}

void PrintStep(const DriftStep& step, int64_t repeats, double threshold, const Context& context) {
  const Comparison& comparison = step.comparison;
  const bool mark = step.since != "given" && step.since != "previous";
  fmt::print("{}  {}{} -> {}{}\n", Paint(Printable(step.after.info.kernel), Colour::kBold),
             mark ? step.since + " " : "", EntryText(step.before), EntryText(step.after),
             step.accepted ? ", accepted" : "");
  fmt::print("  paired  {}, {} with the same bits{}\n", Counted(comparison.paired, "case"),
             Grouped(comparison.identical),
             step.after.has_timings ? ", " + Grouped(comparison.timed) + " timed by bench" : "");
  for (const std::string& note : comparison.notes) fmt::print("  note    {}\n", Printable(note));
  for (const Change& change : comparison.changes) {
    const std::string label = !change.worse                                ? Paint("better", Colour::kGreen)
                              : !step.accepted && change.Alerts(threshold) ? Paint("WORSE ", Colour::kRed)
                                                                           : Paint("worse ", Colour::kYellow);
    fmt::print("  {}  {}\n", label, ChangeText(change));
    const std::string median =
        fmt::format("median {:.4g} -> {:.4g}{}; ", change.before, change.after, change.metric == "time" ? " ns" : "");
    fmt::print("          {}{}\n", change.metric == "verdict" ? "" : median,
               Printable(RerunCommand(change, step, context)));
  }
  const auto alerts = [&](const Change& change) { return !step.accepted && change.Alerts(threshold); };
  if (const std::string bisect = BisectCommand(step, context);
      !bisect.empty() && std::ranges::any_of(comparison.changes, alerts))
    fmt::print("  blame   {}\n", Printable(bisect));
  if (repeats > 0) fmt::print("  also    {} as above\n", Counted(repeats, "change"));
  if (repeats == 0 && comparison.changes.empty()) fmt::print("  no change\n");
}

void PrintInvariant(const InvariantChange& change, const Context& context) {
  fmt::print("{}  searches of {} -> {}\n  {}  {}\n          {}\n",
             Paint(Printable(change.after.info.kernel), Colour::kBold), EntryText(change.before),
             EntryText(change.after),
             change.IsWorse() ? Paint("worse ", Colour::kYellow) : Paint("better", Colour::kGreen),
             InvariantChangeText(change), Printable(RerunCommand(change, context)));
}

void AddChecks(const Drift& drift, const std::vector<int64_t>& repeats, double threshold, const Context& context) {
  std::list<Check>& checks = context.checks->items;
  context.checks->headline =
      fmt::format("{} at a threshold of {:g}%", Counted(std::ssize(drift.steps), "comparison"), 100 * threshold);
  for (const DriftStep& step : drift.steps) {
    const std::string& kernel = step.after.info.kernel;
    const std::string span = fmt::format("{} -> {}", EntryText(step.before), EntryText(step.after));
    for (const Change& change : step.comparison.changes) {
      const bool alerts = !step.accepted && change.Alerts(threshold);
      checks.push_back(
          {kernel,
           fmt::format("{} since {}{}{}", change.metric, step.since, change.slice.empty() ? "" : ": ", change.slice),
           alerts         ? Check::kFailed
           : change.worse ? Check::kWarned
                          : Check::kPassed,
           ChangeText(change),
           fmt::format("{}\n{}\n{}\n", span, ChangeText(change), RerunCommand(change, step, context))});
    }
    if (!step.comparison.changes.empty() || repeats[&step - drift.steps.data()] > 0) continue;
    checks.push_back({kernel, "drift since " + step.since, Check::kPassed,
                      fmt::format("no change over {}, {}", Counted(step.comparison.paired, "case"), span)});
  }
  for (const InvariantChange& change : drift.invariants) {
    checks.push_back({change.after.info.kernel, fmt::format("invariant {}", kInvariants[change.invariant].name),
                      change.IsWorse() ? Check::kWarned : Check::kPassed, InvariantChangeText(change),
                      RerunCommand(change, context) + "\n"});
  }
  for (const std::string& gap : drift.gaps) checks.push_back({"attnfuzz", "not run", Check::kError, gap});
  for (const std::string& note : drift.notes) checks.push_back({"attnfuzz", "note", Check::kWarned, note});
  for (const Entry& entry : drift.accepted)
    checks.push_back({entry.info.kernel, "accept", Check::kPassed, EntryText(entry)});
}

ExitCode RunDrift(const Arguments& arguments, const Context& context) {
  const double threshold = ParseThreshold(arguments.threshold);
  if (arguments.request.old_name.empty() != arguments.request.new_name.empty()) {
    throw InputError("drift takes two runs or commits, or none: `attnfuzz drift OLD NEW`; `attnfuzz runs` lists them");
  }
  DriftRequest request = arguments.request;
  request.only = Settings::Parse("", {{"only", arguments.only}}).only;
  if (request.accept && !arguments.only.empty())
    throw InputError("--accept marks a whole run as good, so it does not go with --only");
  const Database database(context.db, Database::kExisting);
  Drift drift = TrackDrift(database, request);
  const std::vector<int64_t> repeats = DropRepeats(drift.steps, threshold);
  int64_t alerts = 0;
  for (const DriftStep& step : drift.steps)
    for (const Change& change : step.comparison.changes) alerts += !step.accepted && change.Alerts(threshold) ? 1 : 0;

  if (context.checks != nullptr) AddChecks(drift, repeats, threshold, context);
  if (context.json) {
    PrintJson(DriftJson(drift, threshold, context));
  } else {
    for (size_t i = 0; i < drift.steps.size(); ++i) PrintStep(drift.steps[i], repeats[i], threshold, context);
    for (const InvariantChange& change : drift.invariants) PrintInvariant(change, context);
    for (const std::string& note : drift.notes) fmt::print("note: {}\n", Printable(note));
    for (const Entry& entry : drift.accepted)
      fmt::print("accepted {} at {}\n", Printable(entry.info.kernel), EntryText(entry));
    if (alerts > 0) {
      fmt::print("\n{} at a threshold of {:g}%. `attnfuzz bisect` finds the commit, and --accept moves the mark.\n",
                 Counted(alerts, "alert"), 100 * threshold);
    }
  }
  FinishOutput();
  for (const std::string& gap : drift.gaps) fmt::print(stderr, "attnfuzz: {}\n", Printable(gap));
  return alerts > 0 ? kExitFound : drift.gaps.empty() ? kExitClean : kExitBadInput;
}

}  // namespace

Action DefineDrift(Command& command) {
  auto& arguments = command.Make<Arguments>();
  DriftRequest& request = arguments.request;
  command.Positional(
      "OLD", request.old_name, Command::kOptional,
      "A run or a commit, by any unique prefix or git name. Default: the run before each kernel's latest");
  command.Positional("NEW", request.new_name, Command::kOptional, "The run or commit to compare with it");
  command.Option("--threshold", arguments.threshold, "SHARE", "Exit 1 for what is worse by more. Default: 5%");
  command.Repeated("-k,--kernel", request.kernels, "KERNEL", "Only these kernels; globs work");
  command.Repeated("--only", arguments.only, "CASES", "Compare only these cases, such as dtype=f16 kv_len<=1024");
  command.Flag("--accept", request.accept, "Mark the newer run as good: later runs are also compared with it");
  command.Option("--baseline", request.baseline, "FILE", "Keep that mark in a text file, and not in the database");
  command.ReportsChecks();
  command.Examples({"attnfuzz drift", "attnfuzz drift v1.2 HEAD --threshold 2%",
                    "attnfuzz drift --accept --baseline attnfuzz.baseline"});
  return [&](const Context& context) { return RunDrift(arguments, context); };
}

}  // namespace attnfuzz
