#include "cli/flags/case_source.h"
#include "cli/flags/kernel_flags.h"
#include "cli/flags/sanitize.h"
#include "cli/output/progress.h"
#include "cli/output/summary.h"

namespace attnfuzz {
namespace {

struct Arguments {
  KernelFlags kernels;
  CaseSources cases;
  std::optional<int64_t> jobs;
  std::string sanitize;
};

ExitCode Replay(const Arguments& arguments, const Context& context) {
  RunPlan plan{.command = "replay", .database = context.db, .pinned = arguments.cases.Resolve(context.db)};
  plan.jobs = static_cast<int>(std::min<int64_t>(arguments.jobs.value_or(1), std::ssize(plan.pinned)));
  // One thread by default: a kernel's bits may depend on the number, and runs on different machines should compare.
  plan.kernels = arguments.kernels.Resolve();
  return UnderSanitizer(arguments.sanitize, plan, [&] { return Conclude(plan, RunWithProgress(plan), context); });
}

}  // namespace

Action DefineReplay(Command& command) {
  auto& arguments = command.Make<Arguments>();
  arguments.cases.Define(command);
  command.Option("-j,--jobs", arguments.jobs, 1, "Processes that share the cases. Default: 1");
  DefineSanitize(command, arguments.sanitize);
  arguments.kernels.Define(command);
  command.ReportsChecks();
  command.Examples(
      {"attnfuzz replay sdpa paged -k cpu.flash", "attnfuzz replay captured/ --dtype f16,bf16 -k mine.py:attention"});
  return [&](const Context& context) { return Replay(arguments, context); };
}

}  // namespace attnfuzz
