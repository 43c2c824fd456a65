#include "cli/flags/search_flags.h"

#include <algorithm>
#include <random>

#include "base/machine.h"
#include "cli/flags/case_source.h"
#include "harness/suites.h"

namespace attnfuzz {
namespace {

constexpr double kDefaultSeconds = 60;
constexpr double kNightlySeconds = 600;

}  // namespace

void SearchFlags::Define(Command& command) {
  command.Option("--time", time, "T", "How long to search, such as 30s, 5m or 8h. Default: a minute");
  command.Option("--runs", runs, 1, "How many cases to draw");
  command.Option("-j,--jobs", jobs, 1,
                 "Searches side by side. Default: the usable cores, or as many as fit a GPU's memory");
  command.Option(
      "--seed", seed, 0,
      "With --runs, one job and an empty database, a seed repeats, unless the kernel hangs or is seen to compile");
  command.Flag("--first", first, "Stop at the first finding that is no corner");
  command.Option("--effort", effort, 0, "Multiplies the limit on shrinking one failure. 0 only confirms it");
  command.Option("--feedback", feedback, "A,B",
                 "What guides the search: error, shape, edges, or none. Default: shape,edges");
  command.Option("--max-db", max_db, "SIZE",
                 "Past this size of the database, log a sample. Default: once the run takes half of the free space");
  kernels.Define(command);
}

RunPlan SearchFlags::Resolve(const Context& context) const {
  RunPlan plan{.command = "fuzz", .database = context.db, .search = true, .runs = runs, .first = first};
  plan.seed = seed.value_or(std::random_device()() % 1'000'000'000);
  plan.effort = static_cast<double>(effort.value_or(1));
  if (!feedback.empty()) plan.feedback = Feedback::Parse(feedback);
  if (!time.empty() || !plan.runs) plan.seconds = time.empty() ? kDefaultSeconds : ParseDuration(time, "--time");
  plan.jobs = static_cast<int>(std::min({jobs.value_or(UsableCores()), plan.runs.value_or(INT64_MAX), int64_t{4096}}));
  plan.fits_jobs = !jobs;
  if (!max_db.empty()) plan.room.max_file_bytes = ParseSize(max_db, "--max-db");
  plan.kernels = kernels.Resolve({"cpu.*"});
  return plan;
}

std::vector<Case> NightlySuite(const RunPlan& plan) {
  return plan.seconds >= kNightlySeconds && !plan.runs ? ReadSuite("drift") : std::vector<Case>();
}

}  // namespace attnfuzz
