// How a Problem is cut into blocks of threads, and which rows and keys fall to each.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/problem.h"

namespace attnfuzz::kernel::gpu {

inline constexpr int kThreads = 128;
inline constexpr int kTileRows = 64;  // 16 for each warp.
inline constexpr int64_t kMostKeys = 1 << 30;

// The mistakes of the zoo. The bundled kernels are compiled without them.
enum class Fault { kNone, kMissingBarrier, kStorePastRow, kStaleValueRows, kHeadsInGridY };

struct LaunchPlan {
  Problem p;
  Fault fault;

  // Whether a tensor's rows are whole, aligned chunks of 16 bytes.
  bool q_chunked, k_chunked, v_chunked, out_chunked;

  // Query heads that share their keys share tiles too, unless each has its own list of blocks. So the rows of a
  // sequence are its queries, each repeated for `tile_heads` heads. No tile crosses the end of a band of rows, which is
  // a row of blocks in the sparse form and the whole sequence otherwise.
  int64_t tile_heads, band_rows;
  unsigned tiles_per_band, tiles, head_groups, splits;

  // With several splits, each leaves for each row its maximum, its sum and v_dim sums of V, not yet divided.
  float* partials;

  __host__ __device__ int64_t PartialFloats() const { return p.v_dim + 2; }

  // The first split's. The others follow it.
  __device__ float* Partial(int64_t b, int64_t head, int64_t query) const {
    const int64_t token = p.q_starts != nullptr ? p.q_starts[b] + query : b * p.q.size.token + query;
    return partials + (token * p.heads + head) * splits * PartialFloats();
  }
};

template <typename T>
__device__ __forceinline__ T Min(T x, T y) {
  return y < x ? y : x;
}

struct Positions {
  int begin, end;
};

// The rows of one block of threads, and the list of keys that they attend to. A key's position in the list is its
// index, except in the sparse form, where the kept blocks stand end to end.
class Assignment {
 public:
  __device__ explicit Assignment(const LaunchPlan& plan) : plan_(plan) {
    const Problem& p = plan.p;
    unsigned rest = blockIdx.y * gridDim.x + blockIdx.x;
    const unsigned tile = plan.tiles - 1 - rest % plan.tiles;  // The last rows see most keys, so they start first.
    rest /= plan.tiles;
    split = static_cast<int>(rest % plan.splits);
    rest /= plan.splits;
    first_head_ = static_cast<int>(rest % plan.head_groups * plan.tile_heads);
    b = static_cast<int>(rest / plan.head_groups);
    kv_head = static_cast<int>(first_head_ / p.Group());

    const int64_t band_start = tile / plan.tiles_per_band * plan.band_rows;
    const int64_t band_end = Min(band_start + plan.band_rows, p.QLen(b) * plan.tile_heads);
    first_row_ = band_start + int64_t{tile % plan.tiles_per_band} * kTileRows;
    rows = band_end <= first_row_ ? 0 : static_cast<int>(Min<int64_t>(band_end - first_row_, kTileRows));
    if (p.blocks && rows > 0) kept_ = p.KeptBlocks(b, first_head_, first_row_);
  }

  __device__ int64_t Head(int row) const { return first_head_ + (first_row_ + row) % plan_.tile_heads; }
  __device__ int64_t Query(int row) const { return (first_row_ + row) / plan_.tile_heads; }
  __device__ char* QueryRow(const View& view, int row) const {
    return plan_.p.QueryRow(view, b, Head(row), Query(row));
  }

  // What the length, the causal rule and the window leave to a row. Both ends rise with the row.
  __device__ Positions Visible(int row) const {
    const Range keys = plan_.p.Visible(b, Query(row));
    return {KeysBefore(static_cast<int>(keys.begin)), KeysBefore(static_cast<int>(keys.end))};
  }

  // This split's part of all that the rows see: a whole number of `step`s, but for the last.
  __device__ Positions Share(int step) const {
    const int64_t begin = Visible(0).begin, end = Visible(rows - 1).end, round = int64_t{plan_.splits} * step;
    const int64_t length = (end - begin + round - 1) / round * step;
    return {static_cast<int>(Min(begin + split * length, end)),
            static_cast<int>(Min(begin + (split + 1) * length, end))};
  }

  // Whether the keys at consecutive positions are one stride apart.
  __device__ bool linear() const { return !plan_.p.blocks && plan_.p.block_table == nullptr; }

  __device__ int Key(int position) const {
    return plan_.p.blocks ? kept_[position / BlockKeys()] * BlockKeys() + position % BlockKeys() : position;
  }

  int b, kv_head, split, rows;

 private:
  __device__ int BlockKeys() const { return static_cast<int>(Min(plan_.p.options.block_k, int64_t{kMostKeys})); }

  __device__ int KeysBefore(int key) const {
    if (!plan_.p.blocks) return key;
    const int block = key / BlockKeys(), entries = static_cast<int>(plan_.p.blocks.size.channel);
    int low = 0;
    for (int high = entries; low < high;) {
      const int middle = (low + high) / 2;
      if (kept_[middle] < block) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low * BlockKeys() + (low < entries && kept_[low] == block ? key % BlockKeys() : 0);
  }

  const LaunchPlan& plan_;
  int first_head_;
  int64_t first_row_;
  const uint16_t* kept_ = nullptr;
};

}  // namespace attnfuzz::kernel::gpu
