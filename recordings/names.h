// The names of a recording's tensors and metadata.
#pragma once

#include <string>
#include <vector>

#include "recordings/arrays.h"

namespace attnfuzz {

// Applies the overrides, drops what attnfuzz does not read, and adds the names of that to `ignored`. Throws InputError
// for a name that looks like a slip for one that is absent, since ignoring it would judge another call than the one
// that ran.
Arrays KnownArrays(Arrays arrays, const Metadata& overrides, std::vector<std::string>& ignored);

// Throws InputError if a name that attnfuzz does not read stands for an option that changes the answer, and its value
// does not switch that option off.
void RefuseUnmodelled(const Arrays& arrays);

}  // namespace attnfuzz
