// The f64 oracle's working memory. Each thread keeps its own between calls, so that a small call allocates none.
#pragma once

#include <hwy/aligned_allocator.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <vector>

#include "oracles/block_keys.h"

namespace attnfuzz {

class Buffer {
 public:
  // Aligned for any vector. The contents are left over from earlier use.
  template <typename T>
  T* Take(int64_t count) {
    const size_t bytes = count * sizeof(T) + 1;
    if (bytes > bytes_) {
      Free();
      memory_ = hwy::AllocateAligned<uint8_t>(bytes + bytes / 8);
      if (!memory_) throw std::bad_alloc();
      bytes_ = bytes + bytes / 8;
    }
    return reinterpret_cast<T*>(memory_.get());
  }

  void Trim() {
    if (bytes_ > kKeptBytes) Free();
  }

 private:
  static constexpr size_t kKeptBytes = size_t{16} << 20;

  void Free() {
    memory_.reset();
    bytes_ = 0;
  }

  hwy::AlignedFreeUniquePtr<uint8_t[]> memory_;
  size_t bytes_ = 0;
};

struct ScoredChunk {
  KeyRange keys;
  int64_t at = 0, count = 0;  // Its elements in each array of scores: a whole number of vectors.
};

struct BlockMemory {
  BlockKeys keys;
  std::vector<ScoredChunk> chunks;
  Buffer scores, dots, exponentials, sizes, inputs;  // These grow with the number of keys.
  Buffer query, q, q_abs, rows, rows_abs, out, spread, partial_spread, tile, error_tile;
};

BlockMemory& ThreadBlockMemory();

}  // namespace attnfuzz
