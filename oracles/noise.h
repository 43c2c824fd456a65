// Which heads have row budgets. docs/verdict.md says why it takes noise.
#pragma once

#include <cstdint>

#include "cases/attention.h"
#include "oracles/rules.h"

namespace attnfuzz {

// Whether a sequence is large enough to tell noise by. The errors of `low-sums` depend on V, so it has no row budget.
bool MayHaveRowBudgets(const Attention& attention, int64_t batch, Allowances allow);

// Whether, besides, the signs of a key head's V pass for fair coins, and its channels are of one size. A kernel that
// may round V also needs its values to be symmetric about zero. It looks at the values alone, within Attention::Reach.
bool HasRowBudgets(const Attention& attention, int64_t batch, int64_t kv_head, Allowances allow);

}  // namespace attnfuzz
