#include "history/drift/select.h"

#include <fnmatch.h>

#include <algorithm>
#include <functional>
#include <set>

#include "base/paths.h"
#include "base/words.h"
#include "harness/git.h"
#include "history/drift/ancestry.h"

namespace attnfuzz {
namespace {

using Entries = std::vector<Entry>;

Entries Where(const Entries& entries, const std::function<bool(const Entry&)>& keep) {
  Entries kept;
  std::ranges::copy_if(entries, std::back_inserter(kept), keep);
  return kept;
}

// Those that `prefer` keeps, unless there are none.
Entries Preferring(const Entries& entries, const std::function<bool(const Entry&)>& prefer) {
  const Entries kept = Where(entries, prefer);
  return kept.empty() ? entries : kept;
}

void RequireOne(const std::set<std::string>& ids, const std::string& name, std::string_view what) {
  if (ids.size() < 2) return;
  throw InputError("'{}' fits {} {}, such as {} and {}; give more of it, as `attnfuzz runs` lists it", name, ids.size(),
                   what, *ids.begin(), *ids.rbegin());
}

// The commits with results that git means by `name`, in any repository of the entries.
std::set<std::string> AskGit(const Entries& entries, const std::string& name) {
  std::set<std::string> repos, commits;
  for (const Entry& entry : entries) {
    std::error_code error;
    if (!entry.info.repo.empty()) repos.insert(fs::is_directory(entry.info.repo, error) ? entry.info.repo : ".");
  }
  std::string untested;
  for (const std::string& repo : repos) {
    const auto hash = Git(repo, {"rev-parse", "--verify", "--quiet", "--end-of-options", name + "^{commit}"});
    if (!hash) continue;
    untested = *hash;
    for (const Entry& entry : entries) {
      const std::string id = CleanCommit(entry.info.commit_id);
      if (id.size() >= 7 && hash->starts_with(id)) commits.insert(id);
    }
  }
  if (commits.empty() && !untested.empty()) {
    throw InputError("{} is commit {}, which has no run; check it out, build it and run `attnfuzz replay -k {}`", name,
                     ShortCommit(untested), entries.back().info.kernel);
  }
  return commits;
}

Entries OfRunOrCommit(const Entries& entries, const std::string& name) {
  const std::string clean = CleanCommit(name);
  std::set<std::string> runs, commits;
  for (const Entry& entry : entries) {
    if (entry.run.starts_with(name)) runs.insert(entry.run);
    if (const std::string id = CleanCommit(entry.info.commit_id); id.starts_with(clean)) commits.insert(id);
  }
  if (runs.size() == 1) return Where(entries, [&](const Entry& entry) { return runs.contains(entry.run); });
  if (commits.contains(clean)) {
    commits = {clean};
  } else {
    RequireOne(runs, name, "runs");
  }
  if (commits.empty()) commits = AskGit(entries, clean);
  RequireOne(commits, name, "commits");
  return Where(entries, [&](const Entry& entry) { return commits.contains(CleanCommit(entry.info.commit_id)); });
}

}  // namespace

Entries OfKernels(const Entries& entries, const std::vector<std::string>& patterns) {
  if (patterns.empty()) return entries;
  std::set<std::string> known, chosen;
  for (const Entry& entry : entries) known.insert(entry.info.kernel);
  for (const std::string& pattern : patterns) {
    // As -k would take it here. Only if that is no kernel of these does it go by the names alone.
    const Settings here = Settings::Parse(pattern, {});
    const auto is_here = [&](const Entry& entry) { return IsSameKernel(entry.name, entry.info.settings, here); };
    const auto is_named = [&](const Entry& entry) {
      const auto fits = [&](const std::string& name) {
        return name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
      };
      return fits(entry.name) || fits(entry.info.kernel);
    };
    Entries found = Where(entries, is_here);
    if (found.empty()) found = Where(entries, is_named);
    for (const Entry& entry : found) chosen.insert(entry.info.kernel);
    if (!found.empty()) continue;
    throw InputError("no run has the kernel '{}'; `attnfuzz runs` lists them, and `attnfuzz replay -k {}` makes one{}",
                     pattern, pattern, Suggestion(pattern, std::vector(known.begin(), known.end())));
  }
  return Where(entries, [&](const Entry& entry) { return chosen.contains(entry.info.kernel); });
}

Entries AllNamed(const Entries& entries, const std::string& name) {
  Entries named = CleanCommit(name).empty() ? Entries() : OfRunOrCommit(entries, name);
  if (named.empty()) throw InputError("'{}' is no run and no commit with a run; `attnfuzz runs` lists them", name);
  return named;
}

Entries Named(const Entries& entries, const std::string& name) {
  const Entries named = AllNamed(entries, name), usable = Where(named, &Entry::HasSamples);
  if (usable.empty()) {
    throw InputError("{} has no pinned cases, so it has no case in common with any run; run `attnfuzz replay -k {}`",
                     name, named.back().info.kernel);
  }
  const auto as_named = [&](const Entry& e) {
    return e.info.commit_id.ends_with("-dirty") == name.ends_with("-dirty");
  };
  return Preferring(Preferring(usable, as_named), IsTracked);
}

}  // namespace attnfuzz
