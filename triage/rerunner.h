// Running a kernel again and again on cases that may fail as an earlier one did, within a limit on effort.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "triage/known.h"
#include "triage/minimizer.h"
#include "triage/reading.h"

namespace attnfuzz {

// A hang may be a stall, and a kill may come from outside. Such a failure counts only once a fresh worker has repeated
// it, which is before a Rerunner gets it.
bool IsDoubtful(const Result& result);

class Rerunner {
 public:
  // `failure` is how the case failed under `reading`. `out_of_time` may end the work before the effort is spent. A
  // failure that `known` covers is another one.
  Rerunner(Kernel& kernel, const KnownFindings& known, Reading reading, const Result& failure, double max_effort,
           std::function<bool()> out_of_time);

  // The case that fails so in a fresh worker: `c` itself, or `c` after some of the calls in `history`, the latest last.
  // Learns on the way whether the failure is flaky.
  std::optional<Case> Confirm(const Case& c, const std::vector<Case>& history);

  // Whether the case fails every time in the present worker. That spares Confirm's restart, if shrinking then succeeds.
  bool Recurs(const Case& c);

  // Empty if the result does not fail in a fresh worker.
  std::optional<Shrunk> TryShrink(const Case& c, const std::function<bool(const Case&)>& allowed);

  // For a confirmed case. Falls back on slower ways until one holds.
  Shrunk Shrink(const Case& c, const std::function<bool(const Case&)>& allowed);

  // For trying neighbours of a shrunk case. It has a further share of effort of its own.
  ShrinkProblem Problem(std::function<bool(const Case&)> allowed, double share);

  // The latest failure that was confirmed.
  const Result& failure() const { return failure_; }
  int64_t reruns() const { return reruns_; }  // That Confirm made.
  double effort() const { return work_ + kernel_.overhead() - first_overhead_; }

  // Of a flaky failure: counts in `reruns` and `recurred` how often the case fails. Both stay 0 otherwise.
  void CountRecurrences(Finding& finding);

 private:
  std::optional<Result> RunOnce(const Case& c, Patience patience);
  std::optional<Result> Run(const Case& c, Patience patience);
  int64_t Tries(const Case& c) const;
  bool FailsFresh(const Case& c);

  Kernel& kernel_;
  const KnownFindings& known_;
  Reading reading_;
  Result failure_;
  const std::optional<OutputId> gradient_;  // That the first failure was about.
  std::optional<Case> confirmed_;           // The case of `failure_`, once a fresh worker has shown it.
  double max_effort_, first_overhead_, work_ = 0;
  std::function<bool()> out_of_time_;
  int64_t reruns_ = 0;
  std::unordered_map<uint64_t, Verdict> verdicts_;  // The latest on each candidate, by its id.
  int64_t tries_ = 1;                               // Of each candidate, where the failure does not always recur.
  bool restart_ = false;                            // Before each candidate, where the kernel keeps state.
};

}  // namespace attnfuzz
