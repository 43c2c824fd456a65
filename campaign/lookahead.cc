#include "campaign/lookahead.h"

#include <algorithm>

namespace attnfuzz {
namespace {

constexpr size_t kLargestBatch = 16;
constexpr double kBatchWork = 2e6;  // The tensors of larger batches would push each other out of the cache.
// Cases that were drawn before a crash or a hang know nothing of it. So batches start from none after each, and grow
// too slowly for many such cases to meet the same fault.
constexpr size_t kCalmCasesToGrow = 32;

}  // namespace

// A slow kernel's cases are sized by the time that is left, which must not be stale.
size_t Lookahead::BatchSize() const {
  const bool is_slow =
      std::ranges::any_of(job_.subjects(), [](const auto& subject) { return subject->pace().IsSlow(); });
  return is_slow ? 0 : std::min(calm_cases_ / kCalmCasesToGrow, kLargestBatch);
}

void Lookahead::DrawBatch(size_t size, const std::function<std::unique_ptr<Drawn>()>& draw) {
  double work = 0;
  for (size_t n = 0; n < size && work < kBatchWork && std::ssize(cases_) < job_.RunsLeft(); ++n)
    work += cases_.emplace_back(draw())->trial.work();
}

Drawn* Lookahead::Front(const std::function<std::unique_ptr<Drawn>()>& draw) {
  // What a kernel has been given is judged even after the time is up.
  if (job_.IsDone()) return offered_ > (is_blocked_ ? 1 : 0) && !job_.MustStop() ? cases_.front().get() : nullptr;
  if (batch_left_ == 0) {
    if (cases_.empty()) DrawBatch(1, draw);
    batch_left_ = cases_.size();
    DrawBatch(BatchSize(), draw);
  }
  for (; cases_.size() > 1 && offered_ < cases_.size() && !is_blocked_; ++offered_)
    is_blocked_ = !job_.Queue(cases_[offered_]->owner, cases_[offered_]->trial);
  for (const auto& subject : job_.subjects()) subject->kernel().Proceed();
  return cases_.front().get();
}

void Lookahead::Pop(bool disturbed) {
  cases_.pop_front();
  batch_left_ -= std::min<size_t>(batch_left_, 1);
  offered_ -= std::min<size_t>(offered_, 1);
  is_blocked_ &= offered_ > 0;
  calm_cases_ = disturbed ? 0 : calm_cases_ + 1;
}

}  // namespace attnfuzz
