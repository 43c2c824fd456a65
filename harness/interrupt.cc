#include "harness/interrupt.h"

#include <chrono>
#include <csignal>

namespace attnfuzz {
namespace {

volatile std::sig_atomic_t interrupted = 0, asked_to_suspend = 0;

void AskToSuspend(int /*signal*/) { asked_to_suspend = 1; }

}  // namespace

void CatchInterrupts() {
  struct sigaction action = {};
  action.sa_handler = [](int signal) { interrupted = interrupted != 0 ? interrupted : signal; };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction before = {};
    sigaction(signal, nullptr, &before);
    if (signal != SIGHUP || before.sa_handler != SIG_IGN) sigaction(signal, &action, nullptr);  // Respects nohup.
  }
}

bool WasInterrupted() { return interrupted != 0; }

int InterruptingSignal() { return interrupted; }

SuspendRelay::SuspendRelay() : before_(std::signal(SIGTSTP, AskToSuspend)) {}
SuspendRelay::~SuspendRelay() { std::signal(SIGTSTP, before_); }

void SuspendRelay::SuspendIfAsked(const std::vector<pid_t>& children) const {
  if (asked_to_suspend == 0) return;
  asked_to_suspend = 0;
  for (const pid_t child : children) kill(child, SIGSTOP);
  std::signal(SIGTSTP, before_);
  std::raise(SIGTSTP);
  std::signal(SIGTSTP, AskToSuspend);
  for (const pid_t child : children) kill(child, SIGCONT);
}

double Now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

}  // namespace attnfuzz
