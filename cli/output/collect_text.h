// Showing what the tasks of an array have found together.
#pragma once

#include "cli/command.h"
#include "cluster/collect.h"

namespace attnfuzz {

// Prints the summary as text or JSON. Findings make the exit code 1. Without any, a task that saved nothing or failed,
// a part that cannot be read and a kernel that was never judged each make it 2.
ExitCode ConcludeArray(const Array& array, const Collected& collected, const Context& context);

}  // namespace attnfuzz
