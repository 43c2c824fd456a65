// What a minimized failure depends on, found by trying its neighbours.
#pragma once

#include <string>

#include "db/finding.h"
#include "triage/minimizer.h"

namespace attnfuzz {

// Lengths up to this only give a fault room to show, and are no feature.
inline constexpr int64_t kSmallLength = 4;

// Sets a finding's `features`, `needs`, `region` and `corner` from its case. `max_score` is the case's largest score.
// `needs` says only what the neighbours showed.
void FindNeeds(Finding& finding, double max_score, const ShrinkProblem& problem);

// Whether the case has something that models rarely do.
bool IsCorner(const Case& c, double max_score);

// Whether a feature is an exact size or a remainder.
bool IsNarrowFeature(const std::string& feature);

}  // namespace attnfuzz
