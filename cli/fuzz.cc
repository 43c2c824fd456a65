#include <algorithm>
#include <random>

#include "cli/case_source.h"
#include "cli/kernel_flags.h"
#include "cli/summary.h"

namespace attnfuzz {
namespace {

constexpr double kDefaultSeconds = 60;
constexpr double kNightlySeconds = 600;  // A run this long replays the suite `drift` first, so that nights compare.

struct Arguments {
  KernelFlags kernels;
  std::string time, feedback;
  std::optional<int64_t> runs, jobs, seed, effort;
  bool first = false;
};

ExitCode Fuzz(const Arguments& arguments, const Context& context) {
  Plan plan{
      .command = "fuzz", .database = context.db, .search = true, .runs = arguments.runs, .first = arguments.first};
  plan.seed = arguments.seed.value_or(std::random_device()() % 1'000'000'000);
  plan.effort = static_cast<double>(arguments.effort.value_or(1));
  if (!arguments.feedback.empty()) plan.feedback = Feedback::Parse(arguments.feedback);
  if (!arguments.time.empty() || !plan.runs)
    plan.seconds = arguments.time.empty() ? kDefaultSeconds : ParseDuration(arguments.time, "--time");
  plan.jobs = static_cast<int>(
      std::min({arguments.jobs.value_or(UsableCores()), plan.runs.value_or(INT64_MAX), int64_t{4096}}));
  plan.kernels = arguments.kernels.Resolve({"cpu.*"}, 1);
  if (plan.seconds >= kNightlySeconds && !plan.runs) plan.pinned = ReadSuite("drift");
  return Conclude(plan, RunWithProgress(plan), context);
}

}  // namespace

Action DefineFuzz(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Option("--time", arguments.time, "T", "How long to search, such as 30s, 5m or 8h. Default: a minute");
  command.Option("--runs", arguments.runs, 1, "How many cases to draw");
  command.Option("-j,--jobs", arguments.jobs, 1, "Searches side by side. Default: the usable cores");
  command.Option("--seed", arguments.seed, 0, "With --runs, one job and an empty database, a seed repeats exactly");
  command.Flag("--first", arguments.first, "Stop at the first finding that is no corner");
  command.Option("--effort", arguments.effort, 0, "Multiplies the limit on shrinking one failure. 0 only confirms it");
  command.Option("--feedback", arguments.feedback, "A,B",
                 "What guides the search: error, shape, edges, or none. Default: all");
  arguments.kernels.Define(command);
  command.Examples({"attnfuzz fuzz -k mine.py:attention --time 5m",
                    "attnfuzz fuzz -k torch.flash -k torch.math --only dtype=f16 --time 8h"});
  return [&](const Context& context) { return Fuzz(arguments, context); };
}

}  // namespace attnfuzz
