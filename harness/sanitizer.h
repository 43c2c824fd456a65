// Running workers under NVIDIA's compute-sanitizer, and reading what it reports.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace attnfuzz {

struct Sanitizer {
  std::string tool;                  // Such as "memcheck". Empty if workers run bare.
  std::vector<std::string> command;  // Goes in front of a worker's own.

  explicit operator bool() const { return !tool.empty(); }
};

struct SanitizerReport {
  std::string text;  // The logs that say more than that all is well.
  int64_t errors = 0;
  bool complete = false;  // It checked every worker to its end, and there was one.
};

// A temporary folder with a log for each worker.
class SanitizerLogs {
 public:
  // Throws InputError if the tool is unknown or the program is missing.
  explicit SanitizerLogs(const std::string& tool);
  SanitizerLogs(const SanitizerLogs&) = delete;
  ~SanitizerLogs();

  const Sanitizer& sanitizer() const { return sanitizer_; }

  // Once every worker has ended.
  SanitizerReport Read() const;

 private:
  std::string folder_;
  Sanitizer sanitizer_;
};

}  // namespace attnfuzz
