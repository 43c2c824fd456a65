#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "base/json_text.h"
#include "base/paths.h"
#include "base/words.h"
#include "cli/flags/search_flags.h"
#include "cli/output/collect_text.h"
#include "cli/output/progress.h"
#include "cli/output/summary.h"
#include "cli/output/text.h"
#include "cluster/submit.h"
#include "cluster/task.h"
#include "harness/process.h"

namespace attnfuzz {
namespace {

constexpr int64_t kMaxTasks = 4'000'001;  // The most that Slurm can be set up for.

struct Arguments {
  SearchFlags search;
  SbatchOptions sbatch;
  std::optional<int64_t> tasks;
  std::string folder, save_every, collect, task;
  bool dry_run = false, no_check = false;
};

Array ArrayOf(const Arguments& arguments, const Context& context) {
  if (!arguments.tasks) throw InputError("say how many tasks to submit with --tasks");
  if (*arguments.tasks > kMaxTasks) throw InputError("--tasks takes at most {}", Grouped(kMaxTasks));
  Database::Exists(context.db);  // Refuses a file that is something else.
  Array array{.tasks = *arguments.tasks, .plan = arguments.search.Resolve(context)};
  array.feedback = arguments.search.feedback;
  array.plan.database = fs::absolute(context.db);
  if (!arguments.search.jobs) array.plan.jobs = 0;
  // A hundred parts a task is few enough for a shared file system.
  array.save_seconds = arguments.save_every.empty() ? std::clamp(array.plan.seconds.value_or(6000) / 100, 10.0, 300.0)
                                                    : ParseDuration(arguments.save_every, "--save-every");
  const std::string name =
      fmt::format("{:%Y%m%d-%H%M%S}-{:04x}", std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now()),
                  std::random_device()() % 0x10000);
  array.folder =
      arguments.folder.empty() ? fs::path(array.plan.database + ".slurm") / name : fs::absolute(arguments.folder);
  if (!array.folder.has_filename()) array.folder = array.folder.parent_path();
  array.plan.room = {.shipped_bytes = TaskBytes(array, array.plan.room.max_file_bytes)};
  return array;
}

std::string CommandText(const std::vector<std::string>& command) {
  std::string text;
  for (const std::string& word : command) text += (text.empty() ? "" : " ") + ShellQuote(word);
  return text;
}

void ShowJobs(const Array& array, const std::vector<BatchJob>& jobs, const Context& context) {
  if (context.json) {
    json objects = json::array();
    for (const BatchJob& job : jobs)
      objects.push_back({{"file", job.file.string()}, {"script", job.script}, {"command", job.command}});
    return PrintJson({{"folder", array.folder.string()}, {"array", array.Json()}, {"jobs", objects}});
  }
  std::string text = fmt::format("==> {}\n{}\n", array.PlanFile().string(), DumpJson(array.Json(), 2));
  for (const BatchJob& job : jobs) text += fmt::format("\n==> {}\n{}", job.file.string(), job.script);
  for (const BatchJob& job : jobs) text += "\n$ " + CommandText(job.command);
  fmt::print("{}\n", Printable(text, true));
}

ExitCode SubmitArray(const Arguments& arguments, const Context& context) {
  const Array array = ArrayOf(arguments, context);
  const std::vector<BatchJob> jobs = {TasksJob(array, arguments.sbatch),
                                      CollectJob(array, arguments.sbatch, {"ARRAY_JOB"})};
  if (!arguments.dry_run) RequireSbatch();
  if (!arguments.no_check) {
    for (const std::string& warning : CheckKernels(array, arguments.sbatch))
      fmt::print(stderr, "attnfuzz: {}\n", Printable(warning, true));
  }
  if (arguments.dry_run) {
    ShowJobs(array, jobs, context);
    return kExitClean;
  }
  const auto [tasks, merge] = Submit(array, arguments.sbatch);
  if (context.json) {
    PrintJson({{"folder", array.folder.string()},
               {"array_job", tasks.number},
               {"merge_job", merge.number},
               {"cluster", tasks.cluster.empty() ? json() : json(tasks.cluster)},
               {"tasks", array.tasks},
               {"seed", array.plan.seed},
               {"summary", array.MergeLog().string()}});
    return kExitClean;
  }
  fmt::print("submitted {} from seed {} as job {}{}, and job {} to merge them into {}\n", Counted(array.tasks, "task"),
             array.plan.seed, tasks.number, tasks.cluster.empty() ? "" : " on " + Printable(tasks.cluster),
             merge.number, Printable(context.db));
  fmt::print("  summary  {}\n  so far   attnfuzz slurm --collect {}\n  stop     {}\n",
             Printable(array.MergeLog().string()), Printable(ShellQuote(array.folder)),
             Printable(CommandText(tasks.CancelCommand())));
  return kExitClean;
}

ExitCode Work(const std::string& folder, const Context& context) {
  const Array array = Array::Read(folder);
  const char* text = std::getenv("SLURM_ARRAY_TASK_ID");
  const double index = text == nullptr ? -1 : ParseNumber(text).value_or(-1);
  if (index < 0 || index >= static_cast<double>(array.tasks) || index != std::floor(index))
    throw InputError("--task needs SLURM_ARRAY_TASK_ID, from 0 to {}", array.tasks - 1);
  const std::vector<Case> pinned = index == 0 ? NightlySuite(array.plan) : std::vector<Case>();
  return static_cast<ExitCode>(RunTask(array, static_cast<int64_t>(index), [&](RunPlan plan) {
    plan.pinned = pinned;
    // This process has no `main` to report to.
    return ReportingErrors([&] { return Conclude(plan, RunWithProgress(plan), {array.plan.database, context.json}); });
  }));
}

ExitCode Slurm(const Arguments& arguments, const Context& context) {
  if (arguments.collect.empty() && context.checks != nullptr)
    throw InputError("--junit and --markdown go with --collect");
  if (arguments.collect.empty() && arguments.task.empty()) return SubmitArray(arguments, context);
  if (arguments.tasks || arguments.dry_run || arguments.search.kernels.HasKernels() ||
      (!arguments.collect.empty() && !arguments.task.empty())) {
    throw InputError("--collect and --task each work on an array that was submitted before, and take only its folder");
  }
  if (!arguments.task.empty()) return Work(arguments.task, context);
  const Array array = Array::Read(arguments.collect);
  Context into = context;
  if (!context.db_is_given) into.db = array.plan.database;
  return ConcludeArray(array, Collect(array, into.db), into);
}

}  // namespace

Action DefineSlurm(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Option("--tasks", arguments.tasks, 1, "The size of the array. --time, --runs and --jobs are for each task");
  command.Repeated(
      "--sbatch", arguments.sbatch.tasks, "OPTION",
      "One option of sbatch for the tasks. The merge job shares the account, partition, QOS and time limit");
  command.Repeated("--merge-sbatch", arguments.sbatch.merge, "OPTION", "One option of sbatch for the merge job");
  command.Repeated("--setup", arguments.sbatch.setup, "CODE", "Shell code to run first, such as 'module load cuda'");
  command.Option("--folder", arguments.folder, "DIR", "A new folder that all nodes share. Default: one in DB.slurm/");
  command.Option("--save-every", arguments.save_every, "T",
                 "How often a task copies results back. Default: a hundredth of --time, from 10s to 5m");
  command.Flag("--no-check", arguments.no_check, "Do not load the kernels before submitting");
  command.Flag("--dry-run", arguments.dry_run, "Show the plan, the scripts and the sbatch commands, and stop");
  command.Option("--collect", arguments.collect, "DIR",
                 "Merge what an array has saved so far, and sum it up. This is the merge job");
  command.Option("--task", arguments.task, "DIR", "Be task $SLURM_ARRAY_TASK_ID of an array. This is what Slurm runs");
  arguments.search.Define(command);
  command.ReportsChecks();
  command.Examples({"attnfuzz slurm --tasks 64 --time 8h -k mine.py:attention --device cuda --sbatch=--gres=gpu:1",
                    "attnfuzz slurm --collect attnfuzz.db.slurm/20260101-220000-3f9a"});
  return [&](const Context& context) { return Slurm(arguments, context); };
}

}  // namespace attnfuzz
