// The flash kernel's forward pass: an online softmax over each split of the keys, and their merge.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tiler.h"

namespace attnfuzz::kernel {
namespace {

class Flash : Tiler {
 public:
  Flash(const Problem& p, Tiling tiling, int64_t splits)
      : Tiler(p, tiling),
        splits_(splits),
        running_size_(2 * kTileRows + Padded(most_rows_ * p.v_dim)),
        running_(Allocate(splits * running_size_)) {}

  void AttendHead(int64_t b, int64_t kv_head) {
    ForEachQueryTile(b, kv_head, [&] { AttendTile(); });
  }

 private:
  Running Split(int64_t split) const {
    float* start = running_ + split * running_size_;
    return {start, start + kTileRows, start + 2 * kTileRows};
  }

  void AttendTile() {
    const int64_t share = (p_.KvLen(tile_.b) + splits_ - 1) / splits_, rows = tile_.layout.padded_rows();
    for (int64_t split = 0; split < splits_; ++split) {
      const Running running = Split(split);
      std::fill_n(running.peak, rows, kHidden);
      std::fill_n(running.sum, rows, 0.0F);
      std::fill_n(running.out, rows * p_.v_dim, 0.0F);
      ForEachKeyTile({split * share, (split + 1) * share}, [&] { AbsorbTile(p_, tile_, running); });
    }
    for (int64_t r = 0; r < tile_.layout.rows; ++r) {
      if (splits_ > 1) MergeRow(r);
      if (p_.sinks) AddSink(r);
      WriteRow(r);
    }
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

  const int64_t splits_, running_size_;
  float* const running_;  // One Running for each split.
};

}  // namespace

void AttendFlash(const Problem& p, Tiling tiling, int64_t splits) {
  Flash flash(p, tiling, splits);
  for (int64_t b = 0; b < p.batch; ++b)
    for (int64_t kv_head = 0; kv_head < p.kv_heads && p.heads > 0; ++kv_head) flash.AttendHead(b, kv_head);
}

}  // namespace attnfuzz::kernel
