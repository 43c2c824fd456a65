// Showing what the tasks of an array have found together.
#pragma once

#include "cli/command.h"
#include "cluster/collect.h"

namespace attnfuzz {

// Prints the summary as text or JSON. Findings make the exit code 1. Without any, it is 2 for a task that did not
// finish or saved nothing, for a part that cannot be read, and where `fuzz` would give that.
ExitCode ConcludeArray(const Array& array, const Collected& collected, const Context& context);

}  // namespace attnfuzz
