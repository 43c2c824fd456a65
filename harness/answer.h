// Which oracle answers a kernel's call.
#pragma once

#include <string>

#include "harness/kernel.h"
#include "oracles/oracle.h"

namespace attnfuzz {

OracleOptions OracleOptionsOf(const Settings& settings);

// The CUDA oracle answers the large calls of a kernel on a GPU, on that GPU but in this process. The CPU answers all
// others, and every call once the CUDA oracle has failed.
Expected ExpectFor(const Kernel& kernel, const Attention& attention, Allowances allow);

// Why the CUDA oracle has failed this kernel, or "".
std::string CudaOracleFailure(const Kernel& kernel);

}  // namespace attnfuzz
