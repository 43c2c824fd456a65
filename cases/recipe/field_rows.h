// What the two files of rows share.
#pragma once

#include <cmath>

#include "base/limits.h"
#include "cases/recipe/fields.h"

namespace attnfuzz {

// The accessors of a member of `c` that is a number, a bool or an enum. Adding 0.0 makes 0 of -0.
#define GET(expression) .get = [](const Case& c) { return static_cast<double>(expression); }
#define MEMBER(member) GET(member), .set = [](Case& c, double x) { member = static_cast<decltype(member)>(x + 0.0); }

// Fills in what follows from a row, and sorts them.
std::vector<Field> Completed(std::vector<Field> rows);

}  // namespace attnfuzz
