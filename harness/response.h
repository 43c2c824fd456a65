// What came of one call, before any judging.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cases/layout/frame.h"

namespace attnfuzz {

struct Response {
  // kNoRoom: the GPU lacked memory, so the call counts neither for nor against the kernel.
  enum Kind { kReturned, kRefused, kError, kCrash, kHang, kNoRoom };
  Kind kind = kReturned;
  std::string message;  // Why it did not return.
  int signal = 0;       // That ended its worker.
  bool lost_device = false;
  Outputs outputs;
  std::optional<Damage> damage;
  int64_t ns = 0;
  double waited = 0;               // Seconds until the worker answered, any compilation included.
  std::vector<uint32_t> coverage;  // See kernels/worker/coverage.h.
};

}  // namespace attnfuzz
