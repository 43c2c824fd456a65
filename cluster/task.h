// One attempt at one task of an array, on a compute node.
#pragma once

#include <functional>

#include "cluster/array.h"

namespace attnfuzz {

// Runs `search` in a child process, on a database in $TMPDIR and for the time that earlier attempts have left, and
// ships its results until it ends. `search` returns an exit code, and throws nothing. Returns that code, but 0 for a
// search that found something: findings are for the merge to report.
int RunTask(const Array& array, int64_t task, const std::function<int(RunPlan)>& search);

}  // namespace attnfuzz
