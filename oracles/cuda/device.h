// What the program and the module cuda_oracle.so say to each other. Both come from one build.
//
// The host cuts the rows into the same blocks and chunks of keys as for the SIMD oracle, and sends them in slabs of a
// bounded size. The device keeps the scores of one slab, so its memory never grows with q_len x kv_len.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "oracles/budget.h"

namespace attnfuzz::device {

inline constexpr int kRows = 32;           // At most, in a block.
inline constexpr int kKeys = 64;           // At most, in a chunk. It takes this many places in a row of scores.
inline constexpr int kStretchChunks = 32;  // A block's product with V is shared out in stretches of this many chunks.

// From a tensor's first element to its last.
struct Bytes {
  const std::byte* data = nullptr;
  size_t size = 0;
};

// Strides and places are in elements, here and below.
struct Problem {
  Arithmetic arithmetic;
  DType dtype, mask_dtype;
  int64_t rows, head_dim, v_dim;
  int64_t batch, kv_heads, kv_len;
  int64_t k_strides[3], v_strides[3], mask_stride;
  int64_t block_k, list_size, list_stride;
};

struct Inputs {
  Bytes q, k, v, mask, lists;
};

struct Row {
  int64_t index;  // In Expected::rows.
  int64_t block;
  int64_t q_at, mask_at, list_at;
  int64_t begin, end;  // Its band.
};

struct Block {
  int64_t first_row, rows, first_chunk, chunks, first_stretch, stretches;
  int64_t k_at, v_at;
  int64_t first_key;  // Of its key head, among the keys of all heads.
  int64_t scores_at;  // [rows][chunks][kKeys]
  bool tame_head, row_budgets;
};

struct Chunk {
  int64_t begin;
  int32_t keys, block;
};

struct Stretch {
  int64_t first_chunk;
  int32_t chunks, block;
};

// Its indices point into its own vectors.
struct Slab {
  std::vector<Row> rows;
  std::vector<Block> blocks;
  std::vector<Chunk> chunks;
  std::vector<Stretch> stretches;
  int64_t scores = 0;
};

struct RowResult {
  bool sees_key, tame, nan_query, decided;
  double lse, lse_budget, max_dot, row_budget;  // Set in a live row only.
};

// Every method throws std::runtime_error with CUDA's reason when it fails.
class Oracle {
 public:
  virtual ~Oracle() = default;
  virtual void Begin(const Problem& problem, const Inputs& inputs) = 0;
  virtual void Compute(const Slab& slab) = 0;  // Returns before the device has finished.
  virtual void Finish(RowResult* rows, double* out, double* budget) = 0;
};

// The module's one symbol, whose caller owns the result.
using Open = Oracle* (*)(int ordinal);
inline constexpr const char* kOpenSymbol = "attnfuzz_open_cuda_oracle";

}  // namespace attnfuzz::device
