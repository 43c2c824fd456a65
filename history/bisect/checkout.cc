#include "history/bisect/checkout.h"

#include <fmt/format.h>

#include <fstream>

#include "base/errors.h"
#include "base/words.h"

namespace attnfuzz {
namespace {

constexpr std::string_view kNul("\0", 1);

// Where a repository of the user's lies. A submodule that they have not checked out may still have its git folder.
struct Source {
  fs::path git_folder, top;

  static Source At(const fs::path& top) { return {GitOutput(top, {"rev-parse", "--absolute-git-dir"}), top}; }

  Finished Git(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(), {"--git-dir=.", "--work-tree=."});
    return RunGit(git_folder, arguments);
  }
  std::string Ask(const std::vector<std::string>& arguments) const { return std::string(Trim(Git(arguments).output)); }
  fs::path PathOf(const std::string& name) const { return git_folder / Ask({"rev-parse", "--git-path", name}); }

  Source Submodule(const std::string& name, const std::string& path) const {
    if (fs::exists(top / path / ".git")) return At(top / path);
    return {git_folder / "modules" / name, top / path};
  }

  bool Has(const std::string& commit) const {
    return fs::exists(git_folder / "HEAD") && Git({"cat-file", "-e", commit + "^{commit}"}).ok;
  }
};

void Borrow(const Source& source, const fs::path& tree) {
  fs::create_directories(tree);
  GitOutput(tree,
            {"init", "-q", "--template=", "--object-format=" + source.Ask({"rev-parse", "--show-object-format"})});
  std::ofstream(tree / ".git/objects/info/alternates") << source.PathOf("objects").string() << '\n';
  if (const fs::path shallow = source.PathOf("shallow"); fs::exists(shallow)) fs::copy(shallow, tree / ".git/shallow");
  // Builds take their version from tags.
  std::ofstream(tree / ".git/packed-refs") << source.Git({"show-ref", "--tags"}).output;
  // These place relative submodule URLs, and supply what a partial clone lacks.
  const Finished settings = source.Git({"config", "--local", "-z", "--get-regexp",
                                        R"(^(remote\..*\.(url|promisor|partialclonefilter)|submodule\..*\.url)$)"});
  GitOutput(tree, {"config", "remote.origin.url", source.top});
  for (const std::string& setting : Split(settings.output, kNul)) {
    const size_t end = setting.find('\n');
    if (end != std::string::npos) GitOutput(tree, {"config", "--", setting.substr(0, end), setting.substr(end + 1)});
  }
}

struct Submodule {
  std::string name, path, commit;
};

std::vector<Submodule> SubmodulesOf(const fs::path& tree) {
  std::vector<Submodule> submodules;
  if (!fs::exists(tree / ".gitmodules")) return submodules;
  const Finished paths =
      RunGit(tree, {"config", "-z", "-f", ".gitmodules", "--get-regexp", R"(^submodule\..*\.path$)"});
  for (const std::string& setting : Split(paths.output, kNul)) {
    const size_t name = setting.find('.') + 1, end = setting.find(".path\n");
    if (end == std::string::npos) continue;
    const std::string path = setting.substr(setting.find('\n') + 1);
    // "160000 commit ID<tab>PATH". Only what the commit holds counts, whatever .gitmodules lists.
    const auto words = Split(RunGit(tree, {"--literal-pathspecs", "ls-tree", "HEAD", "--", path}).output, " \t");
    if (words.size() > 3 && words[1] == "commit")
      submodules.push_back({setting.substr(name, end - name), path, words[2]});
  }
  return submodules;
}

void Fetch(const Submodule& submodule, const fs::path& tree, std::vector<std::string>& problems) {
  fs::remove_all(tree / submodule.path);
  const Finished update = RunGit(tree, {"--literal-pathspecs", "submodule", "update", "-q", "--init", "--recursive",
                                        "--force", "--checkout", "--", submodule.path});
  if (update.ok) return;
  fs::remove_all(tree / submodule.path);  // It may hold some other commit.
  fs::create_directories(tree / submodule.path);
  problems.push_back(fmt::format("the submodule {} is missing: {}", submodule.path,
                                 update.errors.substr(0, update.errors.find('\n'))));
}

void CheckOutAll(const Source& source, const std::string& commit, const fs::path& tree, bool keep_ignored,
                 std::vector<std::string>& problems) {
  if (fs::is_regular_file(tree / ".git")) fs::remove_all(tree);  // It was fetched, and borrows nothing.
  if (!fs::exists(tree / ".git")) Borrow(source, tree);
  GitOutput(tree, {"checkout", "-q", "--force", "--detach", commit, "--"});
  GitOutput(tree, {"clean", keep_ignored ? "-qffd" : "-qffdx"});
  for (const Submodule& submodule : SubmodulesOf(tree)) {
    const Source theirs = source.Submodule(submodule.name, submodule.path);
    if (theirs.Has(submodule.commit)) {
      CheckOutAll(theirs, submodule.commit, tree / submodule.path, keep_ignored, problems);
    } else {
      Fetch(submodule, tree, problems);
    }
  }
}

}  // namespace

std::string GitOutput(const fs::path& folder, const std::vector<std::string>& arguments) {
  const Finished finished = RunGit(folder, arguments);
  if (!finished.ok)
    throw InputError("git {} failed in {}: {}", arguments.front(), folder.string(), Trim(finished.errors));
  return std::string(Trim(finished.output));
}

std::vector<std::string> CheckOut(const fs::path& source, const std::string& commit, const fs::path& tree,
                                  bool keep_ignored) {
  std::vector<std::string> problems;
  CheckOutAll(Source::At(source), commit, tree, keep_ignored, problems);
  return problems;
}

}  // namespace attnfuzz
