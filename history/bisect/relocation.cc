#include "history/bisect/relocation.h"

#include <cstdlib>

#include "base/errors.h"
#include "base/words.h"
#include "harness/git.h"
#include "harness/identity.h"

namespace attnfuzz {
namespace {

void RefuseBundled(const std::string& kernel) {
  if (!FileOf(kernel).empty() || kernel.find(':') != std::string::npos) return;
  throw InputError(
      "{} is bundled, so no commit of yours changes it; name a kernel in your repository with -k FILE.py:FUNCTION or "
      "-k LIBRARY.so",
      kernel);
}

std::optional<fs::path> Within(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  return relative.empty() || *relative.begin() == ".." ? std::nullopt : std::optional(relative);
}

}  // namespace

fs::path RepositoryOf(const Settings& settings) {
  RefuseBundled(settings.kernel);
  fs::path folder = settings.repo;
  if (folder.empty()) {
    folder = (fs::path(settings.folder) / FileOf(settings.kernel)).lexically_normal();
    while (!fs::is_directory(folder) && folder.has_relative_path()) folder = folder.parent_path();
  }
  const Finished top = RunGit(folder, {"rev-parse", "--show-toplevel"});
  if (top.ok) return Trim(top.output);
  throw InputError("{} is in no git repository that can be read; name the kernel's with --repo DIR\n{}",
                   folder.string(), Trim(top.errors));
}

Relocation::Relocation(const Settings& settings, fs::path repository, fs::path tree)
    : repository_(std::move(repository)), tree_(std::move(tree)), name_(settings.kernel), settings_(settings) {
  if (const std::string file = FileOf(name_); !file.empty()) {
    const std::optional<fs::path> moved = Moved(fs::path(settings.folder) / file);
    if (!moved) {
      throw InputError("{} lies outside {}, so it is the same at every commit; name a file inside with -k", file,
                       repository_.string());
    }
    settings_.kernel = moved->string() + name_.substr(file.size());
  }
  settings_.folder = Moved(settings.folder).value_or(settings.folder);
  settings_.repo = tree_;
  for (const char* name : {"PYTHONPATH", "LD_LIBRARY_PATH"}) MoveSearchPath(name, settings.folder);
}

std::optional<fs::path> Relocation::Moved(const fs::path& path) const {
  std::error_code unreadable;
  std::optional<fs::path> relative = Within(path.lexically_normal(), repository_);
  if (!relative) relative = Within(fs::weakly_canonical(path, unreadable), repository_);
  if (!relative) return std::nullopt;
  return *relative == "." ? tree_ : tree_ / *relative;
}

void Relocation::MoveSearchPath(const char* name, const fs::path& folder) const {
  if (std::getenv(name) == nullptr) return;
  std::vector<std::string> places = Split(std::getenv(name), ":");
  for (std::string& place : places) {
    // A virtual environment may lie inside the checkout, but no commit holds it.
    if (place.find("site-packages") == std::string::npos) place = Moved(folder / place).value_or(folder / place);
  }
  setenv(name, Join(places, ":").c_str(), 1);
}

void Relocation::CheckOrigin(const Kernel& kernel) const {
  std::error_code unreadable;
  const fs::path loaded = fs::weakly_canonical(kernel.descriptor().file, unreadable);
  if (Within(loaded, tree_)) return;
  throw InputError("{} was loaded from {}, which is {}, not from the commit under test; {}", name_, loaded.string(),
                   Within(loaded, repository_) ? "in your checkout" : "outside the repository",
                   FileOf(name_).empty()
                       ? "set PYTHONPATH to the folder of your checkout that holds the package, which bisect maps "
                         "to its own tree, or name the file with -k FILE.py:FUNCTION"
                       : "make --build write the file itself, under the folder where it runs");
}

}  // namespace attnfuzz
