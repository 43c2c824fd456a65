// The one file that holds all of attnfuzz's state. schema.sql describes it.
#pragma once

#include <string>

#include "db/sqlite.h"

namespace attnfuzz {

// The pages of a new file. Large ones take results 1.4 times as fast, but make even a short run's file megabytes long.
inline constexpr int kSmallPage = 1 << 12, kLargePage = 1 << 16;

class Database : public Connection {
 public:
  enum Mode { kExisting, kCreate, kAlone /* Existing, and with every other program kept out. */ };

  // Throws InputError, having changed nothing, for a file that is missing, is not ours, or is from a newer release.
  // Only kCreate, which is for adding runs, upgrades the file of an older one.
  Database(const std::string& path, Mode mode, const LockPatience& patience = {}, int page_bytes = kSmallPage);

  // Whether there is a database to open. Throws as the constructor would for a file that is something else.
  static bool Exists(const std::string& path);

  // All the pages of the file, those that wait to be used again, and those that hold something.
  int64_t Bytes() const;
  int64_t SpareBytes() const;
  int64_t UsedBytes() const { return Bytes() - SpareBytes(); }

  // Marks the runs on this host whose supervisor has died. Does nothing if the file is read-only.
  void MarkDeadRuns() const;
};

std::string HostName();

// Names a process for as long as it lives, and no other after it. Empty if there is none.
std::string ProcessIdentity(int pid);

double UnixTime();

}  // namespace attnfuzz
