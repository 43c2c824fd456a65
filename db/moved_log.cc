#include "db/moved_log.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "db/disk.h"

namespace attnfuzz {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kWorkingBytes = 16 << 20;
constexpr std::string_view kPrefix = "attnfuzz-log-";

using Open = int (*)(const char* path, int flags, int mode);

// SQLite passes its system calls no state.
struct {
  Open open = nullptr;
  std::array<fs::path, 2> logs;
  std::vector<fs::path> copies;
} moved;

std::array<fs::path, 2> LogsOf(const std::string& database) {
  return {Resolved(database) += "-wal", Resolved(database) += "-journal"};
}

bool IsLink(const fs::path& path) {
  std::error_code missing;
  return fs::is_symlink(path, missing);
}

bool IsOwn(const fs::path& path) {
  struct stat status = {};
  return lstat(path.c_str(), &status) != 0 || status.st_uid == geteuid();
}

// The link replaces the log in one step, once the copy is whole.
bool MoveTo(const fs::path& log, const fs::path& folder) {
  std::error_code error, ignored;
  const int64_t bytes = FileBytes(log);
  struct stat here = {}, there = {};
  if (stat(log.parent_path().c_str(), &here) != 0 || stat(folder.c_str(), &there) != 0 || here.st_dev == there.st_dev ||
      FreeBytes(folder) < bytes + kWorkingBytes) {
    return false;
  }
  std::string copy = (fs::absolute(folder) / kPrefix).string() + "XXXXXX";
  const int file = mkostemp(copy.data(), O_CLOEXEC);
  if (file < 0) return false;
  if (bytes > 0) fs::copy_file(log, copy, fs::copy_options::overwrite_existing, error);
  const fs::path link = log.string() + ".link";
  fs::remove(link, ignored);
  const bool done =
      !error && fsync(file) == 0 && symlink(copy.c_str(), link.c_str()) == 0 && rename(link.c_str(), log.c_str()) == 0;
  close(file);
  if (!done) fs::remove(copy, ignored);
  return done;
}

// SQLite opens a log for writing only under a lock that keeps others from it, so that is the moment to move it.
int OpenMoved(const char* path, int flags, int mode) {
  if (std::ranges::count(moved.logs, path) == 0) return moved.open(path, flags, mode);
  for (const char* folder : std::array<const char*, 4>{std::getenv("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm"}) {
    if (folder != nullptr && (flags & O_RDWR) != 0 && !IsLink(path)) MoveTo(path, folder);
  }
  std::error_code no_link;
  const fs::path copy = fs::read_symlink(path, no_link);
  if (!copy.filename().string().starts_with(kPrefix) || !IsOwn(path) || !IsOwn(copy))
    return moved.open(path, flags, mode);
  moved.copies.push_back(copy);
  return moved.open(copy.c_str(), flags, mode);
}

}  // namespace

MovedLog::MovedLog(const std::string& database) {
  sqlite3_vfs* system = sqlite3_vfs_find(nullptr);
  moved = {reinterpret_cast<Open>(system->xGetSystemCall(system, "open")), LogsOf(database)};
  system->xSetSystemCall(system, "open", reinterpret_cast<sqlite3_syscall_ptr>(OpenMoved));
}

// SQLite removes the link when it is done with the log.
MovedLog::~MovedLog() {
  sqlite3_vfs* system = sqlite3_vfs_find(nullptr);
  system->xSetSystemCall(system, "open", reinterpret_cast<sqlite3_syscall_ptr>(moved.open));
  if (std::ranges::any_of(moved.logs, IsLink)) return;
  for (const fs::path& copy : moved.copies) unlink(copy.c_str());
}

bool MovedLog::Exists(const std::string& database) { return std::ranges::any_of(LogsOf(database), IsLink); }

}  // namespace attnfuzz
