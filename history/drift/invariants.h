// Invariants that have stopped or started to hold, from one search to the next.
#pragma once

#include <vector>

#include "history/entries.h"
#include "invariants/tally.h"

namespace attnfuzz {

struct InvariantChange {
  InvariantId invariant;
  Entry before, after;
  PairTally old_tally, new_tally;

  bool IsWorse() const { return new_tally.differ > 0; }
};

// Compares each kernel's latest search in `news` with the latest of other code in `olds` that drew the same kind of
// cases on the same device. Both are in the order in which they were run.
std::vector<InvariantChange> InvariantChanges(const std::vector<Entry>& olds, const std::vector<Entry>& news);

// "batch stopped holding: 0 of 310 pairs differed, and now 41 of 298 do".
std::string InvariantChangeText(const InvariantChange& change);

}  // namespace attnfuzz
