#include "harness/sanitizer.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cerrno>
#include <cstdlib>
#include <optional>
#include <set>

#include "base/errors.h"
#include "base/paths.h"
#include "base/words.h"
#include "harness/process.h"

namespace attnfuzz {
namespace {

const std::vector<std::string> kTools = {"memcheck", "racecheck", "initcheck", "synccheck"};

// The tool counts these among its errors, but they mean that it checked nothing.
constexpr std::string_view kOwnFailures[] = {"Device not supported", "Failed to initialize", "No attachable process",
                                             "before first instrumented API call", "Internal Sanitizer Error"};

std::string FindSanitizer() {
  const std::string toolkit = EnvironmentOr("CUDA_HOME", "/usr/local/cuda") + "/bin";
  if (const auto path = FindProgram("compute-sanitizer", toolkit)) return *path;
  throw InputError(
      "--sanitize needs compute-sanitizer, which is neither in PATH nor in {}; it comes with the CUDA toolkit",
      toolkit);
}

// Reads "ERROR SUMMARY: 2 errors" or "RACECHECK SUMMARY: 3 hazards displayed (2 errors, 1 warning)".
std::optional<int64_t> CountErrors(const std::string& log) {
  constexpr std::string_view kSummary = "ERROR SUMMARY: ";
  std::optional<int64_t> errors;
  const auto add = [&](size_t at) { errors = errors.value_or(0) + std::strtoll(&log[at], nullptr, 10); };
  if (const size_t at = log.find(kSummary); at != std::string::npos) add(at + kSummary.size());
  if (const size_t at = log.find('(', log.find("RACECHECK SUMMARY: ")); at != std::string::npos) add(at + 1);
  return errors;
}

}  // namespace

SanitizerLogs::SanitizerLogs(const std::string& tool) {
  if (std::ranges::count(kTools, tool) == 0) {
    throw InputError("--sanitize takes memcheck, racecheck, initcheck or synccheck, not '{}'{}", tool,
                     Suggestion(tool, kTools));
  }
  const std::string program = FindSanitizer();
  folder_ = MakeTemporaryFolder(EnvironmentOr("TMPDIR", "/tmp"));
  const std::string escaped = boost::replace_all_copy(folder_, "%", "%%");

  // An interpreter may be a wrapper, and may import for minutes before its first CUDA call.
  sanitizer_ = {tool,
                {program, "--tool", tool, "--log-file", escaped + "/%p.log", "--target-processes", "all",
                 "--launch-timeout", "0"}};
  // Libraries probe the driver with calls that fail. Padding keeps an overrun from landing in the next tensor.
  if (tool == "memcheck")
    sanitizer_.command.insert(sanitizer_.command.end(), {"--report-api-errors", "no", "--padding", "4096"});
}

SanitizerLogs::~SanitizerLogs() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

SanitizerReport SanitizerLogs::Read() const {
  const std::set<fs::path> files(fs::directory_iterator(folder_), {});
  SanitizerReport report{.complete = !files.empty()};
  std::set<std::string> shown;
  for (const fs::path& file : files) {
    const std::string log = ReadTextFile(file);
    const bool failed = std::ranges::any_of(kOwnFailures, [&](auto text) { return log.find(text) != log.npos; });
    const std::optional<int64_t> errors = failed ? std::nullopt : CountErrors(log);
    report.errors += errors.value_or(0);
    report.complete &= errors.has_value();
    const bool quiet = errors == 0 && Split(log, "\n").size() <= 2;  // A heading and the summary.
    if (!quiet && shown.insert(log).second) report.text += log;
  }
  return report;
}

}  // namespace attnfuzz
