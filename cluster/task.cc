#include "cluster/task.h"

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/machine.h"
#include "base/paths.h"
#include "base/words.h"
#include "campaign/inheritance.h"
#include "cluster/shipper.h"
#include "db/disk.h"
#include "harness/interrupt.h"
#include "harness/process.h"

namespace attnfuzz {
namespace {

constexpr double kUrgentSeconds = 2;  // The least time between parts, unless --save-every is less.
constexpr int kLastTries = 3;

// A folder on the node's own disk.
class Scratch {
 public:
  Scratch() : path_(MakeTemporaryFolder(EnvironmentOr("SLURM_TMPDIR", EnvironmentOr("TMPDIR", "/tmp")))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    if (!kept_) fs::remove_all(path_, ignored);
  }

  std::string DatabasePath() const { return path_ + "/task.db"; }
  void Keep() { kept_ = true; }

 private:
  std::string path_;
  bool kept_ = false;
};

// Making a folder is atomic, so no two attempts ever share a number.
std::pair<int64_t, fs::path> ClaimAttempt(const fs::path& task_folder) {
  std::error_code error;
  fs::create_directories(task_folder, error);
  for (int64_t attempt = 0; !error; ++attempt) {
    const fs::path folder = task_folder / fmt::format("{:04}", attempt);
    if (fs::create_directory(folder, error)) return {attempt, folder};
  }
  throw InputError("cannot write in {}: {}", task_folder.string(), error.message());
}

// Fills the local database with what the array started from, and with what this task has learned since.
TaskProgress Inherit(const Array& array, int64_t task, const std::string& path) {
  const Database local(path, Database::kCreate);
  Transaction transaction(local);
  Selection no_results{.first_sequence = Selection::kNoResults, .inheritance = std::set<std::string>()};
  {
    const Database start(array.StartFile(), Database::kExisting);
    for (const Settings& settings : array.plan.kernels) no_results.inheritance->merge(LoadPast(start, settings).names);
  }
  MergeFile(local, array.StartFile(), IsSimplerCase, no_results);
  const int64_t inherited = local.QueryInt("SELECT max(number) FROM _run").value_or(0);
  for (const std::string& part : array.Parts(task)) {
    try {
      MergeFile(local, part, IsSimplerCase, no_results);
    } catch (const InputError& error) {
      fmt::print(stderr, "attnfuzz: {}; going on without it\n", error.what());
    }
  }
  FinishMerge(local);
  transaction.Commit();
  TaskProgress progress;
  for (Statement run = local.Query("SELECT number FROM _run WHERE number > ? ORDER BY number", inherited); run.Next();)
    progress.Add(local, run.Int(0));
  return progress;
}

// Where Slurm does not confine a task to its cores, only its variables tell them.
int GrantedCores() {
  for (const char* name : {"SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"}) {
    const char* text = std::getenv(name);
    const double cores = text == nullptr ? 0 : ParseNumber(text).value_or(0);
    if (cores >= 1) return static_cast<int>(std::min<double>(cores, UsableCores()));
  }
  return UsableCores();
}

RunPlan WhatIsLeft(const Array& array, int64_t task, const TaskProgress& done) {
  RunPlan plan = array.plan;
  // An attempt that was stopped at its very end still gets a moment, so that the task is seen to finish.
  if (plan.seconds) *plan.seconds = std::max(*plan.seconds - done.seconds, std::min(*plan.seconds, 1.0));
  if (plan.runs) *plan.runs = std::max<int64_t>(*plan.runs - done.drawn, 1);
  if (auto& share = plan.room.shipped_bytes) {
    int64_t left = *share;
    for (const std::string& part : array.Parts(task)) left -= FileBytes(part);
    share = std::max(left, *share / 16);
  }
  plan.fits_jobs = plan.jobs == 0;
  if (plan.jobs == 0) plan.jobs = std::max(1, GrantedCores() / plan.kernels.front().threads);
  plan.jobs = static_cast<int>(std::min<int64_t>(plan.jobs, plan.runs.value_or(plan.jobs)));
  return plan;
}

bool TryToShip(Shipper& shipper) {
  try {
    shipper.Ship();
    return true;
  } catch (const InputError& error) {
    fmt::print(stderr, "attnfuzz: {}\n", error.what());
    return false;
  }
}

// Returns the child's wait status.
int ShipUntilItEnds(pid_t child, Shipper& shipper, double save_seconds) {
  int status = 0;
  bool told = false;
  double shipped = Now(), looked = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (WasInterrupted() && !std::exchange(told, true)) {
      kill(child, SIGTERM);
      TryToShip(shipper);  // SIGKILL may come before the search has wound down.
    }
    usleep(20'000);
    bool due = Now() - shipped >= save_seconds;
    if (!due && Now() - std::max(shipped, looked) >= kUrgentSeconds) {
      looked = Now();
      due = shipper.HasUrgentNews();
    }
    if (due) {
      TryToShip(shipper);
      shipped = Now();
    }
  }
  return status;
}

}  // namespace

int RunTask(const Array& array, int64_t task, const std::function<int(RunPlan)>& search) {
  CatchInterrupts();
  Scratch scratch;
  const TaskProgress done = Inherit(array, task, scratch.DatabasePath());
  if (done.status == "finished") {
    fmt::print("task {} has already finished\n", task);
    return 0;
  }
  if (WasInterrupted()) throw Interrupted();
  const auto [attempt, destination] = ClaimAttempt(array.TaskFolder(task));
  RunPlan plan = WhatIsLeft(array, task, done);
  plan.database = scratch.DatabasePath();
  plan.seed += attempt * array.tasks + task;
  fmt::print("task {}, attempt {} on {}: seed {}{}\n", task, attempt, HostName(), plan.seed,
             plan.seconds ? fmt::format(", {:.1f}s left", *plan.seconds) : "");

  // A connection must not be open across a fork, so the child waits until the shipper has seen the database unused.
  auto [ours, theirs] = SocketPair();
  const pid_t child = ForkBoundChild();
  if (child == 0) {
    ours = FileDescriptor();
    char none = 0;
    const int code = read(theirs.get(), &none, 1) == 0 ? search(plan) : 3;
    std::fflush(nullptr);
    _exit(code);
  }
  const Database local(scratch.DatabasePath(), Database::kCreate);
  Shipper shipper(local, destination);
  ours = FileDescriptor();
  const int status = ShipUntilItEnds(child, shipper, array.save_seconds);
  for (int tries = 1; !TryToShip(shipper); ++tries, sleep(2)) {
    if (tries < kLastTries) continue;
    scratch.Keep();
    throw InputError("the last results are only in {} on {}; `attnfuzz merge` takes that file", scratch.DatabasePath(),
                     HostName());
  }
  if (!WIFEXITED(status)) throw InternalError("the search died of {}", DescribeExit(status));
  return WEXITSTATUS(status) == 1 ? 0 : WEXITSTATUS(status);
}

}  // namespace attnfuzz
