// All that a comparison needs of one kernel in one run.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "cases/recipe/case.h"
#include "history/entries.h"

namespace attnfuzz {

// One repetition of `bench`.
struct Repetition {
  double ns;  // Of one call.
  double calibration_ns;
};

// What is known of one case.
struct Sample {
  std::shared_ptr<const Case> c;
  std::optional<Outcome> outcome;  // Empty if it was only timed.
  std::string file;                // The recording, if it was judged.
  std::vector<Repetition> repetitions;
};

struct Snapshot {
  Entry entry;
  std::map<uint64_t, Sample> samples;  // By case id.
};

// Reads pinned results and timings, never the fuzzed rows. Keep one for many entries: it parses each case once.
class SnapshotReader {
 public:
  explicit SnapshotReader(const Database& database) : database_(database) {}

  Snapshot Read(const Entry& entry);

  // Null if no run in the database was asked for it.
  std::shared_ptr<const Case> FindCase(uint64_t id);

 private:
  const Database& database_;
  std::unordered_map<uint64_t, std::shared_ptr<const Case>> cases_;
};

}  // namespace attnfuzz
