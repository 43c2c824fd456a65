// The cases that searches have learned from, for the next search to go on with.
#pragma once

#include <string>
#include <vector>

#include "db/database.h"

namespace attnfuzz {

// The lines of the cases that earlier searches of a kernel kept.
std::vector<std::string> LoadCorpus(const Database& database, const std::string& kernel);

// Drops the oldest lines of each kernel that has too many.
void TrimCorpus(const Database& database);

}  // namespace attnfuzz
