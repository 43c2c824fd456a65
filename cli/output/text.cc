#include "cli/output/text.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "harness/process.h"

namespace attnfuzz {
namespace {

size_t Width(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

std::string Printable(std::string_view text, bool keep_lines) {
  std::string printable(text);
  const auto is_control = [&](unsigned char byte) {
    return (byte < 0x20 || byte == 0x7F) && !(keep_lines && byte == '\n');
  };
  std::ranges::replace_if(printable, is_control, ' ');
  return printable;
}

std::string Grouped(int64_t count) { return fmt::format("{}", fmt::group_digits(static_cast<uint64_t>(count))); }

std::string Counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", Grouped(count), noun, count == 1 ? "" : "s");
}

std::string Duration(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  if (whole < 60) return fmt::format("{:.1f}s", seconds);
  return whole < 3600 ? fmt::format("{}m{:02}s", whole / 60, whole % 60)
                      : fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

std::string Paint(std::string_view text, Colour colour) {
  const auto setting = [](const char* name) {
    return std::string_view(std::getenv(name) != nullptr ? std::getenv(name) : "");
  };
  if (isatty(STDOUT_FILENO) == 0 || !setting("NO_COLOR").empty() || setting("TERM") == "dumb") return std::string(text);
  return fmt::format("\033[{}m{}\033[0m", static_cast<int>(colour), text);
}

std::string Unpainted(std::string text) {
  for (size_t at = 0; (at = text.find("\033[", at)) != std::string::npos;)
    text.erase(at, std::min(text.find('m', at), text.size() - 1) - at + 1);
  return text;
}

std::string DatabaseFlag(const std::string& database) {
  return database == kDefaultDatabase ? "" : " --db " + ShellQuote(database);
}

void PrintTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t n = 0; n < row.size(); ++n) widths[n] = std::max(widths[n], Width(row[n]));
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t n = 0; n < row.size(); ++n) line += Printable(row[n]) + std::string(widths[n] + 2 - Width(row[n]), ' ');
    line.erase(line.find_last_not_of(' ') + 1);
    fmt::print("{}\n", &row == rows.data() ? Paint(line, Colour::kBold) : line);
  }
}

}  // namespace attnfuzz
