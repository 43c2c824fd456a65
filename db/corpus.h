// The cases that searches have learned from, for the next search to go on with.
#pragma once

#include <string>
#include <vector>

#include "db/database.h"

namespace attnfuzz {

// The lines of the cases that earlier searches of a kernel kept.
std::vector<std::string> LoadCorpus(const Database& database, const std::string& kernel);

constexpr int64_t kCorpusLineBytes = 600;  // On average, with its index.

// The most lines that a kernel may have, if its corpus is to grow by no more than `bytes`.
int64_t CorpusLimit(const Database& database, const std::string& kernel, int64_t bytes);

// Drops the oldest lines of one kernel, or of each that has too many.
void TrimCorpus(const Database& database, const std::string& kernel, int64_t lines);
void TrimCorpus(const Database& database);

}  // namespace attnfuzz
