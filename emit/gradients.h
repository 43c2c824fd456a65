// What an emitted program asks of a gradient.
#pragma once

#include "emit/script.h"
#include "oracles/verdict.h"

namespace attnfuzz {

// Its rows are single elements, since some may have no budget. A small gradient has all the others, and a large one the
// worst, others that failed, and some spread evenly. `got` may be absent.
void AddGradient(ScriptCall& call, const Output& output, const ExpectedGradient& expected, const Tensor& got,
                 const std::optional<Worst>& worst, const Settings& settings);

}  // namespace attnfuzz
