// Merging what the tasks of an array have saved so far, and summing it up.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cluster/array.h"
#include "db/finding.h"
#include "db/merge.h"

namespace attnfuzz {

struct Collected {
  struct Task : TaskProgress {
    std::string last_words;  // The last line of its log, unless it finished.
  };
  struct KernelTotals {
    std::string kernel, commit_id;
    int64_t passed = 0, undecided = 0, refused = 0, failed = 0;
  };

  Merged merged;  // By this call.
  std::vector<Task> tasks;
  std::vector<KernelTotals> kernels;
  std::vector<Finding> findings;  // With the counts of this array alone, those that fail it first.
  int64_t failing = 0;
  bool has_unjudged = false;                  // See Kernel::unjudged.
  Sampling sampling;                          // The thinnest of any task.
  std::vector<std::string> fixed;             // Ids.
  std::vector<std::string> unreadable;        // A message for each part that was left out.
  std::map<std::string, std::string> doubts;  // By kernel: why it has not passed, even with no failing finding.
};

// Each part is a transaction of its own, so this can run beside a search, be killed, and be repeated.
Collected Collect(const Array& array, const std::string& database);

}  // namespace attnfuzz
