// Handing an array, and the job that merges it, to sbatch.
#pragma once

#include <string>
#include <vector>

#include "base/paths.h"
#include "cluster/array.h"

namespace attnfuzz {

struct SbatchOptions {
  std::vector<std::string> tasks, merge;  // One option each, as "--gres=gpu:1" or "-p gpu".
  std::vector<std::string> setup;         // Shell code for both scripts to run first.
};

struct JobId {
  std::string number;
  std::string cluster;  // Empty unless sbatch was told to choose one.

  std::vector<std::string> CancelCommand() const;
};

struct BatchJob {
  fs::path file;
  std::string script;
  std::vector<std::string> command;
};

// These write nothing. They throw InputError for options or a folder that sbatch would misread.
BatchJob TasksJob(const Array& array, const SbatchOptions& options);
BatchJob CollectJob(const Array& array, const SbatchOptions& options, const JobId& tasks);

// What each task's results may take, so that all stay within `max_file_bytes` or half of the free space.
int64_t TaskBytes(const Array& array, std::optional<int64_t> max_file_bytes);

// Throws InputError unless sbatch is in PATH.
void RequireSbatch();

// Loads each kernel. Returns a warning for each that may load only on a compute node, and throws InputError for others.
std::vector<std::string> CheckKernels(const Array& array, const SbatchOptions& options);

struct Submitted {
  JobId tasks, merge;
};

// Makes the folder and submits both jobs. If it throws InputError, neither is left in the queue, or it says so.
Submitted Submit(const Array& array, const SbatchOptions& options);

}  // namespace attnfuzz
