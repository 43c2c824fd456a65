#include "cli/flags/search_flags.h"
#include "cli/output/progress.h"
#include "cli/output/summary.h"

namespace attnfuzz {

Action DefineFuzz(Command& command) {
  auto& flags = command.Make<SearchFlags>();
  flags.Define(command);
  command.ReportsChecks();
  command.Examples({"attnfuzz fuzz -k mine.py:attention --time 5m",
                    "attnfuzz fuzz -k torch.flash -k torch.math --only dtype=f16 --time 8h"});
  return [&](const Context& context) {
    RunPlan plan = flags.Resolve(context);
    plan.pinned = NightlySuite(plan);
    return Conclude(plan, RunWithProgress(plan), context);
  };
}

}  // namespace attnfuzz
