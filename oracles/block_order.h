// How the rows of a call are cut into blocks.
#pragma once

#include <functional>
#include <vector>

#include "oracles/block.h"

namespace attnfuzz {

// How many rows from `first` on are of one head of one sequence.
size_t RowsOfHead(const std::vector<ExpectedRow>& rows, size_t first);

// The cut depends on the call and `most_rows` alone, a power of two up to kBlockRows. The blocks of one key head follow
// each other.
void ForEachBlock(const Attention& attention, const std::vector<ExpectedRow>& rows, int most_rows,
                  const std::function<void(const Block&)>& visit);

}  // namespace attnfuzz
