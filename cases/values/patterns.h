// The value patterns of Q, K, V and dout. Their bits are part of the case format: a pattern, once released, never
// changes.
#pragma once

#include "cases/recipe/case.h"

namespace attnfuzz {

// Each tensor of a case draws its noise from its own stream.
enum class Stream { kQ, kK, kV, kMask, kBlocks, kLevels, kNeedles, kSlopes, kSinks, kKeyLists, kTree, kScales, kDout };
uint64_t StreamKey(const Case& c, Stream stream, int64_t batch, int64_t head);

inline constexpr int64_t kMirroredGain = 12;  // Mirrored values are as large as normal ones with this gain.

// Row-major [B, H, S, D], but for the axes that K and V share, which have stride 0.
Tensor MakeQueries(const Case& c);
Tensor MakeKeys(const Case& c);
Tensor MakeValues(const Case& c);
Tensor MakeDout(const Case& c);

// Roughly the LSE of a row that sees so many keys, with no bias. Sinks are made from it, so it never changes either.
double TypicalLse(const Case& c, int64_t keys);

// An estimate from above of |q.k x scale|, without making the tensors. 0 for a recording, of which nothing is known.
double ScoreBound(const Case& c);

}  // namespace attnfuzz
