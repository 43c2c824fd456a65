// The file system on which a database lies.
#pragma once

#include <cstdint>
#include <filesystem>

namespace attnfuzz {

// SQLite keeps its other files beside the one that a link leads to.
std::filesystem::path Resolved(const std::filesystem::path& path);

// True unless it is of a kind that is known to be local.
bool IsOnNetwork(const std::filesystem::path& path);

// 0 if there is none.
int64_t FileBytes(const std::filesystem::path& path);

// Where `path` lies, or would. Huge if the file system does not tell.
int64_t FreeBytes(const std::filesystem::path& path);

}  // namespace attnfuzz
