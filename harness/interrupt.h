// Stopping cleanly on Ctrl-C, SIGTERM or SIGHUP.
#pragma once

namespace attnfuzz {

// Thrown out of any wait for a child once a signal has come.
struct Interrupted {};

void CatchInterrupts();
bool WasInterrupted();

// Seconds on a clock that never goes back, and that all processes share.
double Now();

}  // namespace attnfuzz
