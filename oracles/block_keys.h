// The keys that a block of rows may see, in chunks small enough for the first-level cache.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "oracles/block.h"
#include "oracles/rows.h"

namespace attnfuzz {

inline constexpr int64_t kChunkKeys = 64;

class BlockKeys {
 public:
  void Plan(const Attention& attention, const Block& block, const Expected& expected);

  // Rising. They leave out most keys that the band or the lists hide from all the rows.
  const std::vector<KeyRange>& chunks() const { return chunks_; }

  // Whether every row sees all of the chunk, with no bias. Chunks must be visited in order, here and in FillBias.
  bool IsOpen(KeyRange chunk);

  // Sets bias[key * width + row] for the chunk's keys, and the rest of its `count` elements to -infinity.
  // A bias that is not tame counts as 0 and is noted in `facts`. Returns whether any row sees any of the keys.
  bool FillBias(KeyRange chunk, int64_t width, int64_t count, double* bias, RowFacts* facts);

 private:
  struct Row {
    size_t next = 0, end = 0;  // In ranges_. Those before `next` lie before the current chunk.
    const std::byte* mask = nullptr;
    double slope = 0;
    int64_t position = 0;
  };

  void SkipTo(Row& row, int64_t key) const {
    while (row.next < row.end && ranges_[row.next].end <= key) ++row.next;
  }

  std::array<Row, kBlockRows> rows_;
  int row_count_ = 0;
  const Tensor* mask_ = nullptr;
  bool has_alibi_ = false;
  std::vector<KeyRange> ranges_, merged_, chunks_;
};

}  // namespace attnfuzz
