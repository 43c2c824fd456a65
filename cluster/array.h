// A search spread over the tasks of a Slurm job array, and the shared folder through which they work:
//
//   array.json, task.sh, merge.sh    What was asked for.
//   start.db                         The corpus and the open findings that every task starts from.
//   tasks/TASK/ATTEMPT/PART.db       What an attempt logged since its last part. A requeue begins a new attempt.
//   logs/task-TASK.log, merge.log
//
// A part appears whole, by a rename, and never changes, so nothing here needs a file lock to be right.
#pragma once

#include <string>
#include <vector>

#include "base/json_text.h"
#include "base/paths.h"
#include "campaign/plan.h"
#include "db/sqlite.h"

namespace attnfuzz {

struct Array {
  fs::path folder;  // Absolute.
  int64_t tasks = 0;
  double save_seconds = 0;

  // For each task. `database` is where the results end up, `jobs` is 0 for the cores that Slurm grants, `seed` is the
  // first task's, `room` is a task's share, and `pinned` is left to the task.
  RunPlan plan;
  std::string feedback;  // As --feedback gave it.

  json Json() const;
  static Array Read(const std::string& folder);  // Throws InputError.

  fs::path PlanFile() const { return folder / "array.json"; }
  fs::path StartFile() const { return folder / "start.db"; }
  fs::path TaskFolder(int64_t task) const { return folder / "tasks" / std::to_string(task); }
  fs::path TaskLog(int64_t task) const;
  fs::path MergeLog() const { return folder / "merge.log"; }

  // The parts of all of a task's attempts, oldest first.
  std::vector<std::string> Parts(int64_t task) const;
};

// How far a task's attempts have got together.
struct TaskProgress {
  int64_t attempts = 0;  // That saved anything.
  int64_t cases = 0;
  int64_t drawn = 0;  // At least: a case that several kernels ran counts once.
  double seconds = 0;
  std::string status;  // Of the latest attempt's run.

  // Counts a run of `database`. They must come in order.
  void Add(const Connection& database, int64_t run);
};

// The order of reproducers, for merging.
bool IsSimplerCase(const Case& a, const Case& b);

}  // namespace attnfuzz
