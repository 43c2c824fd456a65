// Which oracle answers a kernel's call.
#pragma once

#include <string>

#include "harness/kernel.h"
#include "oracles/oracle.h"

namespace attnfuzz {

// Tells this process that it is one of `jobs`, so that the oracle keeps to its share of the usable cores. Until then it
// may use them all. A kernel's own threads are not affected.
void ShareCores(int jobs);

// With these, Expect throws Interrupted soon after a signal.
OracleOptions OracleOptionsOf(const Settings& settings);

// The CUDA oracle answers the large calls of a kernel on a GPU, on that GPU but in this process. The CPU answers all
// others, and every call once the CUDA oracle has failed.
Expected ExpectFor(const Kernel& kernel, const Attention& attention, Allowances allow);

// Why the CUDA oracle has failed this kernel, or "".
std::string CudaOracleFailure(const Kernel& kernel);

}  // namespace attnfuzz
