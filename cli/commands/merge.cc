#include "db/merge.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/paths.h"
#include "cli/command.h"
#include "cli/output/text.h"
#include "harness/interrupt.h"
#include "triage/minimizer.h"

namespace attnfuzz {
namespace {

// Without the target itself, which a glob may well have caught.
std::vector<std::string> CheckedSources(const std::vector<std::string>& paths, const std::string& target) {
  std::vector<std::string> sources;
  for (const std::string& path : paths) {
    CheckSource(path);
    if (std::error_code missing; !fs::equivalent(path, target, missing)) sources.push_back(path);
  }
  if (sources.empty()) throw InputError("{} is the target itself; name another target with --db", paths.front());
  if (sources.size() < paths.size())
    fmt::print(stderr, "attnfuzz: leaving out {}, which is the target\n", Printable(target));
  return sources;
}

ExitCode Merge(const std::vector<std::string>& paths, const Context& context) {
  const double start = Now();
  const std::vector<std::string> sources = CheckedSources(paths, context.db);
  const Database target(context.db, Database::kCreate);
  Merged merged;
  try {
    Transaction transaction(target);
    for (const std::string& source : sources)
      merged += MergeFile(target, source, [](const Case& a, const Case& b) { return Simpler(a, b); });
    if (merged.Any()) FinishMerge(target);
    transaction.Commit();
  } catch (const InputError& error) {
    throw InputError("{}; nothing was merged", error.what());
  }
  const double seconds = Now() - start;
  const std::string count = Counted(std::ssize(sources), "database");
  if (context.json) {
    PrintJson({{"sources", sources.size()},
               {"changed", merged.Any()},
               {"new_runs", merged.new_runs},
               {"updated_runs", merged.updated_runs},
               {"results", merged.results},
               {"new_findings", merged.new_findings},
               {"seconds", seconds}});
  } else if (merged.Any()) {
    fmt::print("merged {} into {}: {}, {} updated, {}, {} in {} ({}/s)\n", count, Printable(context.db),
               Counted(merged.new_runs, "new run"), Grouped(merged.updated_runs),
               Counted(merged.new_findings, "new finding"), Counted(merged.results, "result"), Duration(seconds),
               Grouped(static_cast<int64_t>(static_cast<double>(merged.results) / seconds)));
  } else {
    fmt::print("nothing new in {}; {} is unchanged\n", count, Printable(context.db));
  }
  return kExitClean;
}

}  // namespace

Action DefineMerge(Command& command) {
  auto& sources = command.Make<std::vector<std::string>>();
  command.Positionals("DB", sources, Command::kRequired, "The databases to add to that of --db: all of them, or none");
  command.Examples({"attnfuzz merge laptop.db nodes/*.db --db all.db"});
  return [&](const Context& context) { return Merge(sources, context); };
}

}  // namespace attnfuzz
