#include "cases/attention.h"

#include <algorithm>

namespace attnfuzz {
namespace {

constexpr double kHidden = -kInfinity;

void HideDroppedBlocks(const Attention& a, int64_t b, int64_t h, int64_t i, KeyRange keys, double* bias) {
  int64_t next = keys.begin;  // Keys before it are settled.
  for (int64_t n = 0; n < a.blocks.shape[3] && next < keys.end; ++n) {
    const auto block = static_cast<int64_t>(a.blocks.Get(b, h, i / a.block_q, n));
    if (block == kNoBlock) break;
    std::fill(bias + (next - keys.begin), bias + (std::clamp(block * a.block_k, next, keys.end) - keys.begin), kHidden);
    next = std::clamp((block + 1) * a.block_k, next, keys.end);
  }
  std::fill(bias + (next - keys.begin), bias + (keys.end - keys.begin), kHidden);
}

}  // namespace

std::vector<int64_t> Attention::Shape(const Output& output) const {
  if (output.has_channels) return {batch(), q_heads(), q.shape[2], v_dim()};
  return {batch(), q_heads(), q.shape[2]};
}

KeyRange Attention::Band(int64_t b, int64_t i) const {
  const int64_t length = KvLen(b), centre = options.Alignment() == Causal::kTopLeft ? i : i + length - QLen(b);
  int64_t end = length;
  if (options.causal != Causal::kNone) end = std::min(end, centre + 1);
  if (options.window_right >= 0) end = std::min(end, centre + options.window_right + 1);
  end = std::max<int64_t>(end, 0);
  return {options.window_left >= 0 ? std::clamp<int64_t>(centre - options.window_left, 0, end) : 0, end};
}

Tensor Attention::MaskRow(int64_t b, int64_t h, int64_t i) const {
  Tensor row{.dtype = mask.dtype, .rank = 1};
  row.shape[0] = k.shape[2];
  row.strides[0] = mask.shape[3] == 1 ? 0 : mask.strides[3];
  row.data = mask.At(mask.shape[0] == 1 ? 0 : b, mask.shape[1] == 1 ? 0 : h, mask.shape[2] == 1 ? 0 : i);
  return row;
}

void Attention::Bias(int64_t b, int64_t h, int64_t i, KeyRange keys, double* bias) const {
  const KeyRange band = Band(b, i);
  const Tensor row = mask ? MaskRow(b, h, i) : Tensor{};
  for (int64_t j = keys.begin; j < keys.end; ++j) {
    double& value = bias[j - keys.begin];
    if (j < band.begin || j >= band.end) {
      value = kHidden;
    } else if (row && row.dtype == DType::kBool) {
      value = row.Get(j) != 0 ? 0 : kHidden;
    } else {
      value = row ? row.Get(j) : 0;
    }
  }
  if (blocks) HideDroppedBlocks(*this, b, h, i, keys, bias);
}

}  // namespace attnfuzz
