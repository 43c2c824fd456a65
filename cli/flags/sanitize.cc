#include "cli/flags/sanitize.h"

#include <fmt/format.h>

#include "base/errors.h"
#include "harness/sanitizer.h"

namespace attnfuzz {

void DefineSanitize(Command& command, std::string& tool) {
  command.Flag("--sanitize{memcheck}", tool,
               "Run a CUDA kernel under compute-sanitizer. --sanitize=racecheck, =initcheck or =synccheck for its "
               "other tools");
}

ExitCode UnderSanitizer(const std::string& tool, RunPlan& plan, const std::function<ExitCode()>& run) {
  if (tool.empty()) return run();
  const SanitizerLogs logs(tool);
  for (Settings& settings : plan.kernels) settings.sanitizer = logs.sanitizer();
  ExitCode code = kExitClean;
  try {
    code = run();
  } catch (const InputError&) {
    fmt::print(stderr, "{}", logs.Read().text);  // It may say why a worker did not start.
    throw;
  }
  const SanitizerReport report = logs.Read();
  fmt::print(stderr, "{}", report.text);
  if (report.errors > 0) {
    fmt::print(stderr, "compute-sanitizer's {} reported {} error{}\n", tool, report.errors,
               report.errors == 1 ? "" : "s");
    return kExitFound;
  }
  const std::string outcome = fmt::format("compute-sanitizer's {} {}", tool,
                                          report.complete ? "reported no error" : "did not finish its check");
  if (!report.complete && code == kExitClean) throw InputError(outcome);
  fmt::print(stderr, "{}\n", outcome);
  return code;
}

}  // namespace attnfuzz
