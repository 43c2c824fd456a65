#include "cli/case_source.h"
#include "cli/kernel_flags.h"
#include "cli/sanitize.h"
#include "cli/summary.h"

namespace attnfuzz {
namespace {

struct Arguments {
  KernelFlags kernels;
  std::vector<std::string> sources;
  std::optional<int64_t> jobs;
  std::string sanitize;
};

ExitCode Replay(const Arguments& arguments, const Context& context) {
  Plan plan{.command = "replay", .database = context.db};
  if (arguments.sources.empty()) plan.pinned = ReadSuite("drift");
  for (const std::string& source : arguments.sources) {
    for (Case& c : FindCases(source, context.db).cases) plan.pinned.push_back(std::move(c));
  }
  plan.jobs = static_cast<int>(std::min<int64_t>(arguments.jobs.value_or(1), std::ssize(plan.pinned)));
  // One thread by default: a kernel's bits may depend on the number, and runs on different machines should compare.
  plan.kernels = arguments.kernels.Resolve({}, 1);
  return UnderSanitizer(arguments.sanitize, plan, [&] { return Conclude(plan, RunWithProgress(plan), context); });
}

}  // namespace

Action DefineReplay(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Positionals("SUITE|FILE", arguments.sources, Command::kOptional,
                      "sdpa, decode, cache, sparse, paged, drift (the default), or a file of cases");
  command.Option("-j,--jobs", arguments.jobs, 1, "Processes that share the cases. Default: 1");
  DefineSanitize(command, arguments.sanitize);
  arguments.kernels.Define(command);
  command.Examples({"attnfuzz replay sdpa paged -k cpu.flash"});
  return [&](const Context& context) { return Replay(arguments, context); };
}

}  // namespace attnfuzz
