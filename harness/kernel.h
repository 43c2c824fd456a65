// A kernel under test, behind a worker that is restarted whenever it dies, hangs or swells.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "cases/layout/frame.h"
#include "harness/catalog.h"
#include "harness/descriptor.h"
#include "harness/gpu_memory.h"
#include "harness/queue.h"
#include "harness/response.h"
#include "harness/settings.h"
#include "harness/worker.h"

namespace attnfuzz {

// How long to wait for a call, as against its usual limit.
enum class Patience {
  kShort,  // While shrinking a hang: a wrong guess there is caught when the result is confirmed.
  kUsual,
  kLong,  // To confirm that a hang is not just a slow call.
};

struct CallOptions {
  Patience patience = Patience::kUsual;
  int32_t repeats = 1;        // Response::ns is their sum.
  double cutoff = kInfinity;  // A time of Now(). A call that is still running then is given up, with CutOff.
};

struct CutOff {};

class Kernel {
 public:
  // Starts the worker. Throws InputError if the kernel cannot be loaded.
  explicit Kernel(Settings settings);

  const std::string& name() const { return settings_.kernel; }
  uint64_t id() const { return id_; }  // No other in this process has it.
  const Settings& settings() const { return settings_; }
  const Target& target() const { return target_; }
  const Descriptor& descriptor() const { return descriptor_; }

  // The kernel's own declarations, under the settings.
  const Rules& rules() const { return rules_; }
  Invariants invariants() const { return descriptor_.invariants | settings_.invariants; }

  // Whether a search is to draw backward passes, if the kernel takes them. A case that names one needs no leave.
  bool TestsBackward() const {
    return settings_.backward.value_or(descriptor_.tests_backward || !settings_.only.Allows(GetField("backward"), 0));
  }
  // What a search may draw.
  Domain Searchable() const {
    return descriptor_.domain & settings_.only & Domain::Parse(TestsBackward() ? "" : "backward=no");
  }

  // Whether it compiles anew for each shape: declared, or seen from the times of first calls.
  bool compiles() const { return descriptor_.compiles || slow_first_calls_ >= 3; }

  // Whether a first call on some shape may well take seconds.
  bool IsSlowToStart() const { return compiles() || slow_first_calls_ > 0 || probe_seconds_ > 2; }

  // The effort spent on it so far beyond the cases' own Work: calls, restarts and compilations, in the same unit.
  double overhead() const { return overhead_; }
  double CallOverhead() const;
  double RestartOverhead(bool after_hang) const;
  double CompileOverhead() const;  // Of a new shape.

  // As of the last call, or the start of the worker.
  const GpuMemory& gpu_memory() const { return gpu_memory_; }

  // The calls that a lack of GPU memory left open, and that keep a run from being clean: failures on a full GPU, and
  // under --strict any.
  int64_t unjudged() const { return unjudged_; }
  void SetAside();

  // `work` is the Work of the call, which stretches its time limit.
  Response Invoke(const Call& call, double work, const CallOptions& options = {});
  // Gives the worker a call ahead of its turn, if it can take one now, and otherwise returns null. Calls run in the
  // order in which they are queued or invoked.
  std::shared_ptr<QueuedCall> Queue(const Call& call, double work);
  // Its turn has come. It is made now if the worker ended before getting to it.
  Response Invoke(QueuedCall& queued, double work, const CallOptions& options);

  // With a core to spare, or on a GPU, queued calls run while this process works on. Otherwise the two take turns, so
  // that neither disturbs the other's caches or the kernel's time. Results do not depend on which.
  void SetSpareCore(bool has_one);
  // Lets the worker begin on what is queued, if they do not take turns.
  void Proceed();
  // The cores that the worker may be using at this moment.
  int BusyCores() const { return overlaps_ && !queue_.empty() ? settings_.threads : 0; }

  // As Invoke, in a worker of its own. The present one keeps whatever its calls have left in it.
  Response InvokeFresh(const Call& call, double work, const CallOptions& options);

  // Python source that makes this call. See protocol::Action::kSource.
  std::string Source(const Call& call);

  // The next call gets a fresh worker.
  void Restart();
  bool IsFresh() const { return worker_ == nullptr || calls_ == 0; }

 private:
  void Start(int kills = 0);
  bool StartIfRoom();
  double TimeLimit(double work, bool new_shape, Patience patience) const;
  void EndWorker();
  bool IsNewShape(const Frame& frame);
  void Collect(double cutoff);
  void Drain(double cutoff = kInfinity);
  // One try of a call: how long it may take, and what its worker had been through.
  struct Attempt {
    Frame& frame;
    int32_t repeats = 1;
    double limit = 0, cutoff = kInfinity;
    bool fresh = false, after_kill = false;
  };
  Response Exchange(Attempt attempt);
  Response Interpret(Attempt attempt, const Worker::Received& received);
  Response ExchangeWithRoom(Frame& frame, const CallOptions& options, const std::function<double()>& limit,
                            std::optional<Response> first = {});
  Response Complete(Frame& frame, double work, const CallOptions& options, QueuedCall* queued);
  bool IsGpuFullAfter(const Response& response);
  bool HasLeaked();
  void CheckForLeak();

  static inline uint64_t count_ = 0;
  uint64_t id_ = ++count_;
  Settings settings_;
  Target target_;
  Descriptor descriptor_;
  Rules rules_;
  std::string known_;  // The descriptor's text, which spares a restarted worker its probe.

  Arena arena_;
  std::unique_ptr<Worker> template_, worker_;  // The first, if there is one, forks the second.
  CallQueue queue_;
  bool overlaps_ = false;
  std::unordered_set<uint64_t> shapes_;  // That this worker has run.
  int64_t calls_ = 0, next_leak_call_ = 0, slow_first_calls_ = 0;
  std::optional<Holdings> settled_;  // After this worker's first call.
  GpuMemory gpu_memory_;
  int64_t unjudged_ = 0;
  double next_leak_check_ = 0;
  double overhead_ = 0, probe_seconds_ = 0, slowest_first_seconds_ = 0, total_seconds_ = 0, total_work_ = 0;
};

}  // namespace attnfuzz
