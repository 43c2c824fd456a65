// Running git.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/paths.h"
#include "harness/process.h"

namespace attnfuzz {

// Clears the variables, such as GIT_DIR in a hook, that would point every git command at one repository.
void ForgetGitEnvironment();

// Without the user's hooks, and without prompts. Throws InputError if git is not installed.
Finished RunGit(const fs::path& folder, const std::vector<std::string>& arguments);

// The trimmed output. Empty if it fails, or if git is not installed.
std::optional<std::string> Git(const fs::path& folder, const std::vector<std::string>& arguments);

// A line for the user on each checkout that Git could not read so far, since another user owns it. Whether to trust one
// is for them to say: its settings can make git run any program.
const std::set<std::string>& GitRefusals();

}  // namespace attnfuzz
