// What a minimized failure depends on, found by trying its neighbours.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "db/finding.h"
#include "fuzz/minimizer.h"

namespace attnfuzz {

// Sets a finding's `features`, `needs`, `region` and `corner` from its case. `max_score` is the case's largest score.
void FindNeeds(Finding& finding, double max_score, const ShrinkProblem& problem);

// Whether the case has something that models rarely do.
bool IsCorner(const Case& c, double max_score);

// A clause that holds outside a region, leaving out sizes that nearly every case has. Empty if nothing is left.
std::string Outside(const Domain& region);

// Whether `special` is taken to be `general`'s fault again, with more needs.
bool Subsumes(const Finding& general, const Finding& special);

// Whether a failure of kind `seen` can come from the fault behind a finding of kind `found`.
bool KindExplains(Verdict found, Verdict seen);

// A message without its numbers, to group those that differ only in them.
std::string Signature(std::string_view message);

// Sets `id`, which survives a new seed or a smaller case.
void NameFinding(Finding& finding);

// Adds a finding to a list, joining it with any of the same cause.
void JoinFinding(std::vector<Finding>& findings, Finding finding);

}  // namespace attnfuzz
