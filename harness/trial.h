// The one path on which a case is run and judged.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "cases/values/expand.h"
#include "harness/answer.h"
#include "invariants/tally.h"
#include "oracles/record.h"

namespace attnfuzz {

// Ends the Result::Detail of a padded row that breaks its rule.
inline constexpr std::string_view kInPaddedRow = "in a row past its sequence's length";

struct Result : Outcome {
  bool no_room = false;    // It is refused for a GPU's lack of memory, and not by the kernel.
  bool tentative = false;  // It is refused for a layout that the kernel never promised to take.
  double max_score = 0;

  std::string message;           // Why a verdict came about that no element explains.
  int signal = 0;                // That a crash died of.
  bool is_unwritten = false;     // As in Damage.
  std::optional<Worst> worst;    // Else that element.
  OutputSet failed;              // As in Judgement.
  size_t step = 0;               // The call that either is about.
  std::vector<Outputs> outputs;  // Of each call that returned.
  std::vector<uint32_t> coverage;

  // Of the calls that invariants relate to the last one.
  struct Pairs {
    PairTallies tallies;
    std::array<double, kInvariantCount> efforts{};  // Their Work, with the kernel's overhead.
    double work = 0;                                // Of all, without it.
  };
  std::shared_ptr<const Pairs> pairs;    // Null if none was asked for.
  std::optional<InvariantId> invariant;  // That a verdict of kBitsDiffer is about, and which of its relatives.
  size_t relative = 0;
  std::shared_ptr<const Case> culprit;  // If the failure is not this case's own: one like the related call that failed.
  RelativeError error;  // The largest of any call, under the kernel's own rules. Past --max-rms, it is the `rms`.
  double waited = 0;    // The longest wait for a call.
  int64_t reruns = 0, recurred = 0;  // Of a hang that comes and goes.

  // Whether it is about finite values that lie beyond an element's budget or a row's.
  bool IsBeyondBudget() const { return attnfuzz::IsBeyondBudget(verdict) && message.empty(); }

  // The gradient that a failure is about, if it is about one.
  std::optional<OutputId> FailedGradient() const;
  // The case that the verdict is about.
  const Case& CaseOf(const Case& own) const { return culprit ? *culprit : own; }
  bool IsCrashOrHang() const { return verdict == Verdict::kCrash || verdict == Verdict::kHang; }

  bool Fails(const Settings& settings) const {
    return IsFailure(verdict) || (verdict == Verdict::kRefused && settings.strict && !no_room && !tentative);
  }

  // Takes the verdict on a call that gave nothing to judge, as VerdictByBehavior has it.
  void SetBehavior(const std::pair<Verdict, std::string>& behavior, const Response& response);

  // One line: the message, or "out[0,0,0,3] = 0.1104, exact 0.8721, budget 0.0036".
  std::string Detail() const;
};

// A case on its way through one or more kernels, which share its tensors and its answer.
class Trial {
 public:
  // A kernel gets it restated if it lies outside `within`, as if that were part of the kernel's domain.
  explicit Trial(Case c, Domain within = {}) : case_(std::move(c)), within_(std::move(within)), work_(Work(case_)) {}

  // Calls that no case describes, such as a recording's. They can be checked, but not run.
  explicit Trial(std::vector<Call> calls) : calls_(std::move(calls)) {}

  const Case& c() const { return case_; }
  double work() const { return work_; }

  // The case's own calls, and the answer to each. Both are made on first use.
  const std::vector<Call>& calls();
  const Expected& Answer(size_t step, const Criteria& criteria);

  // If the kernel appended codes of its own, they take the place of that call's. Its earlier answers are then gone.
  // If the outputs have a SuspectKeyHead, answers include it. Check and Confirm begin with this.
  void Adopt(size_t step, const Outputs& outputs);

  // The case as the kernel gets it. Empty if it lies outside the kernel's domain even when restated.
  const std::optional<Case>& RestatedFor(const Kernel& kernel);

  // Why the case is not for this kernel, by its domain or by --only. Empty if it is.
  std::optional<std::string> Objection(const Kernel& kernel);

  // A call of StepsOf(c()) as the kernel gets it. The earlier ones must be asked for in order.
  Call CallFor(const Step& step, const Kernel& kernel);

  // The calls that must agree with the last one, as the kernel gets them.
  std::vector<Relative> RelativesFor(InvariantId id, const Kernel& kernel);

  // Gives the kernel the case's call ahead of the next Run on it. False if that must wait for its turn.
  bool Queue(Kernel& kernel);

  // Empty where RestatedFor is. Ignores --only. A case that does not fail is then held against its relatives under each
  // of `invariants`. Their bits fail it only where the kernel has promised that invariant.
  std::optional<Result> Run(Kernel& kernel, const CallOptions& options = {}, Invariants invariants = {});

  // Judges what one of calls() gave, and adds that to `result` under --track-only and --max-rms. A sequence of calls is
  // reported by its first failure, or else by its highest ratio.
  Judgement Check(size_t step, const Outputs& outputs, const Criteria& criteria, Result* result = nullptr);

  // A result judged again as if the kernel had given only these of its gradients.
  Result WithGradients(const Result& result, OutputSet gradients, const Criteria& criteria);

  // Recomputes the row that failed in multiprecision, if a row did. Throws InternalError if the oracles differ.
  void Confirm(const Criteria& criteria, const Result& result, Mantissa bits = Mantissa::k113);

  // Likewise for a random decided row, if `credit` covers the work. Takes that off it.
  void Audit(const Kernel& kernel, Random& random, double& credit);

 private:
  bool BlamesLayout(const Step& step, Kernel& kernel, const CallOptions& options, Response& response);

  Case case_;
  Domain within_;
  double work_ = 0;
  std::vector<Call> calls_, earlier_calls_;   // The latter of one case in `before`.
  uint64_t restated_for_ = 0, taken_by_ = 0;  // Each a Kernel::id.
  std::optional<Case> restated_;
  struct Cached {
    size_t step;
    bool exact, all_rows;
    std::optional<int64_t> suspect;
    Rules rules;
    Expected expected;
  };
  std::list<Cached> answers_;
  std::optional<int64_t> suspect_;                          // In the outputs last adopted.
  std::map<uint64_t, std::shared_ptr<QueuedCall>> queued_;  // By Kernel::id.
  std::map<size_t, uint64_t> adopted_;                      // By step, a hash of the appended codes.
};

// The verdict on a call that has no output to judge, or whose output does not matter, with its message.
std::optional<std::pair<Verdict, std::string>> VerdictByBehavior(const Response& response, Step::Check check);

// Continues a hash with the bits of an output. Rows past a sequence's length may hold anything, so they are left out.
uint64_t HashOutput(const Attention& attention, const Outputs& outputs, uint64_t hash = 0);

// Whether a failure with this Result::Detail is past --max-rms, and not past a row's budget.
bool IsPastMaxRms(Verdict verdict, std::string_view detail);

// The case with the first value of each --param that it lacks.
Case WithParams(Case c, const Settings& settings);

}  // namespace attnfuzz
