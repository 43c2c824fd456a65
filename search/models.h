// Cases with the heads of deployed models, at the lengths that servers see.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "search/generator.h"

namespace attnfuzz {

class Models {
 public:
  // Only the heads and options of the cases count. The jobs of a run take the large calls in turn.
  Models(const std::vector<Case>& suite, size_t job, size_t jobs);

  // A model or its neighbour, with as many of its heads as make sense on one device, and few enough tokens to be cheap.
  std::optional<Case> DrawSmall(const Generator& generator, Random& random) const;

  // A call that is large on several axes at once. Kernels pick their code by the head size and then by thresholds, so
  // each head size gets a turn in each phase of serving, the cheapest first. It has fewer heads if `max_work` asks for
  // that.
  std::optional<Case> DrawLarge(const Generator& generator, Random& random, double max_work);

 private:
  std::vector<Case> models_;
  std::set<int64_t> head_sizes_;
  size_t turn_, jobs_;
};

}  // namespace attnfuzz
