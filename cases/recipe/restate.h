// Restating a case for a kernel that lacks one of its options, without changing the right answer.
#pragma once

#include <optional>

#include "cases/recipe/case.h"
#include "cases/recipe/domain.h"

namespace attnfuzz {

// The case as a kernel with this domain gets it: `c` itself if possible, or else in the kernel's own layout or form,
// with the rules that hide keys, and ALiBi, folded into a dense mask. The result describes the call that the kernel
// sees, but only RestateCall can make its tensors.
std::optional<Case> Restate(const Case& c, const Domain& domain);

// `call` comes from `c`, or from one of its steps, and `restated` from Restate(c, ...).
Call RestateCall(const Call& call, const Case& c, const Case& restated);

}  // namespace attnfuzz
