// The supervisor of a run. It starts the jobs, alone writes the database, and outlives whatever happens to them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "campaign/job.h"
#include "campaign/plan.h"
#include "campaign/report.h"
#include "triage/known.h"

namespace attnfuzz {

struct Summary {
  std::string run;
  double seconds = 0;
  bool interrupted = false;
  int signal = 0;                     // That interrupted it, unless it came to a job alone.
  std::vector<KernelReport> kernels;  // In the plan's order.

  // What stopped the run early, once it had begun.
  std::string error;
  bool error_is_ours = false;

  bool locked = false;  // Results are waiting for another program to release the database.
  bool findings_saved = true;
  Sampling sampling;

  int64_t Cases() const;
};

// `progress` is called a few times a second. Throws InputError, having changed nothing, if the run cannot begin.
Summary RunCampaign(const RunPlan& plan, const std::function<void(const Summary&)>& progress);

// Likewise with `stand_in` in the place of each Job. It must end its process.
using StandIn = std::function<void(const JobShare&, Channel&)>;
Summary Supervise(const RunPlan& plan, const StandIn& stand_in, const std::function<void(const Summary&)>& progress);

}  // namespace attnfuzz
