// Cuts a Problem of any form into the tiles of tile.h. Keys that no query of a tile sees are never read.
#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "kernels/common/elements.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tile.h"

namespace attnfuzz::kernel {
namespace {

int64_t Padded(int64_t floats) { return (floats + kMaxLanes - 1) / kMaxLanes * kMaxLanes; }

// Aligned to a vector, and kept between calls. It holds whatever the last call left.
float* Scratch(int64_t floats) {
  thread_local std::vector<float> memory;
  if (std::ssize(memory) < floats + kMaxLanes) memory.resize(floats + kMaxLanes);
  void* start = memory.data();
  size_t room = memory.size() * sizeof(float);
  return static_cast<float*>(std::align(kMaxLanes * sizeof(float), floats * sizeof(float), start, room));
}

class Flash {
 public:
  Flash(const Problem& p, int64_t splits) : p_(p), splits_(splits) {
    const int64_t rows = TileLayout{std::min(kTileRows, p.q.size.token * p.Group())}.padded_rows();
    const int64_t queries = Padded(rows * p.head_dim), staged = kTileKeys * std::max(p.head_dim, p.v_dim);
    running_size_ = 2 * kTileRows + Padded(rows * p.v_dim);
    tile_.q = Scratch(queries + 2 * rows * kTileKeys + staged + splits * running_size_);
    tile_.bias = tile_.q + queries;
    tile_.scores = tile_.bias + rows * kTileKeys;
    tile_.staged = tile_.scores + rows * kTileKeys;
    running_ = tile_.staged + staged;
  }

  // Query heads that share their keys share tiles too, unless each has its own list of blocks. Queries do,
  // unless each has its own list of keys.
  void AttendSequence(int64_t b) {
    const int64_t heads = p_.blocks ? 1 : p_.Group(), total = p_.QLen(b) * heads;
    tile_.b = b;
    for (int64_t head = 0; head < p_.heads; head += heads) {
      tile_.kv_head = head / p_.Group();
      for (int64_t first = 0; first < total; first += tile_.layout.rows) {
        const int64_t room = p_.blocks    ? p_.options.block_q - first % p_.options.block_q
                             : p_.indices ? heads - first % heads
                                          : kTileRows;
        tile_.layout.rows = std::min({kTileRows, total - first, room});
        for (int64_t r = 0; r < tile_.layout.rows; ++r) {
          const int64_t query = (first + r) / heads;
          rows_[r] = {head + (first + r) % heads, query, p_.Visible(b, query)};
        }
        AttendTile();
      }
    }
  }

 private:
  struct Row {
    int64_t head, query, begin, end;

    Row() {}  // Leaves the array of rows uninitialized, which a tiny call notices.
    Row(int64_t h, int64_t i, Range visible) : head(h), query(i), begin(visible.begin), end(visible.end) {}
  };

  const Row& LastRow() const { return rows_[tile_.layout.rows - 1]; }

  Running Split(int64_t split) const {
    float* start = running_ + split * running_size_;
    return {start, start + kTileRows, start + 2 * kTileRows};
  }

  void AttendTile() {
    const TileLayout layout = tile_.layout;
    if (layout.padded_rows() > layout.rows) std::fill_n(tile_.q, layout.padded_rows() * p_.head_dim, 0.0F);
    for (int64_t r = 0; r < layout.rows; ++r) {
      LoadQuery(p_, tile_.b, rows_[r].head, rows_[r].query, tile_.staged);
      float* query = tile_.q + layout.RowStart(r, p_.head_dim);
      for (int64_t c = 0; c < p_.head_dim; ++c) query[c * layout.column_step()] = tile_.staged[c];
    }
    if (p_.indices) {
      const int32_t* list = p_.KeyList(tile_.b, rows_[0].query);
      listed_.assign(list, list + p_.indices.size.channel);
      std::ranges::sort(listed_);
    }
    const int64_t share = (p_.KvLen(tile_.b) + splits_ - 1) / splits_;
    for (int64_t split = 0; split < splits_; ++split) {
      const Range keys = {std::max(split * share, rows_[0].begin), std::min((split + 1) * share, LastRow().end)};
      AttendKeys(keys, Split(split));
    }
    for (int64_t r = 0; r < layout.rows; ++r) {
      if (splits_ > 1) MergeRow(r);
      if (p_.sinks) AddSink(r);
      WriteRow(r);
    }
  }

  void AttendKeys(Range keys, const Running& running) {
    const int64_t rows = tile_.layout.padded_rows();
    std::fill_n(running.peak, rows, kHidden);
    std::fill_n(running.sum, rows, 0.0F);
    std::fill_n(running.out, rows * p_.v_dim, 0.0F);
    tile_.key_count = 0;
    if (p_.blocks) {
      const uint16_t* kept = p_.KeptBlocks(tile_.b, rows_[0].head, rows_[0].query);
      const int64_t size = p_.options.block_k;
      for (int64_t n = 0; n < p_.blocks.size.channel && kept[n] != ATTNFUZZ_NO_BLOCK; ++n) {
        AddKeys({std::max(keys.begin, kept[n] * size), std::min(keys.end, (kept[n] + 1) * size)}, running);
      }
    } else if (p_.indices) {
      for (auto key = std::ranges::lower_bound(listed_, keys.begin); key != listed_.end() && *key < keys.end; ++key)
        AddKeys({*key, *key + 1}, running);
    } else {
      AddKeys(keys, running);
    }
    if (tile_.key_count > 0) Flush(running);
  }

  // Small kept blocks fill one tile together.
  void AddKeys(Range keys, const Running& running) {
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      tile_.keys[tile_.key_count++] = j;
      if (tile_.key_count == kTileKeys) Flush(running);
    }
  }

  void Flush(const Running& running) {
    tile_.has_bias =
        p_.mask || p_.slopes || tile_.keys[0] < LastRow().begin || tile_.keys[tile_.key_count - 1] >= rows_[0].end;
    if (!tile_.has_bias || FillBias()) AbsorbTile(p_, tile_, running);
    tile_.key_count = 0;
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

  // Adds the other splits of a row into the first.
  void MergeRow(int64_t r) {
    const Running total = Split(0);
    const int64_t start = tile_.layout.RowStart(r, p_.v_dim), step = tile_.layout.column_step();
    float peak = kHidden;
    for (int64_t split = 0; split < splits_; ++split) peak = std::max(peak, Split(split).peak[r]);
    for (int64_t split = 0; split < splits_; ++split) {
      const Running part = Split(split);
      if (part.sum[r] == 0) continue;  // It saw no key.
      const float weight = std::exp(part.peak[r] - peak);
      const auto add = [&](float& to, float value) { to = (split == 0 ? 0 : to) + weight * value; };
      add(total.sum[r], part.sum[r]);
      for (int64_t c = 0; c < p_.v_dim; ++c) add(total.out[start + c * step], part.out[start + c * step]);
    }
    total.peak[r] = peak;
  }

  // It joins once, after the splits.
  void AddSink(int64_t r) {
    const Running total = Split(0);
    const float sink = p_.Sink(rows_[r].head), peak = std::max(total.peak[r], sink);
    if (sink == kHidden) return;
    const float keep = std::exp(total.peak[r] - peak);
    float* out = total.out + tile_.layout.RowStart(r, p_.v_dim);
    for (int64_t c = 0; c < p_.v_dim; ++c) out[c * tile_.layout.column_step()] *= keep;
    total.sum[r] = total.sum[r] * keep + std::exp(sink - peak);
    total.peak[r] = peak;
  }

  void WriteRow(int64_t r) {
    const Running total = Split(0);
    const float sum = total.sum[r], lse = total.peak[r] + std::log(sum);
    const float* out = total.out + tile_.layout.RowStart(r, p_.v_dim);
    const int64_t step = tile_.layout.column_step();
    float* row = tile_.staged;
    for (int64_t c = 0; c < p_.v_dim; ++c) row[c] = out[c * step];
    for (int64_t c = 0; sum != 0 && c < p_.v_dim; ++c) row[c] /= sum;
    StoreRow(p_.out, p_.QueryRow(p_.out, tile_.b, rows_[r].head, rows_[r].query), row);
    StoreRow(p_.lse, p_.QueryRow(p_.lse, tile_.b, rows_[r].head, rows_[r].query), &lse);
  }

  const Problem& p_;
  const int64_t splits_;
  Tile tile_;
  Row rows_[kTileRows];
  std::vector<int32_t> listed_;  // The keys of the tile's one query, rising.
  float* running_;               // One Running for each split.
  int64_t running_size_;
};

}  // namespace

void AttendFlash(const Problem& p, int64_t splits) {
  Flash flash(p, splits);
  for (int64_t b = 0; b < p.batch; ++b) flash.AttendSequence(b);
}

}  // namespace attnfuzz::kernel
