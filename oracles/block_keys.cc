#include "oracles/block_keys.h"

#include <algorithm>
#include <cmath>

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
  has_alibi_ = static_cast<bool>(attention.alibi_slopes);
  row_count_ = block.count;
  ranges_.clear();
  for (int r = 0; r < block.count; ++r) {
    const ExpectedRow& row = expected.rows[block.rows[r]];
    // The heads of one query share its keys.
    if (r > 0 && !attention.blocks && row.query == expected.rows[block.rows[r - 1]].query) {
      rows_[r] = rows_[r - 1];
    } else {
      rows_[r].next = ranges_.size();
      AppendKeyRanges(attention, row, ranges_);
      rows_[r].end = ranges_.size();
    }
    rows_[r].slope = attention.Slope(row.batch, row.head);
    rows_[r].position = attention.Position(row.batch, row.query);
    if (!mask) continue;
    rows_[r].mask = mask.At(Broadcast(mask, 0, row.batch), Broadcast(mask, 1, row.head), Broadcast(mask, 2, row.query));
  }
  // The lists of several queries leave few gaps between them, which are not worth sorting for.
  if (attention.indices && rows_[0].end < ranges_.size()) {
    merged_ = {
        {std::ranges::min(ranges_, {}, &KeyRange::begin).begin, std::ranges::max(ranges_, {}, &KeyRange::end).end}};
  } else {
    merged_ = ranges_;
    Merge(merged_);
  }
  chunks_.clear();
  for (const KeyRange range : merged_) {
    for (int64_t key = range.begin; key < range.end; key += kChunkKeys) {
      chunks_.push_back({key, std::min(key + kChunkKeys, range.end)});
    }
  }
}

bool BlockKeys::IsOpen(KeyRange chunk) {
  if (mask_ != nullptr || has_alibi_) return false;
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
      const auto alibi = [slope = row.slope, offset = static_cast<double>(row.position - first)](int64_t j) {
        return slope * std::fabs(offset - static_cast<double>(j));
      };
      if (mask_ == nullptr) {
        for (int64_t j = 0; j < keys; ++j) to[j * width] = has_alibi_ ? -alibi(j) : 0;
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
        to[j * width] = has_alibi_ ? values[j] - alibi(j) : values[j];
      }
      if (any) highest = 0;
    }
  }
  return highest == 0;
}

}  // namespace attnfuzz
