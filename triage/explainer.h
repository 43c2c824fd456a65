// From one failure to a finding that says what it needs, what it fits and how large it is.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "db/finding.h"
#include "search/generator.h"
#include "triage/rerunner.h"

namespace attnfuzz {

using CaseFilter = std::function<bool(const Case&)>;

// Each `reading` is the one under which the failure was judged. The findings have no id yet.
class Explainer {
 public:
  struct Explanation {
    Finding finding;
    std::optional<Case> plainer;  // See Fits::over_budget.
  };

  // `code` is the kernel's EntryInfo::code.
  Explainer(Kernel& kernel, std::string code);

  // What the result itself says. It runs nothing.
  Finding Describe(const Case& c, const Result& failure, const Reading& reading) const;

  // The cases that may stand for `first`: as native as it is, and within --only if it is.
  CaseFilter StandIns(const Case& first) const;

  // Tries the neighbours of a shrunk case that are `valid`. The `known` ones belong to other faults.
  Explanation Explain(Rerunner& rerunner, const Shrunk& shrunk, const Reading& reading, const CaseFilter& valid,
                      const CaseFilter& known);

  // Returns Fits::over_budget.
  std::optional<Case> AddFits(Finding& finding, const Reading& reading, const CaseFilter& known);

  // The largest score of the case's last call.
  double MaxScore(const Case& c) const;

 private:
  void MeasureOnLouderValues(Finding& finding, const Reading& reading, const CaseFilter& valid);

  Kernel& kernel_;
  std::string code_;
  Generator generator_;  // Over all that the kernel and the settings allow.
};

}  // namespace attnfuzz
