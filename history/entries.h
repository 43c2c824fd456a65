// The runs in the database, kernel by kernel.
#pragma once

#include <string>
#include <vector>

#include "db/database.h"
#include "db/run_writer.h"

namespace attnfuzz {

// One kernel in one run.
struct Entry {
  int64_t id = 0;
  std::string run, command, status, machine;
  double started = 0;  // Unix time.
  EntryInfo info;
  bool has_pinned = false, has_timings = false;
};

// In the order in which they were run.
std::vector<Entry> LoadEntries(const Database& database);

}  // namespace attnfuzz
