// Dropping the passing results of old searches, which are nearly all of a database's size.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "db/database.h"

namespace attnfuzz {

struct Pruned {
  struct Run {
    std::string id, started;
    int64_t results = 0;
  };
  std::vector<Run> runs;          // Those that lost results, oldest first.
  std::vector<std::string> live;  // Old enough, but still running.
  int64_t bytes_before = 0, bytes_after = 0;

  int64_t Results() const;
};

// Drops the passing fuzzed results of the runs that last wrote over `seconds` ago, or only counts them. It works in
// short transactions, each of which shrinks the file in place, so it may be stopped at any time.
Pruned Prune(const Database& database, double seconds, bool dry_run);

}  // namespace attnfuzz
