// Dropping the results of old searches, which are nearly all of a database's size.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace attnfuzz {

struct PruneOptions {
  double seconds = 0;                // A run that last wrote longer ago loses its passing fuzzed results.
  std::optional<int64_t> max_bytes;  // While the file is larger, the oldest run loses those of every verdict.
  bool dry_run = false;              // Only counts.
};

struct Pruned {
  struct Run {
    std::string id, started;
    int64_t results = 0;
  };
  std::vector<Run> runs;          // Those that lost results, oldest first.
  std::vector<std::string> live;  // Would have, but are still running.
  int64_t bytes_before = 0, bytes_after = 0;

  int64_t Results() const;
};

// It works in short transactions, each of which shrinks the file in place, so it may be stopped at any time. It needs
// no free space. The database must not be open in this process.
Pruned Prune(const std::string& path, const PruneOptions& options);

}  // namespace attnfuzz
