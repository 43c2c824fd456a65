#include "cluster/submit.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/words.h"
#include "campaign/inheritance.h"
#include "campaign/subject.h"
#include "cluster/shipper.h"
#include "db/disk.h"
#include "harness/catalog.h"
#include "recordings/disk.h"
#include "triage/known.h"

namespace attnfuzz {
namespace {

constexpr double kSpareMinutes = 10;  // To load the kernels, finish shrinking and save.
constexpr int64_t kEmptyDatabaseBytes = 128 << 10;

// "-p gpu" is two words, and "--comment=a b" is one.
void AddOption(std::vector<std::string>& command, const std::string& text) {
  const std::string option(Trim(text));
  if (option.size() < 2 || !option.starts_with('-'))
    throw InputError("'{}' is no option of sbatch; give one such as --sbatch=--gres=gpu:1", text);
  const size_t end = option.find_first_of(" =");
  const bool split = end != std::string::npos && option[end] == ' ';
  command.push_back(split ? option.substr(0, end) : option);
  if (split) command.emplace_back(Trim(option.substr(end)));
}

// An option with a long name and perhaps a letter. sbatch also takes the start of a name, as in --part=gpu.
bool IsOption(std::string_view text, std::string_view name, char letter = '\0') {
  const std::string_view option = Trim(text), given = option.substr(0, option.find_first_of(" ="));
  if (!option.starts_with("--")) return option.size() > 1 && option[1] == letter;
  return given.size() > 3 && name.starts_with(given.substr(2));
}

bool IsTimeLimit(std::string_view option) { return IsOption(option, "time", 't'); }

// Those without which a cluster may refuse any job. The merge needs none of the tasks' GPUs or cores.
bool AppliesToMerge(std::string_view option) {
  return IsOption(option, "account", 'A') || IsOption(option, "partition", 'p') || IsOption(option, "qos", 'q') ||
         IsOption(option, "clusters", 'M') || IsOption(option, "reservation") || IsOption(option, "wckey") ||
         IsTimeLimit(option);
}

double TaskMinutes(const RunPlan& plan) { return std::ceil(plan.seconds.value_or(0) / 60) + kSpareMinutes; }

// A job without a limit gets the partition's default, which may be minutes. The tasks' limit is one that the partition
// allows, so Slurm may lower a longer one as far as that.
void AddMergeTime(std::vector<std::string>& command, const Array& array) {
  // All err on the slow side.
  constexpr double kCoreBytesPerSecond = 1e6, kMergedBytesPerSecond = 1e7, kUsualCores = 16;
  const RunPlan& plan = array.plan;
  auto bytes = static_cast<double>(plan.room.shipped_bytes.value());
  if (plan.seconds)
    bytes = std::min(bytes, *plan.seconds * (plan.jobs > 0 ? plan.jobs : kUsualCores) * kCoreBytesPerSecond);
  if (plan.runs)
    bytes =
        std::min(bytes, static_cast<double>(*plan.runs) * static_cast<double>(std::ssize(plan.kernels) * kResultBytes));
  const double minutes =
      std::ceil(bytes * static_cast<double>(array.tasks) / kMergedBytesPerSecond / 60) + kSpareMinutes;
  command.push_back(fmt::format("--time={:.0f}", minutes));
  if (minutes > TaskMinutes(plan)) command.push_back(fmt::format("--time-min={:.0f}", TaskMinutes(plan)));
}

// A path as one of sbatch's patterns.
std::string Pattern(const fs::path& path) {
  if (path.string().find('\\') != std::string::npos)
    throw InputError("Slurm cannot write logs under {}, for its backslash; give --folder", path.string());
  return boost::replace_all_copy(path.string(), "%", "%%");
}

std::string Script(const Array& array, const SbatchOptions& options, std::string_view role) {
  std::string script = options.setup.empty() ? "#!/bin/bash\n" : "#!/bin/bash -l\n";  // A profile defines `module`.
  script += "set -e\n";
  for (const std::string& line : options.setup) script += line + "\n";
  return fmt::format("{}exec {} slurm {} {}\n", script, ShellQuote(ProgramPath()), role, ShellQuote(array.folder));
}

// Each open finding comes with the last run that met it, and none of that run's results.
void WriteStart(const Array& array) {
  const Database database(array.plan.database, Database::kCreate);  // Now is the time to learn that it cannot be.
  if (access(array.plan.database.c_str(), W_OK) != 0)
    throw InputError("cannot write {}: {}", array.plan.database, std::strerror(errno));
  const StableView view(database);
  Selection start{
      .runs = std::set<int64_t>(), .first_sequence = Selection::kNoResults, .inheritance = std::set<std::string>()};
  for (const Settings& settings : array.plan.kernels) {
    const KernelPast past = LoadPast(database, settings);
    for (const std::string& name : past.names) {
      start.inheritance->insert(name);
      Statement row = database.Query(R"(
          SELECT run, max(updated) FROM _finding f JOIN _sighting ON finding = f.id JOIN _run ON number = run
          WHERE fixed_in IS NULL AND kernel = ? GROUP BY f.id)",
                                     name);
      while (row.Next()) start.runs->insert(row.Int(0));
    }
  }
  WriteExtract(array.StartFile(), database, start);
  fs::permissions(array.StartFile(), fs::perms::owner_write | fs::perms::group_write | fs::perms::others_write,
                  fs::perm_options::remove);
}

// It answers "NUMBER" or "NUMBER;CLUSTER".
JobId Sbatch(const BatchJob& job, std::string_view what) {
  WriteTextFile(job.file, job.script);
  const Finished finished = RunProgram({.arguments = job.command});
  const std::vector<std::string> lines = Split(finished.output, "\n");
  const std::vector<std::string> id = Split(lines.empty() ? "" : lines.back(), ";");
  if (!finished.ok || id.empty() || id[0].find_first_not_of("0123456789") != std::string::npos)
    throw InputError("sbatch did not take {}: {}", what, Trim(finished.errors + finished.output));
  fmt::print(stderr, "{}", finished.errors);
  return {id[0], id.size() > 1 ? id[1] : ""};
}

bool Cancel(const JobId& job) {
  try {
    return RunProgram({.arguments = job.CancelCommand()}).ok;
  } catch (const InputError&) {
    return false;
  }
}

bool NeedsGpu(const Settings& settings, const Target& target, const std::string& error) {
  const std::string text = Lowercase(fmt::format("{} {} {}", settings.device, target.device, error));
  return std::ranges::any_of(std::array{"cuda", "gpu", "nvidia"},
                             [&](const char* word) { return text.find(word) != std::string::npos; });
}

}  // namespace

std::vector<std::string> JobId::CancelCommand() const {
  std::vector<std::string> command = {"scancel", number};
  if (!cluster.empty()) command.push_back("--clusters=" + cluster);
  return command;
}

// The results lie in the folder, and after the merge in the database as well.
int64_t TaskBytes(const Array& array, std::optional<int64_t> max_file_bytes) {
  const int64_t free = std::min(FreeBytes(array.folder), FreeBytes(array.plan.database)) / 2;
  if (!max_file_bytes) return free / 2 / array.tasks;
  const int64_t taken = std::max(FileBytes(array.plan.database), kEmptyDatabaseBytes);  // It may not exist yet.
  return std::clamp<int64_t>(*max_file_bytes - taken, 0, free) / array.tasks;
}

BatchJob TasksJob(const Array& array, const SbatchOptions& options) {
  BatchJob job{array.folder / "task.sh",
               Script(array, options, "--task"),
               {"sbatch", "--parsable", "--job-name=attnfuzz", fmt::format("--array=0-{}", array.tasks - 1),
                "--requeue", "--open-mode=append", "--output=" + Pattern(array.folder) + "/logs/task-%a.log"}};
  const RunPlan& plan = array.plan;
  if (plan.seconds) job.command.push_back(fmt::format("--time={:.0f}", TaskMinutes(plan)));
  if (plan.jobs > 0) job.command.push_back(fmt::format("--cpus-per-task={}", plan.jobs * plan.kernels.front().threads));
  for (const std::string& option : options.tasks) AddOption(job.command, option);
  job.command.push_back(job.file);
  return job;
}

BatchJob CollectJob(const Array& array, const SbatchOptions& options, const JobId& tasks) {
  BatchJob job{array.folder / "merge.sh",
               Script(array, options, "--collect"),
               {"sbatch", "--parsable", "--job-name=attnfuzz-merge", "--dependency=afterany:" + tasks.number,
                "--requeue", "--open-mode=append", "--output=" + Pattern(array.MergeLog())}};
  if (std::ranges::none_of(options.tasks, IsTimeLimit) && std::ranges::none_of(options.merge, IsTimeLimit))
    AddMergeTime(job.command, array);
  for (const std::string& option : options.tasks) {
    if (AppliesToMerge(option)) AddOption(job.command, option);
  }
  // Given several clusters, sbatch would choose again, and the number would there be another job's.
  if (!tasks.cluster.empty()) job.command.push_back("--clusters=" + tasks.cluster);
  for (const std::string& option : options.merge) AddOption(job.command, option);
  job.command.push_back(job.file);
  return job;
}

void RequireSbatch() {
  if (FindProgram("sbatch")) return;
  throw InputError("sbatch is not in PATH; run this on a Slurm login node, or use `attnfuzz fuzz` on one machine");
}

std::vector<std::string> CheckKernels(const Array& array, const SbatchOptions& options) {
  std::vector<std::string> warnings;
  for (const Settings& settings : array.plan.kernels) {
    if (!KnownFindings::Of(settings).OnBareIds({}).text.empty())
      throw InputError("{} has an id alone on a line; `attnfuzz fuzz` with that file gives the line that replaces it",
                       settings.known);
    const Target target = FindTarget(settings);
    std::atomic<int64_t> stalls = 0;
    std::optional<Subject> subject;
    try {
      subject.emplace(settings, TriageOptions{.out_of_time = [] { return false; }}, stalls, [] { return false; });
    } catch (const InputError& error) {
      const bool lacks_gpu = NeedsGpu(settings, target, error.what()) && access("/dev/nvidiactl", F_OK) != 0;
      if (!lacks_gpu && options.setup.empty())
        throw InputError("{}\nIf it loads only on the compute nodes, pass --no-check", error.what());
      warnings.push_back(fmt::format("{} is unchecked, since it does not load here, {}: {}", settings.kernel,
                                     lacks_gpu ? "without a GPU" : "without --setup", error.what()));
      continue;
    }
    Random random(array.plan.seed);
    subject->CheckSearchable(random);
  }
  return warnings;
}

Submitted Submit(const Array& array, const SbatchOptions& options) {
  const BatchJob job = TasksJob(array, options);
  std::error_code error;
  fs::create_directories(array.folder.parent_path(), error);
  const bool made = fs::create_directory(array.folder, error);
  if (!error && !fs::is_empty(array.folder, error))
    throw InputError("{} is not empty; give --folder a new one", array.folder.string());
  if (!error) fs::create_directory(array.TaskLog(0).parent_path(), error);
  if (error) throw InputError("cannot make {}: {}", array.folder.string(), error.message());
  JobId tasks;
  try {
    WriteStart(array);
    WriteTextFile(array.PlanFile(), DumpJson(array.Json(), 2) + "\n");
    tasks = Sbatch(job, "the array");
  } catch (const InputError&) {  // So that the same --folder can be tried again.
    for (const fs::path& file : {array.StartFile(), array.PlanFile(), job.file, array.TaskLog(0).parent_path()})
      fs::remove(file, error);
    if (made) fs::remove(array.folder, error);
    throw;
  }
  try {
    return {tasks, Sbatch(CollectJob(array, options, tasks), "the merge job")};
  } catch (const InputError& refusal) {
    throw InputError("{}\nThe array, job {}, {}; --merge-sbatch gives the merge job its options", refusal.what(),
                     tasks.number, Cancel(tasks) ? "was cancelled" : "is still queued");
  }
}

}  // namespace attnfuzz
