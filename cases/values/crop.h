// The tensors of a case that names a recording. They start at its origin, and wrap round where the case is larger.
// Like the patterns, their bits are part of the case format. Each throws InputError if the recording is not at hand.
#pragma once

#include <functional>

#include "cases/recipe/case.h"

namespace attnfuzz {

// Says how to read the recording with that hash. Only the latest one is held in memory: `tensors`, if they are given.
void Shelve(uint64_t hash, std::function<Attention()> read, std::optional<Attention> tensors);

// Its tensors, with zeros for padding. Throws InputError if it is unknown, gone or changed.
Attention Shelved(uint64_t hash);

// Shaped as those of patterns.h and masks.h.
Tensor CropQueries(const Case& c);
Tensor CropKeys(const Case& c);
Tensor CropValues(const Case& c);
Tensor CropDout(const Case& c);  // Made as without a recording if that has none, or the case names a pattern or a gain.
// The recorded codes and scales themselves, unless the case holds them in a way that cannot.
std::optional<Operand> CropCodes(const Case& c, const OperandMembers& operand, Encoded encoded);
Tensor CropMask(const Case& c);

// Shaped as those of masks.h and per_head.h. Each is made as without a recording if that has none. So are the usual
// slopes, and sinks that are not near.
Tensor CropKeyLists(const Case& c);
Tensor CropSlopes(const Case& c);
Tensor CropSinks(const Case& c);

}  // namespace attnfuzz
