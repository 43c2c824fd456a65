// Cuts a Problem of any form into the tiles of tile.h, for both passes. Keys that no query of a tile sees are never
// read.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "kernels/common/elements.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tile.h"

namespace attnfuzz::kernel {

inline int64_t Padded(int64_t floats) { return (floats + kMaxLanes - 1) / kMaxLanes * kMaxLanes; }

// Aligned to a vector, and kept between calls. It holds whatever the last call left.
inline float* Scratch(int64_t floats) {
  thread_local std::vector<float> memory;
  if (std::ssize(memory) < floats + kMaxLanes) memory.resize(floats + kMaxLanes);
  void* start = memory.data();
  size_t room = memory.size() * sizeof(float);
  return static_cast<float*>(std::align(kMaxLanes * sizeof(float), floats * sizeof(float), start, room));
}

class Tiler {
 protected:
  struct Row {
    int64_t head, query, begin, end;

    Row() {}  // Leaves the array of rows uninitialized, which a tiny call notices.
    Row(int64_t h, int64_t i, Range visible) : head(h), query(i), begin(visible.begin), end(visible.end) {}
  };

  const Row& LastRow() const { return rows_[tile_.layout.rows - 1]; }

  Tiler(const Problem& p, Tiling tiling)
      : p_(p),
        is_invariant_(tiling == Tiling::kInvariant),
        most_rows_(TileLayout{std::min(kTileRows, p.q.size.token * p.Group()), is_invariant_}.padded_rows()) {
    tile_.layout.is_always_tall = is_invariant_;
  }

  // Gives the tile its memory, and returns `more` floats beside it.
  float* Allocate(int64_t more) {
    const int64_t queries = Padded(most_rows_ * p_.head_dim), staged = kTileKeys * std::max(p_.head_dim, p_.v_dim);
    tile_.q = Scratch(queries + 2 * most_rows_ * kTileKeys + staged + more);
    tile_.bias = tile_.q + queries;
    tile_.scores = tile_.bias + most_rows_ * kTileKeys;
    tile_.staged = tile_.scores + most_rows_ * kTileKeys;
    return tile_.staged + staged;
  }

  // Calls `visit` with each tile of a key head's queries loaded. Query heads that share their keys share tiles too,
  // unless each has its own list of blocks. Queries do, unless each has its own list of keys.
  template <typename Visit>
  void ForEachQueryTile(int64_t b, int64_t kv_head, Visit visit) {
    const int64_t heads = p_.blocks ? 1 : p_.Group(), total = p_.QLen(b) * heads;
    tile_.b = b;
    tile_.kv_head = kv_head;
    for (int64_t head = kv_head * p_.Group(); head < (kv_head + 1) * p_.Group(); head += heads) {
      for (int64_t first = 0; first < total; first += tile_.layout.rows) {
        const int64_t room = p_.blocks    ? p_.options.block_q - first % p_.options.block_q
                             : p_.indices ? heads - first % heads
                                          : kTileRows;
        tile_.layout.rows = std::min({kTileRows, total - first, room});
        for (int64_t r = 0; r < tile_.layout.rows; ++r) {
          const int64_t query = (first + r) / heads;
          rows_[r] = {head + (first + r) % heads, query, p_.Visible(b, query)};
        }
        LoadQueries();
        visit();
      }
    }
  }

  // Calls `visit` with each tile of those keys, and its bias, that one of the queries sees.
  template <typename Visit>
  void ForEachKeyTile(Range keys, Visit visit) {
    keys = {std::max(keys.begin, rows_[0].begin), std::min(keys.end, LastRow().end)};
    const auto flush = [&] {
      tile_.has_bias =
          p_.mask || p_.slopes || tile_.keys[0] < LastRow().begin || tile_.keys[tile_.key_count - 1] >= rows_[0].end;
      if (!tile_.has_bias || FillBias()) visit();
      tile_.key_count = 0;
    };
    const auto add = [&](int64_t begin, int64_t end) {  // Small kept blocks fill one tile together.
      for (int64_t j = std::max(begin, keys.begin); j < std::min(end, keys.end); ++j) {
        if (is_invariant_ && tile_.key_count > 0 && j / kTileKeys != tile_.keys[0] / kTileKeys) flush();
        tile_.keys[tile_.key_count++] = j;
        if (tile_.key_count == kTileKeys) flush();
      }
    };
    tile_.key_count = 0;
    if (p_.blocks) {
      const uint16_t* kept = p_.KeptBlocks(tile_.b, rows_[0].head, rows_[0].query);
      const int64_t size = p_.options.block_k;
      for (int64_t n = 0; n < p_.blocks.size.channel && kept[n] != ATTNFUZZ_NO_BLOCK; ++n)
        add(kept[n] * size, (kept[n] + 1) * size);
    } else if (p_.indices) {
      for (auto key = std::ranges::lower_bound(listed_, keys.begin); key != listed_.end() && *key < keys.end; ++key)
        add(*key, *key + 1);
    } else {
      add(keys.begin, keys.end);
    }
    if (tile_.key_count > 0) flush();
  }

  // Copies a row into one of the tile's matrices.
  void Place(int64_t r, const float* row, int64_t width, float* matrix) const {
    float* to = matrix + tile_.layout.RowStart(r, width);
    for (int64_t c = 0, step = tile_.layout.column_step(); c < width; ++c) to[c * step] = row[c];
  }

  const Problem& p_;
  const bool is_invariant_;
  const int64_t most_rows_;  // Of a tile, padded.
  Tile tile_;
  Row rows_[kTileRows];

 private:
  void LoadQueries() {
    const TileLayout layout = tile_.layout;
    if (layout.padded_rows() > layout.rows) std::fill_n(tile_.q, layout.padded_rows() * p_.head_dim, 0.0F);
    for (int64_t r = 0; r < layout.rows; ++r) {
      LoadQuery(p_, tile_.b, rows_[r].head, rows_[r].query, tile_.staged);
      Place(r, tile_.staged, p_.head_dim, tile_.q);
    }
    if (!p_.indices) return;
    const int32_t* list = p_.KeyList(tile_.b, rows_[0].query);
    listed_.assign(list, list + p_.indices.size.channel);
    std::ranges::sort(listed_);
  }

  // False if the whole tile is hidden.
  bool FillBias() {
    const TileLayout layout = tile_.layout;
    const int64_t *keys = tile_.keys, count = tile_.key_count, step = layout.column_step();
    std::fill_n(tile_.bias, layout.padded_rows() * (layout.tall() ? count : kTileKeys), kHidden);
    bool any_visible = false;
    for (int64_t r = 0; r < layout.rows; ++r) {
      const Row& row = rows_[r];
      const int64_t begin = row.begin <= keys[0] ? 0 : std::lower_bound(keys, keys + count, row.begin) - keys;
      const int64_t end = row.end > keys[count - 1] ? count : std::lower_bound(keys, keys + count, row.end) - keys;
      float* bias = tile_.bias + layout.RowStart(r, kTileKeys);
      const auto fill = [&](auto added) {
        for (int64_t n = begin; n < end; ++n) {
          const float value = added(keys[n]);
          bias[n * step] = value;
          any_visible |= value != kHidden;
        }
      };
      p_.mask ? WithChannels(p_.mask, p_.mask.Row(tile_.b, row.head, row.query), fill)
              : fill([](int64_t) { return 0.0F; });
      if (!p_.slopes) continue;
      const float slope = p_.Slope(tile_.b, row.head);
      const int64_t own = p_.Position(tile_.b, row.query);
      for (int64_t n = begin; n < end; ++n) bias[n * step] -= slope * static_cast<float>(std::abs(own - keys[n]));
    }
    return any_visible;
  }

  std::vector<int32_t> listed_;  // The keys of the tile's one query, rising.
};

}  // namespace attnfuzz::kernel
