// The multiprecision oracle: the definition of attention, one row at a time, in 113 bits.
#pragma once

#include "oracles/budget.h"
#include "oracles/oracle.h"
#include "oracles/rows.h"

namespace attnfuzz {

// Fills in `row`, which comes with its coordinates. If it is live, also writes v_dim elements each to `out` and
// `budget`. Returns the largest |q.k x scale| of its visible keys.
double ExactRow(const Attention& attention, const Arithmetic& arithmetic, HeadFacts head, ExpectedRow& row, double* out,
                double* budget);

}  // namespace attnfuzz
