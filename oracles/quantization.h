// What quantizing costs, whatever the kernel. It is no part of the verdict.
#pragma once

#include "cases/call.h"
#include "oracles/oracle.h"

namespace attnfuzz {

// The length of the difference between the exact answers with and without quantization, over the length of the latter.
// It is taken on a sample of the live rows of `expected`, the call's own answer. NaN if there is nothing to compare.
double QuantizationError(const Call& call, const Expected& expected, const OracleOptions& options);

}  // namespace attnfuzz
