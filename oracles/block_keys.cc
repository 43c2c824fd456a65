#include "oracles/block_keys.h"

#include <algorithm>

namespace attnfuzz {
namespace {

int64_t Broadcast(const Tensor& tensor, int axis, int64_t index) { return tensor.shape[axis] == 1 ? 0 : index; }

// Ranges this close are computed as one, since a chunk of a few keys wastes most of its tile.
constexpr int64_t kSmallestGap = 4;

void Merge(std::vector<KeyRange>& ranges) {
  const auto earlier = [](KeyRange x, KeyRange y) { return x.begin < y.begin; };
  if (!std::is_sorted(ranges.begin(), ranges.end(), earlier)) std::sort(ranges.begin(), ranges.end(), earlier);
  size_t count = 0;
  for (const KeyRange range : ranges) {
    if (count > 0 && range.begin < ranges[count - 1].end + kSmallestGap) {
      ranges[count - 1].end = std::max(ranges[count - 1].end, range.end);
    } else {
      ranges[count++] = range;
    }
  }
  ranges.resize(count);
}

}  // namespace

void BlockKeys::Plan(const Attention& attention, const Block& block, const Expected& expected) {
  const Tensor& mask = attention.mask;
  mask_ = mask ? &mask : nullptr;
  row_count_ = block.count;
  ranges_.clear();
  for (int r = 0; r < block.count; ++r) {
    const ExpectedRow& row = expected.rows[block.rows[r]];
    rows_[r].next = ranges_.size();
    AppendKeyRanges(attention, row, ranges_);
    rows_[r].end = ranges_.size();
    if (!mask) continue;
    rows_[r].mask = mask.At(Broadcast(mask, 0, row.batch), Broadcast(mask, 1, row.head), Broadcast(mask, 2, row.query));
  }
  merged_ = ranges_;
  Merge(merged_);
  chunks_.clear();
  for (const KeyRange range : merged_) {
    for (int64_t key = range.begin; key < range.end; key += kChunkKeys) {
      chunks_.push_back({key, std::min(key + kChunkKeys, range.end)});
    }
  }
}

bool BlockKeys::IsOpen(KeyRange chunk) {
  if (mask_ != nullptr) return false;
  return std::all_of(rows_.begin(), rows_.begin() + row_count_, [&](Row& row) {
    SkipTo(row, chunk.begin);
    return row.next < row.end && ranges_[row.next].begin <= chunk.begin && ranges_[row.next].end >= chunk.end;
  });
}

bool BlockKeys::FillBias(KeyRange chunk, int64_t width, int64_t count, double* bias, RowFacts* facts) {
  std::fill_n(bias, count, -kInfinity);
  const int64_t stride = mask_ == nullptr || mask_->shape[3] == 1 ? 0 : mask_->strides[3];
  double highest = -kInfinity;
  for (int r = 0; r < row_count_; ++r) {
    Row& row = rows_[r];
    SkipTo(row, chunk.begin);
    for (size_t i = row.next; i < row.end && ranges_[i].begin < chunk.end; ++i) {
      const int64_t first = std::max(ranges_[i].begin, chunk.begin), keys = std::min(ranges_[i].end, chunk.end) - first;
      double* to = bias + (first - chunk.begin) * width + r;
      if (mask_ == nullptr) {
        for (int64_t j = 0; j < keys; ++j) to[j * width] = 0;
        highest = 0;
        continue;
      }
      double values[kChunkKeys];
      ReadElements(mask_->dtype, row.mask + first * stride * SizeOf(mask_->dtype), stride, keys, values);
      bool any = false;
      for (int64_t j = 0; j < keys; ++j) {
        if (!(values[j] < kInfinity)) [[unlikely]] {
          facts[r].tame = false;
          values[j] = 0;
        }
        any |= values[j] > -kInfinity;
        to[j * width] = values[j];
      }
      if (any) highest = 0;
    }
  }
  return highest == 0;
}

}  // namespace attnfuzz
