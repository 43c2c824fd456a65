// The file system on which a database lies.
#pragma once

#include <cstdint>

#include "base/paths.h"

namespace attnfuzz {

// SQLite keeps its other files beside the one that a link leads to.
fs::path Resolved(const fs::path& path);

// True unless it is of a kind that is known to be local.
bool IsOnNetwork(const fs::path& path);

// 0 if there is none.
int64_t FileBytes(const fs::path& path);

// Where `path` lies, or would. Huge if the file system does not tell.
int64_t FreeBytes(const fs::path& path);

// Throws InputError if writing `path` would destroy `database`, a file that belongs to it, or any other database.
void CheckNotDatabase(const fs::path& path, const fs::path& database);

}  // namespace attnfuzz
