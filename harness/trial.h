// The one path on which a case is run and judged.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "cases/recipe/case.h"
#include "harness/kernel.h"
#include "oracles/verdict.h"

namespace attnfuzz {

struct Result {
  Verdict verdict = Verdict::kUndecided;
  Figures figures;
  uint64_t output_hash = 0;
  int64_t ns = 0;
  bool sampled = false;
  bool no_room = false;  // It is refused for a GPU's lack of memory, and not by the kernel.
  double max_score = 0;

  std::string message;          // Why a verdict came about that no element explains.
  std::optional<Worst> worst;   // Else that element.
  size_t step = 0;              // The call that either is about.
  std::vector<Output> outputs;  // Of each call that returned.
  std::vector<uint32_t> coverage;
  RelativeError error;  // The largest of any call, under the kernel's own rules. Past --max-rms, it is the `rms`.
  double waited = 0;    // The longest wait for a call.
  int64_t reruns = 0, recurred = 0;  // Of a hang that comes and goes.

  // Whether it is about finite values that lie beyond an element's budget or a row's.
  bool IsBeyondBudget() const { return attnfuzz::IsBeyondBudget(verdict) && message.empty(); }

  bool Fails(const Settings& settings) const {
    return IsFailure(verdict) || (verdict == Verdict::kRefused && settings.strict && !no_room);
  }

  // Takes in the judgement of one call, under --track-only and --max-rms. A sequence of calls is reported by its first
  // failure, or else by its highest ratio.
  void Add(size_t call, const Judgement& judgement, const Expected& expected, const Settings& settings);

  // One line: the message, or "out[0,0,0,3] = 0.1104, exact 0.8721, budget 0.0036".
  std::string Detail() const;
};

// A case on its way through one or more kernels, which share its tensors and its answer.
class Trial {
 public:
  explicit Trial(Case c) : case_(std::move(c)), work_(Work(case_)) {}

  const Case& c() const { return case_; }
  double work() const { return work_; }

  // The calls that are judged, and the answer to each. Both are made on first use.
  const std::vector<Call>& calls();
  const Expected& Answer(size_t step, Allowances allow, const Kernel& kernel);

  // Empty if the case lies outside the kernel's domain even when restated. Ignores --only.
  std::optional<Result> Run(Kernel& kernel, const CallOptions& options = {});

  // Recomputes the row that failed in multiprecision, if a row did. Throws InternalError if the oracles differ.
  void Confirm(const Kernel& kernel, const Result& result);

  // Likewise for a random decided row, if `credit` covers the work. Takes that off it.
  void Audit(const Kernel& kernel, Random& random, double& credit);

 private:
  void JudgeStep(const Kernel& kernel, size_t step, Response& response, Result& result);

  Case case_;
  double work_;
  std::vector<Call> calls_;
  struct Cached {
    size_t step;
    bool exact, all_rows;
    Expected expected;
  };
  std::deque<Cached> answers_;
};

// Why a case is not for this kernel, by its domain or by --only. Empty if it is.
std::optional<std::string> Objection(const Kernel& kernel, const Case& c);

// The verdict on a call that has no output to judge, or whose output does not matter, with its message.
std::optional<std::pair<Verdict, std::string>> VerdictByBehavior(const Response& response, bool invalid);

// Continues a hash with the bits of an output. Rows past a sequence's length may hold anything, so they are left out.
uint64_t HashOutput(const Attention& attention, const Output& output, uint64_t hash = 0);

// Whether a failure with this Result::Detail is past --max-rms, and not past a row's budget.
bool IsPastMaxRms(Verdict verdict, std::string_view detail);

// The case with the first value of each --param that it lacks.
Case WithParams(Case c, const Settings& settings);

}  // namespace attnfuzz
