// The multiprecision oracle: the definition of attention, one row at a time, in 113 bits.
#pragma once

#include "oracles/budget.h"
#include "oracles/oracle.h"
#include "oracles/rows.h"

namespace attnfuzz {

// Fills in a row of `expected`, which comes with its coordinates. Returns the largest |q.k x scale| of its visible
// keys.
double ExactRow(const Attention& attention, const Arithmetic& arithmetic, HeadFacts head, Expected& expected,
                size_t index, Mantissa bits = Mantissa::k113);

}  // namespace attnfuzz
