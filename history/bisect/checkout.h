// Checking out commits in a repository of our own, which borrows the objects of the user's and writes nothing there.
// `git worktree` would not do: it registers itself in their repository, and shares its submodule settings.
#pragma once

#include <string>
#include <vector>

#include "base/paths.h"
#include "harness/git.h"

namespace attnfuzz {

// The trimmed output of git. Throws InputError with git's message if it fails.
std::string GitOutput(const fs::path& folder, const std::vector<std::string>& arguments);

// Makes `tree` hold exactly `commit` of the repository at `source`, with its submodules, and with the ignored files of
// the last checkout if `keep_ignored`. A submodule's commit is fetched only if `source` lacks it. One that cannot be
// had is left empty, and the result says why. Throws InputError.
std::vector<std::string> CheckOut(const fs::path& source, const std::string& commit, const fs::path& tree,
                                  bool keep_ignored);

}  // namespace attnfuzz
