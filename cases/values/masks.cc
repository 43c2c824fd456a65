#include "cases/values/masks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "base/random.h"
#include "cases/values/noise.h"
#include "cases/values/patterns.h"

namespace attnfuzz {
namespace {

float HiddenValue(const Case& c) {
  if (c.mask_hidden == MaskHidden::kInfinity) return -kInfinity;
  if (c.mask_hidden == MaskHidden::kMinus1e4) return -1e4F;
  const DType dtype = MaskDType(c);
  return dtype == DType::kF16    ? -65504
         : dtype == DType::kBF16 ? Bf16ToFloat(0xFF7F)
                                 : std::numeric_limits<float>::lowest();
}

// The keys that a pattern without noise shows to query i.
KeyRange ShownKeys(const Case& c, int64_t i) {
  const int64_t size = c.mask_size;
  switch (c.mask_pattern) {
    case MaskPattern::kCausal: return {0, i + 1};
    case MaskPattern::kBand: return {i - size, i + size + 1};
    case MaskPattern::kHideLast: return {0, c.kv_len - size};
    case MaskPattern::kHideFirst: return {size, c.kv_len};
    case MaskPattern::kDocuments: return {i / size * size, (i / size + 1) * size};
    case MaskPattern::kHiddenRow: return {0, i == 0 ? 0 : c.kv_len};
    default: return {0, c.kv_len};
  }
}

// Half of a tree's tokens follow the one before. The others branch off anywhere, also before the draft: that is -1.
int64_t ParentInDraft(const Case& c, int64_t token) {
  Random random(SubKey(StreamKey(c, Stream::kTree, 0, 0), token));
  return c.mask_pattern == MaskPattern::kChain || random.Chance(0.5) ? token - 1 : random.Between(-1, token - 1);
}

void FillDraftRow(const Case& c, int64_t b, int64_t i, std::span<float> row) {
  const int64_t start = b < c.batch ? c.KvLen(b) - c.QLen(b) : 0, width = std::ssize(row);
  for (int64_t j = 0; j < width; ++j) row[j] = j < start ? 0 : HiddenValue(c);
  for (int64_t token = i; token >= 0 && start + token >= 0; token = ParentInDraft(c, token))
    if (start + token < width) row[start + token] = 0;
}

void FillRow(const Case& c, int64_t b, uint64_t key, int64_t i, std::span<float> row) {
  if (c.mask_pattern == MaskPattern::kChain || c.mask_pattern == MaskPattern::kTree) return FillDraftRow(c, b, i, row);
  const float hidden = HiddenValue(c);
  const int64_t width = std::ssize(row);
  if (c.mask_pattern == MaskPattern::kBias) {
    NoiseRows(Noise::kNormal, key, i, 1, width, 2, 0, row.data());
  } else if (c.mask_pattern == MaskPattern::kConstant) {
    std::ranges::fill(row, 100.642F);
  } else if (c.mask_pattern == MaskPattern::kRandom || c.mask_pattern == MaskPattern::kSparse) {
    const float shown = c.mask_pattern == MaskPattern::kRandom ? 0.6F : 3 / static_cast<float>(width + 3);
    NoiseRows(Noise::kUniform, key, i, 1, width, 1, 0, row.data());
    for (float& value : row) value = value < shown ? 0 : hidden;
  } else {
    const KeyRange keys = ShownKeys(c, i);
    for (int64_t j = 0; j < width; ++j) row[j] = j >= keys.begin && j < keys.end ? 0 : hidden;
  }
}

}  // namespace

DType MaskDType(const Case& c) {
  if (c.mask == MaskKind::kBool) return DType::kBool;
  return c.mask_dtype == MaskType::kSame ? c.dtype : c.mask_dtype == MaskType::kF32 ? DType::kF32 : DType::kF16;
}

std::vector<int64_t> MaskShape(const Case& c) {
  std::vector<int64_t> shape = {c.batch, c.q_heads, c.q_len, c.kv_len};
  for (int axis = 0; axis < 4; ++axis) shape[axis] = ((c.mask_broadcast >> axis) & 1) != 0 ? 1 : shape[axis];
  return shape;
}

Tensor MakeMask(const Case& c) {
  Tensor mask = Tensor::Uninitialized(MaskDType(c), MaskShape(c));
  if (mask.Count() == 0) return mask;
  std::vector<float> row(mask.shape[3]);
  for (int64_t b = 0; b < mask.shape[0]; ++b) {
    for (int64_t h = 0; h < mask.shape[1]; ++h) {
      for (int64_t i = 0; i < mask.shape[2]; ++i) {
        FillRow(c, b, StreamKey(c, Stream::kMask, b, h), i, row);
        if (mask.dtype == DType::kBool) {
          std::ranges::transform(row, mask.At(b, h, i), [](float value) { return std::byte{value == 0}; });
        } else {
          StoreRounded(row.data(), std::ssize(row), kInfinity, mask.dtype, mask.At(b, h, i));
        }
      }
    }
  }
  return mask;
}

Tensor MakeBlocks(const Case& c) {
  const int64_t rows = (c.q_len + c.block_q - 1) / c.block_q, columns = (c.kv_len + c.block_k - 1) / c.block_k;
  Tensor blocks = Tensor::Uninitialized(DType::kU16, {c.batch, c.q_heads, rows, columns});
  if (blocks.Count() == 0) return blocks;
  const int64_t wanted = std::llround((1 - c.sparsity) * static_cast<double>(columns));
  const auto at_edge = [&](int64_t index, int64_t count) {
    return index < c.edge_blocks || index >= count - c.edge_blocks;
  };
  for (int64_t n = 0; n < c.batch * c.q_heads * rows; ++n) {
    const int64_t b = n / rows / c.q_heads, h = n / rows % c.q_heads, row = n % rows;
    const uint64_t key = SubKey(StreamKey(c, Stream::kBlocks, b, h), row);
    const std::span list(reinterpret_cast<uint16_t*>(blocks.At(b, h, row)), columns);
    const int64_t kept = at_edge(row, rows) ? columns : std::clamp(2 * c.edge_blocks, wanted, columns);
    std::iota(list.begin(), list.end(), 0);
    std::ranges::sort(list, {},
                      [&](uint16_t block) { return std::pair(!at_edge(block, columns), SubKey(key, block)); });
    std::ranges::sort(list.first(kept));
    std::ranges::fill(list.subspan(kept), kNoBlock);
  }
  return blocks;
}

Tensor MakeKeyLists(const Case& c) {
  Tensor lists = Tensor::Uninitialized(DType::kI32, {c.batch, c.q_len, c.top_k});
  std::vector<int32_t> keys;  // Each list shuffles its share to the front.
  for (int64_t b = 0; b < c.batch; ++b) {
    keys.resize(c.KvLen(b));
    std::iota(keys.begin(), keys.end(), 0);
    for (int64_t i = 0; i < c.q_len; ++i) {
      Random random(SubKey(StreamKey(c, Stream::kKeyLists, b, 0), i));
      int64_t count = std::min(c.top_k, c.KvLen(b));
      if (c.indices == KeyLists::kMixed && random.Chance(0.7))
        count = random.Chance(0.2) ? 0 : random.Between(0, count);
      for (int64_t n = 0; n < count; ++n) std::swap(keys[n], keys[random.Between(n, std::ssize(keys) - 1)]);
      auto* list = reinterpret_cast<int32_t*>(lists.At(b, i));
      std::fill(std::copy_n(keys.begin(), count, list), list + c.top_k, -1);
    }
  }
  return lists;
}

}  // namespace attnfuzz
