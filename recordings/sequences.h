// Reads Q, K, V, their lengths and the output from a recording, undoing the storage of its form. Throws InputError.
#pragma once

#include "recordings/contents.h"
#include "recordings/recording.h"

namespace attnfuzz {

// The form and the layout in `recording` must be set.
void ReadBatched(Contents& contents, Recording& recording);  // Dense, padded, sparse, decode and cache.
void ReadPacked(Contents& contents, Recording& recording);   // Packed and paged.

// Fails unless the three tensors of attention share a type that it runs in.
void CheckInputType(const std::string& name, const Tensor& tensor, const Tensor& q);

}  // namespace attnfuzz
