// The names of a recording's tensors and metadata.
#pragma once

#include "cases/files/arrays.h"

namespace attnfuzz {

// Applies the overrides, and drops what is none of attnfuzz's business. Throws InputError for a name that looks like a
// slip for one that is absent, since ignoring it would judge another call than the one that ran.
Arrays KnownArrays(Arrays arrays, const Metadata& overrides);

}  // namespace attnfuzz
