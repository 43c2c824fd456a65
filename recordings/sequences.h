// Reads Q, K, V, their lengths and the output from a recording, undoing the storage of its form. Throws InputError.
#pragma once

#include "recordings/contents.h"
#include "recordings/recording.h"

namespace attnfuzz {

// The form and the layout in `recording` must be set.
void ReadBatched(Contents& contents, Recording& recording);  // Dense, padded, sparse, decode and cache.
void ReadPacked(Contents& contents, Recording& recording);   // Packed and paged.

// Fails unless q has a type that attention runs in, or is fp8. Sets Attention::out_dtype, but no scales.
void CheckQueryType(const Contents& contents, Attention& attention);

// Fails unless a tensor has that type.
void CheckInputType(const std::string& name, const Tensor& tensor, const Attention& attention);

// Likewise, but it may hold the codes that the recording names.
void CheckKeyType(const Contents& contents, const std::string& name, const Tensor& tensor, const Attention& attention);

}  // namespace attnfuzz
