#include "history/bisect/workspace.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "base/errors.h"
#include "harness/interrupt.h"

namespace attnfuzz {
namespace {

constexpr std::string_view kPrefix = "attnfuzz-bisect-", kTree = "tree";

FileDescriptor OpenFolder(const fs::path& folder) {
  return FileDescriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

// The folder goes too if it holds no log.
void RemoveTree(const fs::path& folder) {
  std::error_code error;
  fs::remove_all(folder / kTree, error);
  if (error) fmt::print(stderr, "attnfuzz: cannot remove {}: {}\n", (folder / kTree).string(), error.message());
  rmdir(folder.c_str());
}

void RemoveAbandonedTrees(const fs::path& temporary) {
  std::error_code unreadable;
  for (const auto& item : fs::directory_iterator(temporary, unreadable)) {
    if (!item.path().filename().string().starts_with(kPrefix) || !fs::exists(item.path() / kTree, unreadable)) continue;
    const FileDescriptor folder = OpenFolder(item.path());
    struct stat status = {};
    const bool ours = fstat(folder.get(), &status) == 0 && status.st_uid == geteuid();
    if (ours && flock(folder.get(), LOCK_EX | LOCK_NB) == 0) RemoveTree(item.path());
  }
}

}  // namespace

Workspace::Workspace() {
  std::error_code error;
  const fs::path temporary = fs::temp_directory_path(error);
  if (error) throw InputError("TMPDIR names no folder to work in: {}", error.message());
  RemoveAbandonedTrees(temporary);
  folder_ = MakeTemporaryFolder(fs::canonical(temporary), kPrefix);
  lock_ = OpenFolder(folder_);
  flock(lock_.get(), LOCK_EX);  // Where locks do not work, nobody else gets one either, and the tree is left alone.
}

Workspace::~Workspace() { RemoveTree(folder_); }

fs::path Workspace::tree() const { return folder_ / kTree; }

std::optional<std::string> Workspace::Build(const std::string& command, const fs::path& log) const {
  const FileDescriptor file(open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (file.get() < 0) throw InputError("cannot write {}: {}", log.string(), std::strerror(errno));
  Process shell({.arguments = {"/bin/sh", "-c", command},
                 .folder = tree(),
                 .environment = {{"PWD", tree()}},
                 .files = {{STDOUT_FILENO, file.get()}, {STDERR_FILENO, file.get()}}});
  while (!WasInterrupted()) {
    if (const auto status = shell.Poll()) return *status == 0 ? std::nullopt : std::optional(DescribeExit(*status));
    usleep(10'000);
  }
  throw Interrupted();
}

}  // namespace attnfuzz
