#include "base/limits.h"

#include <fmt/format.h>

#include <cmath>

#include "base/errors.h"
#include "base/machine.h"
#include "base/paths.h"

namespace attnfuzz {

std::string BytesText(double bytes) {
  constexpr const char* kUnits[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < std::size(kUnits); ++unit) bytes /= 1024;
  return fmt::format("{:g} {}", std::round(bytes * 10) / 10, kUnits[unit]);
}

std::string Excerpt(std::string_view text) {
  size_t end = 200;
  if (text.size() <= end) return std::string(text);
  while (end > 0 && (text[end] & 0xC0) == 0x80) --end;  // Not inside a UTF-8 sequence.
  return fmt::format("{}...", text.substr(0, end));
}

void CheckBytes(std::string_view what, size_t bytes, size_t limit) {
  if (bytes <= limit) return;
  throw InputError("{} has {} bytes, past the limit of {}", what, bytes, BytesText(static_cast<double>(limit)));
}

void CheckFileBytes(const std::string& path, size_t limit) {
  std::error_code reported_on_reading;
  const uintmax_t bytes = fs::file_size(path, reported_on_reading);
  if (!reported_on_reading) CheckBytes(path, bytes, limit);
}

void CheckMemory(std::string_view what, double bytes) {
  const Memory& memory = UsableMemory();
  if (bytes <= memory.bytes) return;
  throw InputError("{} needs about {} of memory, and {} {}", what, BytesText(bytes), memory.bound,
                   BytesText(memory.bytes));
}

std::string OutOfMemoryText() {
  return fmt::format("out of memory, of which {} {}; use a smaller case or fewer jobs", UsableMemory().bound,
                     BytesText(UsableMemory().bytes));
}

}  // namespace attnfuzz
