// Writing to a database on a full disk. Even a deletion goes through a log, for which there is then no room.
#pragma once

#include <string>

namespace attnfuzz {

// While it lives, SQLite keeps the write-ahead log or the journal of one database on another disk. A link takes the
// log's place, which needs no block. SQLite follows none by itself, so after a kill no program reads the database
// without its log, and the next MovedLog takes it up. The database must be opened as kAlone, and closed first.
class MovedLog {
 public:
  explicit MovedLog(const std::string& database);
  MovedLog(const MovedLog&) = delete;
  ~MovedLog();

  static bool Exists(const std::string& database);
};

}  // namespace attnfuzz
