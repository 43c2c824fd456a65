// Which other reading a failure is consistent with. That is evidence of its cause, and no proof.
#pragma once

#include <functional>
#include <vector>

#include "fuzz/generator.h"
#include "fuzz/reading.h"

namespace attnfuzz {

struct Fits {
  std::vector<Reading> readings;    // Every smallest one, the tightest first.
  std::optional<Case> over_budget;  // A neighbour that they also explain, and that fails with finite values.
};

// The readings that, added to `base`, keep every failed row decided and passing, and under which a short search around
// the case finds nothing over budget. The search skips the cases that `known` puts down to other faults.
Fits FindFits(Kernel& kernel, const Case& c, const Result& result, const Reading& base, const Generator& generator,
              const std::function<bool(const Case&)>& known);

}  // namespace attnfuzz
