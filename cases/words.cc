#include "cases/words.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "cases/errors.h"

namespace attnfuzz {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 28;

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = diagonal + (letter != b[j - 1]);
      diagonal = row[j];
      row[j] = std::min({replace, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string Lower(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

std::string_view Trim(std::string_view text) {
  const size_t begin = text.find_first_not_of(" \t\r\n");
  if (begin == std::string_view::npos) return {};
  return text.substr(begin, text.find_last_not_of(" \t\r\n") - begin + 1);
}

std::vector<std::string> Split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(separators), text.size());
    if (const auto piece = Trim(text.substr(0, end)); !piece.empty()) pieces.emplace_back(piece);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return pieces;
}

std::optional<double> ParseNumber(std::string_view text) {
  text = Trim(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value)) return std::nullopt;
  return value;
}

std::string Suggestion(std::string_view word, std::span<const std::string> known) {
  const std::string lower = Lower(word.substr(0, 100));
  const std::string* best = nullptr;
  size_t nearest = std::max<size_t>(2, lower.size() / 3) + 1;
  for (const std::string& candidate : known) {
    const bool part = lower.size() >= 3 && candidate.find(lower) != std::string::npos;
    const size_t distance = std::min(EditDistance(lower, Lower(candidate)), part ? 2 : nearest);
    if (distance < nearest) nearest = distance, best = &candidate;
  }
  return best != nullptr ? fmt::format("; did you mean '{}'?", *best) : "";
}

std::string ReadTextFile(const std::string& path) {
  std::error_code missing;
  if (std::filesystem::is_directory(path, missing)) throw InputError(fmt::format("{} is a folder, not a file", path));
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InputError(fmt::format("cannot read {}: {}", path, std::strerror(errno)));
  std::string text;
  for (char block[1 << 16]; file.read(block, sizeof block) || file.gcount() > 0;) {
    text.append(block, file.gcount());
    if (text.size() > kMaxTextBytes) throw InputError(fmt::format("{} is past the limit of 256 MiB for text", path));
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw InputError(fmt::format("{} is UTF-16; save it as UTF-8", path));
  }
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

}  // namespace attnfuzz
