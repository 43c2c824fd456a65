// The sets of cases in which a finding's failures lie.
#pragma once

#include <string>
#include <vector>

#include "cases/recipe/domain.h"

namespace attnfuzz {

// Whether the term is of the form "field >= number".
bool IsLowerBound(const Term& term);

// The ways in which a region may hold a case: as drawn, as a kernel with the domain `native` got it, or by one of its
// sequences or steps.
std::vector<Case> Views(const Case& c, const Domain& native);

// Goes by the call that is judged. Unlike a domain, a region asks nothing of the calls before it.
bool HoldsAny(const Domain& region, const std::vector<Case>& views);

// The cases with the options of this one, and no smaller: the region of a failure that was not shrunk.
std::string RegionAround(const Case& c);

// The region with its bounds moved, and its other clauses dropped, as far as it takes to hold the case or the other
// one.
std::string Widened(const Domain& region, const Case& c);
std::string Widened(const Domain& region, const Domain& other);

// A clause that holds outside a region. It leaves out sizes that nearly every case has, and is empty if nothing is
// left.
std::string Outside(const Domain& region);

// The same for a user, of a failure seen in that form. It leaves out as little as it can, and goes by those sizes
// where there is nothing else.
std::string LeavingOut(const Domain& region, Form form);

}  // namespace attnfuzz
