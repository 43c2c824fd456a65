// Putting runs in the order of the code that they tested, which need not be the order in which they were run.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "history/entries.h"

namespace attnfuzz {

// Keep one for all kernels: it asks git twice for each repository, however many runs there are.
class Ancestry {
 public:
  // `known` holds every entry that Order will see.
  explicit Ancestry(const std::vector<Entry>& known);

  // One kernel's entries, oldest code first. Commits go by git ancestry, a dirty tree right after its commit, and
  // packages by version number. What neither places, such as a commit that git no longer has, goes by the time of the
  // run, and so do runs of the same code.
  std::vector<Entry> Order(std::vector<Entry> entries) const;

 private:
  // For each repository, by full hash. A parent has the lower rank.
  std::vector<std::map<std::string, int64_t>> ranks_;
};

// The commit id without "-dirty".
std::string CleanCommit(const std::string& commit_id);

// A git hash cut to ten digits. Any other id stays whole.
std::string ShortCommit(const std::string& commit_id);

// Whether the entry is a run of a suite, however far it came, and no step of `repro`, `minimize` or `bisect`.
bool IsSuiteRun(const Entry& entry);

// Whether it also came to its end, and has pinned results or timings.
bool IsTracked(const Entry& entry);

}  // namespace attnfuzz
