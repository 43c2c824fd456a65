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

}  // namespace

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> older(b.size() + 1), last(b.size() + 1), row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    std::swap(older, last);
    std::swap(last, row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({last[j - 1] + (a[i - 1] != b[j - 1]), last[j] + 1, row[j - 1] + 1});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) row[j] = std::min(row[j], older[j - 2] + 1);
    }
  }
  return row.back();
}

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

std::string_view DecodeText(std::string_view bytes, std::string_view source) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    throw InputError(fmt::format("{} is UTF-16; save it as UTF-8", source));
  }
  return bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0);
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
  return std::string(DecodeText(text, path));
}

}  // namespace attnfuzz
