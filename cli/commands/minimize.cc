#include <fmt/format.h>

#include "cases/recipe/case_text.h"
#include "cli/flags/kernel_flags.h"
#include "cli/output/progress.h"
#include "cli/output/summary.h"

namespace attnfuzz {
namespace {

struct Arguments {
  KernelFlags kernels;
  std::string source;
  std::optional<int64_t> effort;
};

ExitCode MinimizeCase(const Arguments& arguments, const Context& context) {
  RunPlan plan = arguments.kernels.RerunPlan("minimize", FindCases(arguments.source, context.db), context);
  plan.effort = static_cast<double>(arguments.effort.value_or(10));
  Summary summary = RunWithProgress(plan);
  for (KernelReport& kernel : summary.kernels) {
    if (kernel.findings.size() <= plan.pinned.size()) continue;
    kernel.findings.resize(plan.pinned.size());
    kernel.notes.emplace_back("shrinking met another fault on the way; `attnfuzz findings` lists it");
  }
  const ExitCode code = Conclude(plan, summary, context);
  bool failed = false;
  for (const KernelReport& kernel : summary.kernels) {
    for (const Finding& finding : kernel.findings) {
      failed = true;
      if (!context.json) fmt::print("{}\n", CaseLine(finding.c));
    }
  }
  if (!failed) fmt::print(stderr, "attnfuzz: the case does not fail, so there is nothing to shrink\n");
  return code;
}

}  // namespace

Action DefineMinimize(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Positional("ID|CASE", arguments.source, Command::kRequired,
                     "The id of a finding or a case, a line of JSON, or a file of it");
  command.Option("--effort", arguments.effort, 1,
                 "The limit, as a multiple of what a search spends on one failure. Default: 10");
  arguments.kernels.Define(command);
  command.Examples({"attnfuzz minimize failing.json -k mine.py:attention"});
  return [&](const Context& context) { return MinimizeCase(arguments, context); };
}

}  // namespace attnfuzz
