// The harness's end of one worker process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "cases/dtype.h"
#include "harness/process.h"
#include "kernels/worker/arena_mapping.h"

namespace attnfuzz {

// Memory shared with workers. It has no name in the file system, so nothing is left behind however we die.
class Arena {
 public:
  Arena();
  Arena(const Arena&) = delete;

  int fd() const { return file_.get(); }

  // At least `bytes`, of which only the pages touched take memory. An earlier result is no longer valid, unless it
  // was for the same size. Throws InputError, where TryReserve returns null.
  std::byte* Reserve(int64_t bytes);
  std::byte* TryReserve(int64_t bytes);

 private:
  FileDescriptor file_;
  int64_t size_ = 0;
  ArenaMapping mapping_;
};

// What a kernel can leak.
struct Holdings {
  int64_t bytes = 0;  // Shared with no other process.
  int64_t descriptors = 0;
  int64_t tasks = 0;  // Threads and children, dead ones too.
};

class Worker {
 public:
  // A worker that is `wrapped` runs as the child of a tool, which gets time to write its report at the end.
  explicit Worker(Launch launch, const Arena* arena = nullptr, bool wrapped = false);
  ~Worker();

  // A fresh worker from one that has offered forks (see kernels/protocol.h). Null if that one has died since.
  std::unique_ptr<Worker> Fork(std::string_view argument);

  // With no message, the worker has died or has passed the time limit, and is of no more use.
  struct Received {
    std::optional<std::string> message;
    std::optional<int> wait_status;
    double seconds = 0;
    bool is_cut_off = false;

    // By SIGKILL or SIGTERM, which come from outside far more often than from the kernel.
    bool WasKilled() const;
  };

  // A message goes out with the next Flush or Receive. What the worker has printed is forgotten if it `is_idle`.
  void Send(std::string_view message, bool is_idle = true);
  void Flush();

  // `cutoff` is a time of Now(). Throws Interrupted on a signal.
  Received Receive(double limit_seconds, double cutoff = kInfinity);

  // "died of signal 11 (Segmentation fault)", with the last line that it printed since it was last idle.
  std::string Failure(const Received& received) const;

  Holdings Held() const;

 private:
  Worker() = default;
  // Returns the worker's ends of its socket and its output.
  std::pair<FileDescriptor, FileDescriptor> Connect();
  void AwaitEnd(double seconds);
  bool ReadSocket();
  bool ReadOutput();
  std::optional<std::string> TakeMessage();

  FileDescriptor socket_, output_;
  std::unique_ptr<Process> process_;
  std::string unsent_, inbox_, printed_;
  bool wrapped_ = false, stuck_ = false;
};

}  // namespace attnfuzz
