#include "harness/pairs.h"

#include <algorithm>

#include "invariants/difference.h"

namespace attnfuzz {
namespace {

// A related call that crashes or damages memory has a fault of its own, unless the user has left such calls out or the
// kernel never promised to take its layout.
void NoteFailure(const Relative& relative, const Response& response, const Kernel& kernel, Result& result) {
  const auto behavior = VerdictByBehavior(response, Step::kWithinBudget).value();
  const Verdict verdict = behavior.first;
  const bool is_tentative =
      verdict == Verdict::kError && !response.lost_device && !kernel.descriptor().promised.Contains(relative.c);
  if (!IsFailure(verdict) || is_tentative || !kernel.settings().only.Contains(relative.c)) return;
  result = {{.ns = response.ns}};
  result.SetBehavior(behavior, response);
  result.waited = response.waited;
  result.culprit = std::make_shared<const Case>(relative.c);
}

// A difference in the forward pass explains one in the gradients, and so takes its place.
void NoteDifference(InvariantId id, size_t relative, const Difference& difference, Result& result) {
  const bool in_gradient = IsGradient(difference.output);
  if (result.invariant && (result.invariant != id || in_gradient || !result.FailedGradient())) return;
  result.verdict = Verdict::kBitsDiffer;
  result.message = difference.text;
  result.failed = in_gradient ? kEveryGradient : OutputSet().set(difference.output);
  result.invariant = id;
  result.relative = relative;
}

class PairRunner {
 public:
  PairRunner(Trial& trial, Kernel& kernel, const CallOptions& options, Result& result)
      : trial_(trial), kernel_(kernel), options_(options), result_(result) {}

  void Run(Invariants invariants) {
    for (const Invariant& invariant : kInvariants) {
      if (!invariants[invariant.id]) continue;
      const std::vector<Relative> relatives = trial_.RelativesFor(invariant.id, kernel_);
      for (size_t n = 0; n < relatives.size(); ++n) Compare(invariant.id, n, relatives[n]);
    }
    // Or what is mere chance would be put down to another invariant alone.
    if (!invariants[kRepeat] && std::ranges::any_of(pairs_->tallies, &PairTally::differ))
      Compare(kRepeat, 0, trial_.RelativesFor(kRepeat, kernel_).front());
    result_.pairs = pairs_;
  }

 private:
  void Compare(InvariantId id, size_t index, const Relative& relative) {
    const bool is_promised = kernel_.invariants()[id];
    // --only may be what keeps the kernel from crashing, so only a promise takes a call outside it.
    if (result_.culprit || (!is_promised && !kernel_.settings().only.Contains(relative.c))) return;
    const double work = Work(relative.c), overhead = kernel_.overhead();
    const Response response = relative.needs_fresh_worker ? kernel_.InvokeFresh(relative.call, work, options_)
                                                          : kernel_.Invoke(relative.call, work, options_);
    pairs_->work += work;
    pairs_->efforts[id] += work + kernel_.overhead() - overhead;
    if (VerdictByBehavior(response, Step::kWithinBudget)) return NoteFailure(relative, response, kernel_, result_);
    const std::optional<Difference> difference =
        FindDifference(result_.outputs.back(), relative, response.outputs, LeavesEmptyRowsOpen(kernel_));
    pairs_->tallies[id].Add(difference ? PairTally{1, 1, IsGradient(difference->output), trial_.c()} : PairTally{1});
    if (difference && is_promised) NoteDifference(id, index, *difference, result_);
  }

  Trial& trial_;
  Kernel& kernel_;
  const CallOptions& options_;
  Result& result_;
  std::shared_ptr<Result::Pairs> pairs_ = std::make_shared<Result::Pairs>();
};

}  // namespace

void RunPairs(Trial& trial, Kernel& kernel, const CallOptions& options, Invariants invariants, Result& result) {
  PairRunner(trial, kernel, options, result).Run(invariants);
}

}  // namespace attnfuzz
