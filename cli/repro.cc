#include "cli/rerun.h"
#include "cli/summary.h"

namespace attnfuzz {
namespace {

struct Arguments {
  KernelFlags kernels;
  std::string source;
};

// A stored finding that fails as it did keeps its id and its explanation.
void Recognize(const Finding& stored, Summary& summary) {
  for (KernelReport& kernel : summary.kernels) {
    for (Finding& finding : kernel.findings) {
      if (finding.kernel != stored.kernel || finding.kind != stored.kind) continue;
      Finding recognized = stored;
      recognized.ratio = finding.ratio, recognized.detail = finding.detail, recognized.count = 1,
      recognized.fixed = false;
      if (!finding.others.empty()) recognized.others = finding.others;
      finding = recognized;
    }
  }
}

ExitCode Repro(const Arguments& arguments, const Context& context) {
  const NamedCases named = FindCases(arguments.source, context.db);
  Plan plan = RerunPlan("repro", named, arguments.kernels, context);
  plan.shrink = false;
  Summary summary = RunWithProgress(plan);
  if (named.finding) Recognize(*named.finding, summary);
  // Whenever its case fails, so does repro.
  for (Settings& settings : plan.kernels) settings.strict = true;
  for (KernelReport& kernel : summary.kernels) {
    for (Finding& finding : kernel.findings) finding.known.reset();
  }
  return Conclude(plan, summary, context);
}

}  // namespace

Action DefineRepro(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Positional("ID|CASE", arguments.source, Command::kRequired,
                     "The id of a finding or a case, a line of JSON, or a file of it");
  arguments.kernels.Define(command);
  command.Examples({"attnfuzz repro 3f9a1c",
                    R"(attnfuzz repro '{"dtype":"f16","q_len":8,"kv_len":65,"head_dim":64}' -k cpu.flash)"});
  return [&](const Context& context) { return Repro(arguments, context); };
}

}  // namespace attnfuzz
