// The pinned files of cases that come with the program.
#pragma once

#include <string>
#include <vector>

#include "cases/recipe/case.h"

namespace attnfuzz {

std::vector<std::string> Suites();
std::vector<Case> ReadSuite(const std::string& name);

}  // namespace attnfuzz
