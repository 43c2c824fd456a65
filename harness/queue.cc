#include "harness/queue.h"

#include <algorithm>

#include "harness/interrupt.h"
#include "kernels/wire.h"

namespace attnfuzz {
namespace {

constexpr int64_t kParts = 64, kPartBytes = 1 << 19;
constexpr double kBatchSeconds = 0.1;  // No result waits longer for those behind it, one of which may hang.

// As much again lies unused after a frame, so that a kernel which overruns its own is unlikely to reach the next.
int64_t PartsFor(const Frame& frame) { return (2 * frame.bytes() + kPartBytes / 2) / kPartBytes + 1; }

}  // namespace

bool CallQueue::Has(const QueuedCall& call) const {
  return std::ranges::any_of(calls_, [&](const auto& queued) { return queued.get() == &call; });
}

bool CallQueue::Add(const std::shared_ptr<QueuedCall>& call, Arena& arena, Worker& worker) {
  const int64_t count = PartsFor(call->frame);
  if (count > kParts / 2) return false;
  uint64_t used = 0;
  for (const auto& queued : calls_) used |= queued->parts;
  const uint64_t run = (uint64_t{1} << count) - 1;
  int64_t first = 0;
  while (first + count <= kParts && (run << first & used) != 0) ++first;
  std::byte* base = first + count <= kParts ? arena.TryReserve(kParts * kPartBytes) : nullptr;
  if (base == nullptr) return false;
  call->parts = run << first;
  call->frame.Write(base + first * kPartBytes);
  worker.Send(EncodeRequest(call->frame, protocol::Action::kRun, 1, first * kPartBytes), calls_.empty());
  calls_.push_back(call);
  return true;
}

std::shared_ptr<QueuedCall> CallQueue::Take(Worker& worker, bool awaits_all, double cutoff) {
  const std::shared_ptr<QueuedCall> first = calls_.front();
  if (!first->received) {
    first->received = worker.Receive(first->limit, cutoff);
    const double end = Now() + kBatchSeconds;
    for (size_t n = 1; awaits_all && n < calls_.size() && calls_[n - 1]->received->message; ++n) {
      Worker::Received received = worker.Receive(calls_[n]->limit, end);
      if (received.is_cut_off) break;
      calls_[n]->received = std::move(received);
    }
  }
  calls_.pop_front();
  return first;
}

bool CallQueue::AllReturn(Worker& worker, double cutoff) {
  return std::ranges::all_of(calls_, [&](const std::shared_ptr<QueuedCall>& call) {
    if (!call->received) call->received = worker.Receive(call->limit, cutoff);
    return call->received->message || call->received->is_cut_off;
  });
}

}  // namespace attnfuzz
