// Which oracle answers a kernel's call.
#pragma once

#include <string>

#include "harness/kernel.h"
#include "oracles/oracle.h"

namespace attnfuzz {

// What a call's outputs are held to, and where the oracle may run.
struct Criteria {
  Criteria(const Settings& settings, Rules rules) : settings(settings), rules(rules) {}
  Criteria(const Kernel& kernel)
      : settings(kernel.settings()),
        rules(kernel.rules()),
        device(kernel.descriptor().device),
        busy_cores(kernel.BusyCores()) {}

  const Settings& settings;
  Rules rules;
  std::string_view device;
  int busy_cores = 0;  // Left to the kernel, which is on a later call.
};

// Tells this process that it is one of `jobs`, so that the oracle keeps to its share of the usable cores. Until then it
// may use them all. A kernel's own threads are not affected.
void ShareCores(int jobs);

// With these, Expect throws Interrupted soon after a signal.
OracleOptions OracleOptionsOf(const Criteria& criteria);

// The CUDA oracle answers the large calls of a kernel on a GPU, on that GPU but in this process. The CPU answers all
// others, and every call once the CUDA oracle has failed.
Expected ExpectFor(const Criteria& criteria, const Attention& attention, std::optional<int64_t> suspect);

// Why the CUDA oracle has failed this kernel, or "".
std::string CudaOracleFailure(const Kernel& kernel);

}  // namespace attnfuzz
