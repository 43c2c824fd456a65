// What the files of the merge share.
#pragma once

#include <map>

#include "db/merge.h"

namespace attnfuzz {

// One run, as both files have it.
struct RunPair {
  int64_t theirs = 0, ours = 0;            // Its numbers.
  int64_t their_cases = 0, our_cases = 0;  // By its totals, before the merge.
  bool newer = false;                      // Whether the source has the later snapshot.
  std::map<int64_t, int64_t> entries;      // Our id, by the source's.
};

struct MergeJob {
  const Database& target;
  const Connection& source;
  const CaseOrder& simpler;
  const Selection& selection;
  Merged merged;
};

// Adds the results that the target has never had, with their cases, terms and timings.
void MergeResults(MergeJob& job, const RunPair& run);

// Takes the sightings and the fixes of a run of which the source has the later snapshot.
void MergeFindings(MergeJob& job, const RunPair& run);

}  // namespace attnfuzz
