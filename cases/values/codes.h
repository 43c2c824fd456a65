// The codes and scales of a case. Their bits are part of the case format, like those of the patterns.
#pragma once

#include "cases/recipe/case.h"

namespace attnfuzz {

// Encodes the tensors of a call as the case says. It keeps what they held in Call::unquantized.
void QuantizeKeys(const Case& c, Call& call);
void QuantizeQueries(const Case& c, Call& call);

}  // namespace attnfuzz
