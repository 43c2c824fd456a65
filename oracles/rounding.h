// How large the errors of an allowance really are. Its budget is a worst case, and so covers far larger ones too.
#pragma once

#include "cases/attention.h"
#include "oracles/oracle.h"
#include "oracles/verdict.h"

namespace attnfuzz {

enum class ErrorSize { kSmaller, kAlike, kLarger };

// Compares the error in a few of the failed rows with what the roundings of `allow` cause there, by making those
// roundings in several ways and on shifted grids. `judgement` is that of `output` against `expected`.
ErrorSize CompareWithRounding(const Attention& attention, const Expected& expected, const Outputs& output,
                              const Judgement& judgement, const OutputAllowances& allowances);

// What that costs at least, in the multiply-adds that Expect does in the same time.
double RoundingWork(const Attention& attention);

}  // namespace attnfuzz
