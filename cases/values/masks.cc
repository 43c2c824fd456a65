#include "cases/values/masks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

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

void FillRow(const Case& c, uint64_t key, int64_t i, std::span<float> row) {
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
        FillRow(c, StreamKey(c, Stream::kMask, b, h), i, row);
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

}  // namespace attnfuzz
