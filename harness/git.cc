#include "harness/git.h"

#include <fmt/format.h>

#include <cstdlib>

#include "base/words.h"

namespace attnfuzz {
namespace {

std::set<std::string> refusals;

}  // namespace

void ForgetGitEnvironment() {
  for (const char* name : {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY",
                           "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_SHALLOW_FILE", "GIT_PREFIX", "GIT_CONFIG"}) {
    unsetenv(name);
  }
}

Finished RunGit(const fs::path& folder, const std::vector<std::string>& arguments) {
  Launch launch{.arguments = {"git", "-C", folder},
                .environment = {{"GIT_TERMINAL_PROMPT", "0"}, {"GIT_OPTIONAL_LOCKS", "0"}}};
  for (const char* setting :
       {"core.hooksPath=/dev/null", "core.fsmonitor=false", "submodule.recurse=false", "gc.auto=0"})
    launch.arguments.insert(launch.arguments.end(), {"-c", setting});
  launch.arguments.insert(launch.arguments.end(), arguments.begin(), arguments.end());
  return RunProgram(launch);
}

std::optional<std::string> Git(const fs::path& folder, const std::vector<std::string>& arguments) {
  if (!FindProgram("git")) return std::nullopt;
  const Finished finished = RunGit(folder, arguments);
  if (finished.ok) return std::string(Trim(finished.output));
  for (const std::string& line : Split(finished.errors, "\n")) {
    if (!line.starts_with("git config --global --add safe.directory ")) continue;  // It is so in every language.
    refusals.insert(
        fmt::format("git will not read the commits of a checkout that another user owns; to trust it, run: {}", line));
  }
  return std::nullopt;
}

const std::set<std::string>& GitRefusals() { return refusals; }

}  // namespace attnfuzz
