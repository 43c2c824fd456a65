// The SIMD step of the flash kernel: one tile of queries takes in one tile of keys.
#pragma once

#include <cstdint>

#include "kernels/common/problem.h"

namespace attnfuzz::kernel {

inline constexpr int64_t kTileRows = 64, kTileKeys = 64;
inline constexpr int64_t kMaxLanes = 16;  // Floats in the widest vector used. It divides both tile sizes.

// Where element (row, column) of a tile's matrices lies. A tall tile keeps one query in each lane: its softmax needs no
// sum across lanes, and K and V are read where they lie, unpacked. A tile of a few queries would leave most lanes idle
// that way, so it is row-major and runs its vectors along the keys and channels.
struct TileLayout {
  int64_t rows;

  bool tall() const { return rows > 4; }
  int64_t padded_rows() const { return tall() ? (rows + kMaxLanes - 1) / kMaxLanes * kMaxLanes : rows; }
  int64_t column_step() const { return tall() ? padded_rows() : 1; }
  int64_t RowStart(int64_t row, int64_t columns) const { return tall() ? row : row * columns; }
};

// The softmax so far: out / sum is the answer over the keys taken in, and both are relative to exp(peak).
struct Running {
  float *peak, *sum;  // [rows]
  float* out;         // [rows, v_dim]
};

struct Tile {
  TileLayout layout;
  int64_t b, kv_head;
  float* q;  // [rows, head_dim]

  int64_t key_count;
  int64_t keys[kTileKeys];  // Rising, but not always consecutive.
  bool has_bias;
  float* bias;  // [rows, kTileKeys], with -infinity for a hidden key.

  float* scores;  // Scratch, [rows, kTileKeys].
  float* staged;  // Scratch, [kTileKeys, max(head_dim, v_dim)].
};

// Runs on the best instruction set that the processor has.
void AbsorbTile(const Problem& p, const Tile& tile, const Running& running);

}  // namespace attnfuzz::kernel
