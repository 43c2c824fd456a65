// Lets other writers in between the transactions of a long task.
#pragma once

#include <chrono>
#include <thread>

namespace attnfuzz {

// SQLite keeps no queue for its write lock: whoever waits only looks now and then, and would never find it free.
class Pacer {
 public:
  // Call between transactions. Pauses for long enough to be noticed, once in every second of work.
  void Yield() {
    using namespace std::chrono_literals;
    if (std::chrono::steady_clock::now() - since_ < 1s) return;
    std::this_thread::sleep_for(120ms);
    since_ = std::chrono::steady_clock::now();
  }

 private:
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
};

}  // namespace attnfuzz
