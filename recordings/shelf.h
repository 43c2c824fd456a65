// The recordings that this process can take a case's values from, by their hash. Forked jobs inherit the shelf.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/paths.h"
#include "cases/values/crop.h"

namespace attnfuzz {

// The case that makes a recording's call again: the one that it was exported from, or else one that names it.
// Throws InputError.
Case ShelveFile(const fs::path& path);

// For a recording that an earlier process shelved. Neither reads it yet.
void ShelvePath(uint64_t hash, const std::string& path);
void ShelveBytes(uint64_t hash, std::string bytes);

// Why Shelved would throw, if it would.
std::optional<std::string> ShelfProblem(uint64_t hash);

// Where it was read from, or "".
std::string ShelvedPath(uint64_t hash);

// What ShelveBytes takes. Empty past limits::kKeptRecordingBytes.
std::optional<std::string> ShelvedBytes(uint64_t hash);

// Those that a case and its earlier calls name.
std::vector<uint64_t> RecordingsOf(const Case& c);

}  // namespace attnfuzz
