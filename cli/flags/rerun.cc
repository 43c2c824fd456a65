#include "cli/flags/rerun.h"

namespace attnfuzz {

RunPlan RerunPlan(const std::string& command, const NamedCases& named, const KernelFlags& flags,
                  const Context& context) {
  RunPlan plan{.command = command, .database = context.db, .pinned = named.cases};
  plan.kernels =
      named.kernel.empty() ? flags.Resolve({"cpu.*"}, 1) : flags.ResolveStored(named.kernel, named.settings, 1);
  if (named.finding && named.finding->reruns > 0) plan.tries = static_cast<int>(TriesFor(*named.finding));
  return plan;
}

}  // namespace attnfuzz
