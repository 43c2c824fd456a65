// The f64 oracle, on a block of rows that share a key head.
#pragma once

#include <array>
#include <cstddef>

#include "oracles/budget.h"
#include "oracles/oracle.h"
#include "oracles/rows.h"

namespace attnfuzz {

inline constexpr int kBlockRows = 64;  // At most.

struct Block {
  int64_t batch = 0, kv_head = 0;
  int count = 0;
  std::array<size_t, kBlockRows> rows;  // In Expected::rows.
};

// Fills in the block's part of `expected`, and returns the largest |q.k x scale| of a visible key of its live rows.
// Keeps every score of the block, for the keys that any of its rows may see, in memory that the thread reuses.
double ExpectBlock(const Attention& attention, const Arithmetic& arithmetic, const Block& block, HeadFacts head,
                   Expected& expected);

// Frees that memory, if a long row has made it large.
void TrimBlockMemory();

}  // namespace attnfuzz
