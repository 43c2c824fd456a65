// The combinations of classes that searches have met, for the next search of the same code to add to.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "db/sqlite.h"

namespace attnfuzz {

std::vector<std::string> KernelsWithCombinations(const Connection& database);

// The bits of a kernel's latest few keys. A key stands for the code and for what the bits mean.
std::map<std::string, std::string> LoadCombinations(const Connection& database, const std::string& kernel);

// Adds them to those that are stored, by a bitwise or. Returns whether any was new.
bool AddCombinations(const Connection& database, const std::string& kernel, const std::string& key, std::string bits);

}  // namespace attnfuzz
