#include "harness/identity.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>

#include "base/paths.h"
#include "base/words.h"
#include "cases/tensor.h"
#include "harness/git.h"

namespace attnfuzz {
namespace {

bool Exists(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

// A link to a library leads to another file with each release, so only the links among its folders are followed.
fs::path Located(const fs::path& folder, const std::string& file) {
  const fs::path path = (folder / file).lexically_normal();
  std::error_code unreadable;
  const fs::path parent = fs::weakly_canonical(path.parent_path(), unreadable);
  return unreadable ? path : parent / path.filename();
}

// An address of a repository, whatever the protocol and whoever logs in.
std::string AddressMark(std::string address) {
  if (const size_t scheme = address.find("://"); scheme != std::string::npos) address.erase(0, scheme + 3);
  if (const size_t login = address.find('@'); login < address.find('/')) address.erase(0, login + 1);
  std::ranges::replace(address, ':', '/');
  for (const std::string_view end : {"/", ".git", "/"}) {
    if (address.ends_with(end)) address.resize(address.size() - end.size());
  }
  return fmt::format("{:016x}", HashBytes(address.data(), address.size()));
}

struct Repository {
  std::string top;
  std::vector<std::string> marks;
};

// Clones share their first commit. A shallow one lacks that, but knows where it came from.
const std::optional<Repository>& RepositoryAt(const std::string& folder) {
  static std::map<std::string, std::optional<Repository>> asked;
  const auto [entry, is_new] = asked.try_emplace(folder);
  const auto top = is_new ? Git(folder, {"rev-parse", "--show-toplevel"}) : std::nullopt;
  if (!top) return entry->second;
  Repository repository{
      *top, Split(Git(folder, {"rev-list", "--first-parent", "--max-parents=0", "HEAD"}).value_or(""), "\n")};
  repository.marks.push_back(AddressMark(*top));
  if (const auto origin = Git(folder, {"config", "remote.origin.url"}))
    repository.marks.push_back(AddressMark(*origin));
  return entry->second = repository;
}

}  // namespace

std::string FileOf(const std::string& kernel) {
  const std::string file = kernel.ends_with(".so") ? kernel : kernel.substr(0, kernel.rfind(':'));
  const bool is_path = file.ends_with(".so") || file.ends_with(".py") || file.find(".so.") != std::string::npos ||
                       file.find('/') != std::string::npos;
  return is_path ? file : "";
}

std::vector<std::string> ProjectOf(const std::string& kernel, const std::string& folder) {
  if (FileOf(kernel).empty()) return {};
  const fs::path file = Located(folder, FileOf(kernel));
  fs::path nearest = file.parent_path();
  while (!Exists(nearest) && nearest.has_relative_path()) nearest = nearest.parent_path();
  const std::optional<Repository>& repository = RepositoryAt(nearest);
  if (!repository) return {};
  std::vector<std::string> project = repository->marks;
  project.insert(project.begin(), file.lexically_relative(repository->top));
  return project;
}

KernelPlace::KernelPlace(std::string name, const std::string& settings) : name_(std::move(name)) {
  const std::string file = FileOf(name_);
  SettingTexts texts = file.empty() ? SettingTexts() : Settings::ParseStored(settings);
  if (texts["folder"].empty()) return;  // The name of a recording's kernel is only a label.
  folder_ = texts["folder"].front();
  file_ = Located(folder_, file);
  member_ = name_.substr(file.size());
  const std::vector<std::string> project = texts.contains("project") ? texts["project"] : ProjectOf(name_, folder_);
  if (!project.empty()) {
    within_ = project.front();
    marks_.assign(project.begin() + 1, project.end());
  }
  lost_ = project.empty() && !Exists(fs::path(file_).parent_path());
}

std::string KernelPlace::PortableName() const {
  if (file_.empty()) return name_;
  const std::string path =
      within_.empty() ? fs::path(file_).lexically_proximate(Located(folder_, ".")).string() : within_;
  return (FileOf(path + member_).empty() ? "./" : "") + path + member_;  // Or it would name a module.
}

bool KernelPlace::HasName(const std::string& name, const std::string& folder) const {
  const std::string file = FileOf(name);
  if (file_.empty() || file.empty()) return name == name_;
  if (name.substr(file.size()) != member_) return false;
  if (!within_.empty()) {
    const std::string top = file_.substr(0, file_.size() - std::min(within_.size(), file_.size()));
    const fs::path path = Located(top, file);
    if (file.starts_with('/') && !path.string().starts_with(top)) return path.string().ends_with("/" + within_);
    if (Exists(path)) return path == file_;
  }
  return Located(folder_, file) == file_ || Located(folder, file) == file_;
}

bool KernelPlace::Is(const KernelPlace& other) const {
  if (file_.empty() || other.file_.empty()) return name_ == other.name_;
  const bool clones = within_ == other.within_ && std::ranges::find_first_of(marks_, other.marks_) != marks_.end();
  return member_ == other.member_ && (file_ == other.file_ || clones);
}

// With nothing else to go by, a kernel whose folder is lost is taken to have moved.
bool KernelPlace::MayHaveBecome(const KernelPlace& other) const {
  const auto typed = [](const std::string& name) { return fs::path(FileOf(name)).lexically_normal(); };
  return member_ == other.member_ &&
         (typed(name_) == typed(other.name_) || (!other.within_.empty() && file_.ends_with("/" + other.within_)));
}

std::vector<size_t> KernelPlace::Group(const std::vector<KernelPlace>& places) {
  std::vector<size_t> groups(places.size()), distinct;  // The latter are indices into `places`.
  for (const bool lost : {false, true}) {
    for (size_t n = 0; n < places.size(); ++n) {
      const KernelPlace& place = places[n];
      if (place.lost_ != lost) continue;
      auto same = std::ranges::find_if(distinct, [&](size_t m) { return place.Is(places[m]); });
      if (lost && same == distinct.end())
        same = std::ranges::find_if(distinct, [&](size_t m) { return place.MayHaveBecome(places[m]); });
      groups[n] = same == distinct.end() ? n : groups[*same];
      if (std::ranges::none_of(distinct, [&](size_t m) { return place == places[m]; })) distinct.push_back(n);
    }
  }
  return groups;
}

bool IsSameKernel(const std::string& name, const std::string& stored, const Settings& settings) {
  const std::vector<size_t> groups = KernelPlace::Group({KernelPlace(name, stored), KernelPlace(settings)});
  return groups[0] == groups[1];
}

}  // namespace attnfuzz
