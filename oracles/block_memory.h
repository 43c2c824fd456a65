// The f64 oracle's working memory. Each thread keeps its own between calls, so that a small call allocates none.
#pragma once

#include <hwy/aligned_allocator.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <utility>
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
  static constexpr size_t kKeptBytes = size_t{32} << 20;

  void Free() {
    memory_.reset();
    bytes_ = 0;
  }

  hwy::AlignedFreeUniquePtr<uint8_t[]> memory_;
  size_t bytes_ = 0;
};

// What is kept of a chunk between the passes. Its arrays lie end to end, so that they can be prefetched as one.
struct ScoredChunk {
  KeyRange keys;
  int64_t count = 0;  // The elements of each array that count: a whole number of vectors.
  bool open = false;  // Every row sees every key, and the scores are the dots.
  std::span<std::byte> bytes;
  double* max = nullptr;  // For each lane, of the scores up to this chunk's last. `exponentials` are relative to it.
  // [key][row]. The dots share the scores' array where they can. Only Scoring::KeyError needs the sums of |k|.
  double *scores = nullptr, *dots = nullptr, *exponentials = nullptr, *key_sums = nullptr;
  void* sizes = nullptr;  // In the type of the budget's products.
};

struct ChunkLayout {
  size_t Bytes(int64_t keys) const {
    const size_t arrays = 2 + (biased ? 1 : 0) + (key_sums ? 1 : 0);
    return span * sizeof(double) + keys * width * (arrays * sizeof(double) + size_bytes);
  }

  // Gives the chunk its arrays, with room for `keys` keys, from the front of `unused`.
  void Place(int64_t keys, std::span<std::byte>& unused, ScoredChunk& chunk) const {
    chunk.bytes = unused.first(Bytes(keys));
    const auto take = [&](size_t bytes) {
      return reinterpret_cast<double*>(std::exchange(unused, unused.subspan(bytes)).data());
    };
    const size_t array_bytes = keys * width * sizeof(double);
    chunk.max = take(span * sizeof(double));
    chunk.scores = take(array_bytes);
    chunk.sizes = take(keys * width * size_bytes);
    chunk.exponentials = take(array_bytes);
    chunk.dots = biased ? take(array_bytes) : chunk.scores;
    chunk.key_sums = key_sums ? take(array_bytes) : nullptr;
  }

  int64_t width, span;  // A block's rows, and at least a vector of them.
  size_t size_bytes;
  bool biased, key_sums;
};

struct BlockMemory {
  BlockKeys keys;
  std::vector<ScoredChunk> chunks;
  Buffer scored;  // Grows with the number of keys.
  Buffer query, q, q_abs, rows, rows_abs, out, spread, partial_spread, tile, error_tile;
};

BlockMemory& ThreadBlockMemory();

}  // namespace attnfuzz
