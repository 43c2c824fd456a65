#include "db/prune.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "cli/command.h"
#include "cli/output/text.h"
#include "harness/settings.h"

namespace attnfuzz {
namespace {

constexpr size_t kListedRuns = 20;

struct Arguments {
  std::string older_than = "7d", max_db;
  bool dry_run = false;
};

void PrintText(const Arguments& arguments, const Pruned& pruned) {
  const bool by_size = !arguments.max_db.empty();
  std::vector<std::vector<std::string>> rows = {{"run", "started", by_size ? "results" : "passing results"}};
  for (const Pruned::Run& run : pruned.runs) rows.push_back({run.id, run.started, Grouped(run.results)});
  if (!pruned.runs.empty() && pruned.runs.size() <= kListedRuns) PrintTable(rows);
  for (const std::string& run : pruned.live) fmt::print("left run {}, which is still going\n", Printable(run));
  const std::string noun = by_size ? "fuzz result" : "passing fuzz result";
  const std::string which =
      Printable(fmt::format("older than {}{}", arguments.older_than, by_size ? " or beyond " + arguments.max_db : ""));
  if (pruned.runs.empty()) return fmt::print("no {}s {} to drop\n", noun, which);
  const auto megabytes = [](int64_t bytes) { return static_cast<double>(bytes) / 1e6; };
  fmt::print("{} {} of {} {}{}\n", arguments.dry_run ? "would drop" : "dropped", Counted(pruned.Results(), noun),
             Counted(std::ssize(pruned.runs), "run"), which,
             arguments.dry_run ? ""
                               : fmt::format("; the file went from {:.1f} MB to {:.1f} MB",
                                             megabytes(pruned.bytes_before), megabytes(pruned.bytes_after)));
}

ExitCode PruneDatabase(const Arguments& arguments, const Context& context) {
  const std::string& age = arguments.older_than;
  const bool zero = age.starts_with('0') && age.find_first_not_of("0smhd") == std::string::npos;
  PruneOptions options{.seconds = zero ? 0 : ParseDuration(age, "--older-than"), .dry_run = arguments.dry_run};
  if (!arguments.max_db.empty()) options.max_bytes = ParseSize(arguments.max_db, "--max-db");
  const Pruned pruned = Prune(context.db, options);
  if (!context.json) {
    PrintText(arguments, pruned);
    return kExitClean;
  }
  json runs = json::array();
  for (const Pruned::Run& run : pruned.runs)
    runs.push_back({{"run", run.id}, {"started", run.started}, {"results", run.results}});
  PrintJson({{"dry_run", arguments.dry_run},
             {"results", pruned.Results()},
             {"runs", runs},
             {"live", pruned.live},
             {"bytes_before", pruned.bytes_before},
             {"bytes_after", pruned.bytes_after}});
  return kExitClean;
}

}  // namespace

Action DefinePrune(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Option("--older-than", arguments.older_than, "T",
                 "Only runs that ended this long ago, such as 12h, or 0 for all. Default: 7d");
  command.Option("--max-db", arguments.max_db, "SIZE",
                 "Then drop the oldest runs' fuzz results of every verdict, until the file is this small");
  command.Flag("--dry-run", arguments.dry_run, "Say what would be dropped, and change nothing");
  command.Examples({"attnfuzz prune --older-than 2d --dry-run", "attnfuzz prune --max-db 20GB"});
  return [&](const Context& context) { return PruneDatabase(arguments, context); };
}

}  // namespace attnfuzz
