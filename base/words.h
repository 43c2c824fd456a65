// Reading the words that people type.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace attnfuzz {

std::string Lowercase(std::string_view text);
std::string_view Trim(std::string_view text);

// The trimmed, non-empty pieces between any of `separators`.
std::vector<std::string> Split(std::string_view text, std::string_view separators);

std::string Join(const auto& values, std::string_view separator) {
  return fmt::to_string(fmt::join(values, separator));
}

// The whole of `text` as a finite number.
std::optional<double> ParseNumber(std::string_view text);

// The fewest letters to add, drop, change or swap with a neighbour.
size_t EditDistance(std::string_view a, std::string_view b);

// "; did you mean 'x'?" for the known word nearest to `word`, or "" if none is near.
std::string Suggestion(std::string_view word, std::span<const std::string> known);

// The text without a byte order mark. Throws InputError, which names `source`, for a zero byte.
std::string_view DecodeText(std::string_view bytes, std::string_view source);

// A text file's contents without a byte order mark. Throws InputError if it cannot be read or exceeds 256 MiB.
std::string ReadTextFile(const std::string& path);

}  // namespace attnfuzz
