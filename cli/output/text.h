// Text for people at a terminal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace attnfuzz {

// Without the control characters that a kernel's name or message could steer the terminal with.
std::string Printable(std::string_view text, bool keep_lines = false);

std::string Grouped(int64_t count);                         // 1,312
std::string Counted(int64_t count, std::string_view noun);  // 1 case, 1,312 cases
std::string Duration(double seconds);                       // 0.4s, 3m05s, 8h00m

enum class Colour { kRed = 31, kGreen = 32, kYellow = 33, kBold = 1 };

// Coloured only if standard output is a terminal and NO_COLOR is not set.
std::string Paint(std::string_view text, Colour colour);

// Without what Paint added.
std::string Unpainted(std::string text);

inline constexpr const char* kDefaultDatabase = "attnfuzz.db";

// " --db FILE" for a command that we suggest, or "" for the default.
std::string DatabaseFlag(const std::string& database);

// Aligned columns. The first row is the heading.
void PrintTable(const std::vector<std::vector<std::string>>& rows);

}  // namespace attnfuzz
