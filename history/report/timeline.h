// One kernel's error and time over its commits.
#pragma once

#include <vector>

#include "base/json_text.h"
#include "history/drift/snapshot.h"

namespace attnfuzz {

// `entries` are one kernel's, oldest code first. The members of the result are:
//   error, time  For each dtype, a list of {entry, value, cases}: the mean rms, or the mean time in ns.
//   gradients    For each gradient that the runs have, {output, error}.
//   benched      Whether the times are from `bench`, and not from the single calls of a replay.
//   steps        Each comparison of a run with an earlier one: {before, after, notes, changes}.
json TimelineJson(SnapshotReader& reader, const std::vector<Entry>& entries);

}  // namespace attnfuzz
