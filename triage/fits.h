// Which other reading a failure is consistent with. That is evidence of its cause, and no proof.
#pragma once

#include <functional>
#include <vector>

#include "search/generator.h"
#include "triage/reading.h"

namespace attnfuzz {

struct Fits {
  std::vector<Reading> readings;    // Every smallest one, the tightest first.
  std::optional<Case> over_budget;  // A neighbour that they also explain, and that fails with finite values.
};

// The readings that, added to `base`, leave no failed row beyond its budget, and under which a short search around the
// case finds none either. An allowance must also cause errors of the size seen. The search skips the cases that `known`
// puts down to other faults. For a failure in a gradient, allowances are limited to that, and no other is judged.
Fits FindFits(Kernel& kernel, const Case& c, const Result& failure, std::optional<OutputId> gradient,
              const Reading& base, const Generator& generator, const std::function<bool(const Case&)>& known);

// Likewise for one output that cannot be made again: every smallest set of allowances to add to the criteria. They are
// limited to the gradients that fail, if those do. `judgement` is its own. Nothing comes back if comparing the sizes of
// errors would take more than `max_work`.
std::optional<std::vector<OutputAllowances>> FittingAllowances(Trial& trial, const Outputs& output,
                                                               const Judgement& judgement, const Criteria& criteria,
                                                               double max_work);

}  // namespace attnfuzz
