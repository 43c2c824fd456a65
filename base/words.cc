#include "base/words.h"

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstring>
#include <fstream>
#include <numeric>

#include "base/errors.h"
#include "base/limits.h"

namespace attnfuzz {
namespace {

bool IsSpace(unsigned char letter) { return std::isspace(letter) != 0; }  // Boost's own test looks up a locale.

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

std::string Lowercase(std::string_view text) { return boost::to_lower_copy(std::string(text)); }

std::string_view Trim(std::string_view text) {
  const auto trimmed = boost::trim_copy_if(boost::make_iterator_range(text), IsSpace);
  return {trimmed.begin(), trimmed.end()};
}

std::vector<std::string> Split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  for (std::string& piece : boost::split(pieces, text, boost::is_any_of(separators))) boost::trim_if(piece, IsSpace);
  std::erase(pieces, "");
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
  const std::string lower = Lowercase(word.substr(0, 100));
  const std::string* best = nullptr;
  size_t nearest = std::max<size_t>(2, lower.size() / 3) + 1;
  for (const std::string& candidate : known) {
    const bool part = lower.size() >= 3 && candidate.find(lower) != std::string::npos;
    const size_t distance = std::min(EditDistance(lower, Lowercase(candidate)), part ? 2 : nearest);
    if (distance < nearest) {
      nearest = distance;
      best = &candidate;
    }
  }
  return best != nullptr ? fmt::format("; did you mean '{}'?", *best) : "";
}

std::string_view DecodeText(std::string_view bytes, std::string_view source) {
  if (bytes.find('\0') != std::string_view::npos)
    throw InputError("{} is not text: it holds a zero byte, as UTF-16 does; save it as UTF-8", source);
  return bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

std::string ReadTextFile(const std::string& path) {
  CheckFileBytes(path, limits::kTextBytes);
  std::ifstream file(path, std::ios::binary);
  std::string text;
  for (char buffer[1 << 16]; file.read(buffer, sizeof buffer).gcount() > 0;) {
    const std::string_view block(buffer, file.gcount()), decoded = DecodeText(block, path);
    CheckBytes(path, text.size() + block.size(), limits::kTextBytes);  // A pipe has no size.
    text += text.empty() ? decoded : block;
  }
  if (!file.eof() || file.bad()) throw InputError("cannot read {}: {}", path, std::strerror(errno));
  return text;
}

}  // namespace attnfuzz
