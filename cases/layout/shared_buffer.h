// Where a tensor lies in a buffer that it shares with others.
#pragma once

#include <optional>

#include "cases/layout/frame.h"

namespace attnfuzz {

// The buffer has a row for each token, or for each page of a pool. All sizes are in elements.
struct BufferPart {
  const Slot* host = nullptr;  // The tensor at the buffer's start, unless this is the one.
  int64_t pitch = 0;           // Of the rows. 0 if the tensor is its host once more.
  int64_t start = 0;           // Within a row.
};

// Empty for a tensor that has its memory to itself. Q must be added before K, and K before V.
std::optional<BufferPart> PartOf(const Frame& frame, const Frame::SlotLayout& slot);

}  // namespace attnfuzz
