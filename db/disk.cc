#include "db/disk.h"

#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>

#include "base/errors.h"

namespace attnfuzz {
namespace {

std::optional<struct statfs> FileSystemOf(const fs::path& path) {
  struct statfs system = {};
  for (fs::path place = Resolved(path); statfs(place.c_str(), &system) != 0; place = place.parent_path()) {
    if (!place.has_relative_path()) return std::nullopt;
  }
  return system;
}

bool IsSqliteFile(const fs::path& path) {
  constexpr std::string_view kMagic = "SQLite format 3";
  std::string start(kMagic.size(), '\0');
  if (std::error_code missing; fs::is_regular_file(path, missing))  // To read a pipe would wait for its writer.
    std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kMagic;
}

}  // namespace

fs::path Resolved(const fs::path& path) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path), error);
  return error ? fs::absolute(path) : resolved;
}

// Clusters have more kinds than a list could hold, and to take a local one for remote only costs some speed.
bool IsOnNetwork(const fs::path& path) {
  constexpr uint32_t kLocal[] = {0xEF53 /* ext2 to ext4 */, 0x58465342 /* XFS */,
                                 0x9123683E /* Btrfs */,    0x2FC12FC1 /* ZFS */,
                                 0xF2F52010 /* F2FS */,     0xCA451A4E /* bcachefs */,
                                 0x3153464A /* JFS */,      0x52654973 /* ReiserFS */,
                                 0x4D44 /* FAT */,          0x2011BAB0 /* exFAT */,
                                 0x7366746E /* NTFS */,     0x01021994 /* tmpfs */,
                                 0x858458F6 /* ramfs */,    0x794C7630 /* overlay */};
  const auto system = FileSystemOf(path);
  return !system || std::ranges::count(kLocal, static_cast<uint32_t>(system->f_type)) == 0;
}

int64_t FileBytes(const fs::path& path) {
  std::error_code missing;
  const uintmax_t bytes = fs::file_size(path, missing);
  return missing ? 0 : static_cast<int64_t>(bytes);
}

int64_t FreeBytes(const fs::path& path) {
  const auto system = FileSystemOf(path);
  constexpr double kHuge = 1e18;
  if (!system || system->f_blocks == 0) return kHuge;
  return static_cast<int64_t>(
      std::min(kHuge, static_cast<double>(system->f_bavail) * static_cast<double>(system->f_frsize)));
}

void CheckNotDatabase(const fs::path& path, const fs::path& database) {
  if (path.empty()) return;
  const auto is_ours = [&](const char* suffix) { return Resolved(path) == Resolved(database).string() + suffix; };
  if (std::ranges::any_of(std::array{"", "-wal", "-shm", "-journal"}, is_ours) || IsSqliteFile(path))
    throw InputError("{} is a database's file; name another", path.string());
}

}  // namespace attnfuzz
