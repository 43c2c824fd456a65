// Calls that a worker has been given ahead of their turn, each in a part of the arena of its own.
#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "cases/layout/frame.h"
#include "harness/response.h"
#include "harness/worker.h"

namespace attnfuzz {

struct QueuedCall {
  explicit QueuedCall(Call made) : call(std::move(made)), frame(call) {}
  QueuedCall(const QueuedCall&) = delete;

  Call call;
  Frame frame;
  bool new_shape = false;
  double limit = 0;  // Seconds, from when the call before it has been answered.

  uint64_t parts = 0;  // A bit for each part of the arena that it takes.
  std::optional<Worker::Received> received;
  std::optional<Response> response;  // Stays empty if its worker ended first.
};

// The worker answers each call as soon as it returns, so the first without an answer is the one that crashed or hangs.
class CallQueue {
 public:
  bool empty() const { return calls_.empty(); }
  bool Has(const QueuedCall& call) const;

  // Writes the call into the arena, and leaves its request with the worker to send. False if there is no room for it.
  bool Add(const std::shared_ptr<QueuedCall>& call, Arena& arena, Worker& worker);

  // Takes the first call, with what was `received` for it. Its frame lasts until the next Add. With `awaits_all`, a
  // wait for it is also one for the others, so that the worker is idle afterwards. `cutoff` is as in Worker::Receive.
  std::shared_ptr<QueuedCall> Take(Worker& worker, bool awaits_all, double cutoff);

  // Waits for every answer, up to `cutoff`. False if a call crashes or hangs.
  bool AllReturn(Worker& worker, double cutoff);

  void Clear() { calls_.clear(); }

 private:
  std::deque<std::shared_ptr<QueuedCall>> calls_;
};

}  // namespace attnfuzz
