// Which entries the user's words name.
#pragma once

#include <string>
#include <vector>

#include "history/entries.h"

namespace attnfuzz {

// The entries of the kernels that fit any of these names or globs, or all if there are none. Throws InputError for one
// that fits nothing.
std::vector<Entry> OfKernels(const std::vector<Entry>& entries, const std::vector<std::string>& patterns);

// The entries of a run or else of a commit, by any unique prefix or by a name that git knows, in the order given.
// Throws InputError if there are none.
std::vector<Entry> AllNamed(const std::vector<Entry>& entries, const std::string& name);
// Likewise, those with pinned results or timings.
std::vector<Entry> Named(const std::vector<Entry>& entries, const std::string& name);

}  // namespace attnfuzz
