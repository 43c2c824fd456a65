// Writing to a database on a full disk. Even a deletion goes through a log, for which there is then no room.
#pragma once

#include <string>

namespace attnfuzz {

// While it lives, SQLite keeps the write-ahead log or the journal of one database on another disk. A link takes the
// log's place. SQLite follows none by itself, so after a kill no program reads the database without its log, and the
// next MovedLog takes it up. A link needs no block, but a full XFS refuses even that: the work is then open to a kill,
// and should be brief. The database must be opened as kAlone, and closed first.
class MovedLog {
 public:
  explicit MovedLog(const std::string& database);
  MovedLog(const MovedLog&) = delete;
  ~MovedLog();  // Keeps the log if a link still leads to it, or if an exception is on its way.

  static bool Exists(const std::string& database);
};

}  // namespace attnfuzz
