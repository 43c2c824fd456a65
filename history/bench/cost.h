// The least that any kernel must do for a call.
#pragma once

#include "cases/attention.h"

namespace attnfuzz {

struct Cost {
  double flops = 0;  // Of the two products, over the visible scores.
  double bytes = 0;  // Q, the output and the mask, and each row of K and V that some query sees, all once.
};

Cost CostOf(const Attention& attention);

}  // namespace attnfuzz
