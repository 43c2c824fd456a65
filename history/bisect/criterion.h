// What makes a commit good or bad.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "db/run_writer.h"
#include "harness/kernel.h"

namespace attnfuzz {

// A criterion sees the good end first, then the bad end, and then the commits between.
enum class Place { kGoodEnd, kBadEnd, kBetween };

struct Assessment {
  enum Mark { kGood, kBad, kSkip };
  Mark mark = kSkip;
  std::string detail;
};

std::string Name(Assessment::Mark mark);  // As `git bisect` takes it.

class Criterion {
 public:
  virtual ~Criterion() = default;

  // Logs its results to `run`, whose one entry is `kernel`.
  virtual Assessment Assess(Place place, Kernel& kernel, const Database& database, RunWriter& run) = 0;

  // What to try if the bad end is good.
  virtual std::string Advice() const = 0;
};

// Bad if the case fails in any of `tries`. The default depends on how often the finding recurred, if there is one.
std::unique_ptr<Criterion> FindingCriterion(Case c, const std::optional<Finding>& finding,
                                            std::optional<int64_t> tries);

// Bad if worse than the good end by more than `threshold`, on the metric and the slice where the bad end is worst.
// `metric` is one of Change's, or empty for any but time.
std::unique_ptr<Criterion> DriftCriterion(std::vector<Case> cases, std::string metric, double threshold);

}  // namespace attnfuzz
