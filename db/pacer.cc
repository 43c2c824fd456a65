#include "db/pacer.h"

#include <thread>

namespace attnfuzz {

void Pacer::Yield() {
  using namespace std::chrono_literals;
  if (std::chrono::steady_clock::now() - since_ < 1s) return;
  std::this_thread::sleep_for(120ms);
  since_ = std::chrono::steady_clock::now();
}

}  // namespace attnfuzz
