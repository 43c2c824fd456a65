// Which runs are of the same cases.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "history/drift/snapshot.h"

namespace attnfuzz {

bool IsBench(const Entry& entry);

// Whether their figures are of one kind: times from one kind of machine, or errors from one device.
bool AreAlike(const Entry& a, const Entry& b);

// The cases of `reference` that `run` lacks, apart from those that a search had no time for.
int64_t CountNotRun(const Snapshot& reference, const Snapshot& run);

// Keep one for many entries: it reads the ids of each once.
class SuiteIndex {
 public:
  explicit SuiteIndex(const Database& database) : database_(database) {}

  // Of the cases that it ran.
  const std::set<uint64_t>& Ids(const Entry& entry);

  // The share of the cases of `entry` that `other` has too.
  double Shared(const Entry& entry, const Entry& other);

  // Whether both were asked for the same cases, or ran mostly the same ones, as after a few were added to a suite.
  bool AreSame(const Entry& a, const Entry& b);

  // The last of one kernel's `runs`, and then the last of each other suite that was run since its code changed.
  std::vector<Entry> Current(const std::vector<Entry>& runs);

  // The first candidate that is like `entry` and has `enough` of its cases, or else the nearest to that.
  const Entry* Partner(const Entry& entry, const std::vector<Entry>& candidates, double enough);

 private:
  const Database& database_;
  std::map<int64_t, std::set<uint64_t>> ids_;
};

}  // namespace attnfuzz
