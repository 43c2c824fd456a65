// Finding the slices in which a figure moved. This is statistics alone: it knows nothing of kernels or metrics.
#pragma once

#include <optional>
#include <vector>

#include "history/drift/slices.h"

namespace attnfuzz {

// How one case moved. All are natural logarithms of ratios.
struct Move {
  double size = 0;
  double noise = 0;  // The standard deviation to expect of `size`, before any is seen.
  double least = 0;  // A shift below this is not worth reporting.
};

struct NoiseModel {
  double trust = 4;       // How many cases Move::noise counts for, beside the scatter that is seen.
  double shared = 0;      // How far all of a run's cases may move together by chance. Intervals are this much wider.
  double chance = 0.002;  // That noise gives any shift at all, in all the slices together.
  double fewest = 3;      // Cases in a slice.
};

struct Shift {
  const Slice* slice;
  CaseSet cases;  // Those that it was measured on.
  double mean, margin;
};

// `moves` has an element for each case, which is empty where there is nothing to compare.
std::vector<Shift> FindShifts(const std::vector<Slice>& slices, const std::vector<std::optional<Move>>& moves,
                              const NoiseModel& model);

// A few simple slices that between them hold every marked case, and few others. Each comes with the marked cases
// that it is the first to hold.
std::vector<std::pair<const Slice*, CaseSet>> Cover(const std::vector<Slice>& slices, CaseSet marked);

}  // namespace attnfuzz
