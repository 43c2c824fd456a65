// Reads the tensors that options bring. Throws InputError.
#pragma once

#include "recordings/contents.h"
#include "recordings/recording.h"

namespace attnfuzz {

// Where the metadata head_dim_v says that V lies inside K, and the recording has no V, adds it and returns true.
bool AddLatentValues(Arrays& arrays);

// ALiBi slopes, sinks, key lists and head_dim_v. Q, K, V and their lengths must have been read.
void ReadOptionTensors(Contents& contents, Call& call);

}  // namespace attnfuzz
