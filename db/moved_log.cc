#include "db/moved_log.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <vector>

#include "base/paths.h"
#include "db/disk.h"

namespace attnfuzz {
namespace {

constexpr int64_t kWorkingBytes = 16 << 20;
constexpr std::string_view kPrefix = "attnfuzz-log-";

using Open = int (*)(const char* path, int flags, int mode);

// SQLite passes its system calls no state.
struct {
  Open open = nullptr;
  std::array<fs::path, 2> logs;
  fs::path index;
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

// Empty if `folder` is no place for it.
fs::path CopyTo(const fs::path& log, const fs::path& folder) {
  struct stat here = {}, there = {};
  if (stat(log.parent_path().c_str(), &here) != 0 || stat(folder.c_str(), &there) != 0 || here.st_dev == there.st_dev ||
      FreeBytes(folder) < FileBytes(log) + kWorkingBytes) {
    return {};
  }
  std::string copy = (fs::absolute(folder) / kPrefix).string() + "XXXXXX";
  const int file = mkostemp(copy.data(), O_CLOEXEC);
  if (file < 0) return {};
  std::error_code error;
  if (FileBytes(log) > 0) fs::copy_file(log, copy, fs::copy_options::overwrite_existing, error);
  const bool whole = !error && fsync(file) == 0;
  close(file);
  if (!whole) unlink(copy.c_str());
  return whole ? copy : "";
}

// In one step.
bool ReplaceWithLink(const fs::path& log, const fs::path& copy) {
  const fs::path link = log.string() + ".link";
  unlink(link.c_str());
  return symlink(copy.c_str(), link.c_str()) == 0 && rename(link.c_str(), log.c_str()) == 0;
}

// Returns where it now lies, or nothing if no other disk has room.
fs::path Move(const fs::path& log) {
  for (const char* folder : std::array<const char*, 4>{std::getenv("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm"}) {
    fs::path copy = folder != nullptr ? CopyTo(log, folder) : "";
    if (copy.empty()) continue;
    if (ReplaceWithLink(log, copy)) return copy;
    unlink(log.c_str());  // Which may make room for the link.
    ReplaceWithLink(log, copy);
    return copy;
  }
  return {};
}

// Only one that this user's MovedLog made.
fs::path Follow(const fs::path& log) {
  std::error_code no_link;
  const fs::path copy = fs::read_symlink(log, no_link);
  return copy.filename().string().starts_with(kPrefix) && IsOwn(log) && IsOwn(copy) ? copy : "";
}

// SQLite opens a log for writing only under a lock that keeps others from it, so that is the moment to move it.
int OpenMoved(const char* path, int flags, int mode) {
  if (std::ranges::count(moved.logs, path) == 0) return moved.open(path, flags, mode);
  if (path == moved.logs[0]) unlink(moved.index.c_str());  // Of the log, which only programs that share it use.
  const fs::path copy = IsLink(path) || (flags & O_RDWR) == 0 ? Follow(path) : Move(path);
  if (!copy.empty()) moved.copies.push_back(copy);
  return moved.open(copy.empty() ? path : copy.c_str(), flags, mode);
}

}  // namespace

MovedLog::MovedLog(const std::string& database) {
  sqlite3_vfs* system = sqlite3_vfs_find(nullptr);
  moved = {reinterpret_cast<Open>(system->xGetSystemCall(system, "open")), LogsOf(database),
           Resolved(database) += "-shm"};
  system->xSetSystemCall(system, "open", reinterpret_cast<sqlite3_syscall_ptr>(OpenMoved));
}

// SQLite removes the link when it is done with the log.
MovedLog::~MovedLog() {
  sqlite3_vfs* system = sqlite3_vfs_find(nullptr);
  system->xSetSystemCall(system, "open", reinterpret_cast<sqlite3_syscall_ptr>(moved.open));
  if (std::uncaught_exceptions() > 0 || std::ranges::any_of(moved.logs, IsLink)) return;
  for (const fs::path& copy : moved.copies) unlink(copy.c_str());
}

bool MovedLog::Exists(const std::string& database) { return std::ranges::any_of(LogsOf(database), IsLink); }

}  // namespace attnfuzz
