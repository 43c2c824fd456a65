// The runs in the database, kernel by kernel.
#pragma once

#include <string>
#include <vector>

#include "db/database.h"
#include "db/run_writer.h"
#include "harness/identity.h"

namespace attnfuzz {

// One kernel in one run.
struct Entry {
  int64_t id = 0;
  std::string run, command, status, machine;
  double started = 0;  // Unix time.
  // Its `kernel` is one name for all the entries of a kernel, however each was typed: the latest, or else the absolute
  // one where another kernel has that too.
  EntryInfo info;
  bool has_pinned = false, has_timings = false;
  std::string name;            // As it was stored.
  std::string suite;           // See RunWriter::SetSuite. Empty for `judge`, and in a run of release 1.0.
  std::string covered = "{}";  // JSON, as in the view `totals`.

  bool HasSamples() const { return has_pinned || has_timings; }
  KernelPlace Place() const { return {name, info.settings}; }
};

// In the order in which they were run.
std::vector<Entry> LoadEntries(const Database& database);

}  // namespace attnfuzz
