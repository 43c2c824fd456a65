// The SIMD step of the flash kernel: one tile of queries takes in one tile of keys.
#pragma once

#include <cstdint>

#include "kernels/common/problem.h"

// The products keep vectors in arrays, which the scalable instruction sets do not allow.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif

namespace attnfuzz::kernel {

inline constexpr int64_t kTileRows = 64, kTileKeys = 64;
inline constexpr int64_t kMaxLanes = 16;  // Floats in the widest vector used. It divides both tile sizes.

// Where element (row, column) of a tile's matrices lies. A tall tile keeps one query in each lane: its softmax needs no
// sum across lanes, and K and V are read where they lie, unpacked. A tile of a few queries would leave most lanes idle
// that way, so it is row-major and runs its vectors along the keys and channels.
struct TileLayout {
  int64_t rows;
  bool is_always_tall = false;

  bool tall() const { return rows > 4 || is_always_tall; }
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

// What the backward pass adds to a tile.
struct BackwardStep {
  float lse[kTileRows], delta[kTileRows];  // An LSE of +infinity gives a row no weights.
  float *dout, *dq;                        // [rows, v_dim] and [rows, head_dim]
  float* dp;                               // Scratch, [rows, kTileKeys].
  // These are row-major whatever the layout, and their rows are padded to whole vectors.
  int64_t k_pitch, v_pitch;
  float *q_rows, *dout_rows;
  float *dk, *dv;  // Of all the head's keys.
};

// Both run on the best instruction set that the processor has. The second adds to dq, dk and dv.
void AbsorbTile(const Problem& p, const Tile& tile, const Running& running);
void DifferentiateTile(const Problem& p, const Tile& tile, const BackwardStep& step);

}  // namespace attnfuzz::kernel
