// Telling whether two failures have one cause, from what each needs.
#pragma once

#include <string>
#include <vector>

#include "cases/domain.h"
#include "db/finding.h"

namespace attnfuzz {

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
