// Stopping cleanly on Ctrl-C, SIGTERM or SIGHUP.
#pragma once

#include <sys/types.h>

#include <vector>

namespace attnfuzz {

// Thrown out of any wait for a child once a signal has come.
struct Interrupted {};

void CatchInterrupts();
bool WasInterrupted();
int InterruptingSignal();  // The first that came, or 0.

// While one exists, Ctrl-Z waits for SuspendIfAsked, so that it can reach children outside our process group.
class SuspendRelay {
 public:
  SuspendRelay();
  SuspendRelay(const SuspendRelay&) = delete;
  ~SuspendRelay();

  // Returns once this process has been continued, and the children with it.
  void SuspendIfAsked(const std::vector<pid_t>& children) const;

 private:
  void (*before_)(int);
};

// Seconds on a clock that never goes back, and that all processes share.
double Now();

}  // namespace attnfuzz
