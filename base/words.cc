#include "base/words.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>
#include <numeric>

#include "base/errors.h"
#include "base/limits.h"

namespace attnfuzz {
namespace {

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

[[noreturn]] void FailToRead(const std::string& path) {
  throw InputError(fmt::format("cannot read {}: {}", path, std::strerror(errno)));
}

// Opening a named pipe in the usual way would wait for a writer for ever. A slow writer may take as long as it likes.
File OpenText(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  File file(descriptor < 0 ? nullptr : fdopen(descriptor, "rb"), std::fclose);
  if (!file) FailToRead(path);
  if (pollfd input = {descriptor, POLLIN}; poll(&input, 1, limits::kPipeWaitSeconds * 1000) == 0) {
    const int first = std::fgetc(file.get());
    if (std::feof(file.get()) != 0) throw InputError(fmt::format("{} is a pipe that nothing writes to", path));
    std::ungetc(first, file.get());
    std::clearerr(file.get());
  }
  fcntl(descriptor, F_SETFL, 0);
  return file;
}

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

std::string Lowercase(std::string_view text) {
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
  const std::string lower = Lowercase(word.substr(0, 100));
  const std::string* best = nullptr;
  size_t nearest = std::max<size_t>(2, lower.size() / 3) + 1;
  for (const std::string& candidate : known) {
    const bool part = lower.size() >= 3 && candidate.find(lower) != std::string::npos;
    const size_t distance = std::min(EditDistance(lower, Lowercase(candidate)), part ? 2 : nearest);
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
  CheckFileBytes(path, limits::kTextBytes);
  const File file = OpenText(path);
  std::string text;
  if (const uintmax_t size = std::filesystem::file_size(path, missing); !missing) text.reserve(size);
  char buffer[1 << 16];
  while (const size_t count = std::fread(buffer, 1, sizeof buffer, file.get())) {
    const std::string_view block(buffer, count);
    if (text.empty()) DecodeText(block, path);  // UTF-16 holds zeros too, and has a message of its own.
    if (block.find('\0') != std::string_view::npos)
      throw InputError(fmt::format("{} is not text: it holds a zero byte", path));
    if (text.size() + count > limits::kTextBytes)
      throw InputError(fmt::format("{} goes on past the limit of {}", path, BytesText(limits::kTextBytes)));
    text += block;
  }
  if (std::ferror(file.get()) != 0) FailToRead(path);
  text.erase(0, text.size() - DecodeText(text, path).size());
  return text;
}

}  // namespace attnfuzz
