// How large a case is, and whether it may run.
#pragma once

#include "cases/recipe/case.h"

namespace attnfuzz {

// Which rows of a large call the oracle answers, and whether the answer is also copied into f64 tensors.
enum class Answered { kSample, kAll, kExported };

// Roughly the bytes that attnfuzz holds for a case: its tensors, their frame and the answer. The kernel's own come on
// top. It errs low, so that nothing which would have run is refused.
double Footprint(const Case& c, Answered answered = Answered::kSample);

// An empty axis counts as 1.
double MaskElements(const Case& c);

// Throws InputError for a case past a limit. That does not depend on the machine.
void CheckLimits(const Case& c);

// Whether a case is within the limits and fits this machine.
bool IsRunnable(const Case& c);

void CheckMemory(const Case& c, Answered answered);

}  // namespace attnfuzz
