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

void HideUnlistedKeys(std::span<const int32_t> list, KeyRange keys, double* bias) {
  std::vector<bool> listed(keys.end - keys.begin);
  for (const int32_t key : list)
    if (key >= keys.begin && key < keys.end) listed[key - keys.begin] = true;
  for (size_t n = 0; n < listed.size(); ++n) bias[n] = listed[n] ? bias[n] : kHidden;
}

}  // namespace

ScalesPer ScalesPerOf(const Attention& attention) {
  ScalesPer finest = ScalesPer::kTensor;
  for (const OperandMembers& operand : kOperands) {
    const Scales& scales = attention.*operand.scales;
    if (scales && scales.encoding().block == 0) finest = std::max(finest, scales.per);
  }
  const Tensor& of_q = attention.q_scales.values;
  for (int64_t n = 0; attention.q_scales.per == ScalesPer::kHead && n < of_q.Count(); ++n) {
    const int64_t b = n / of_q.shape[1], h = n % of_q.shape[1], group = attention.q_heads() / attention.kv_heads();
    if (of_q.Get(b, h) != of_q.Get(b, h - h % std::max<int64_t>(group, 1))) return ScalesPer::kToken;
  }
  return finest;
}

std::vector<int64_t> Attention::Shape(const Output& output) const {
  if (output.rows == Output::kByHead) return {q_heads()};
  const Tensor& like = output.rows == Output::kByKey ? k : q;
  std::vector<int64_t> shape = {batch(), like.shape[1], like.shape[2], Width(output)};
  shape.resize(output.rank());
  return shape;
}

KeyRange Attention::Band(int64_t b, int64_t i) const {
  const int64_t centre = Position(b, i);
  int64_t begin = options.window_left >= 0 ? centre - options.window_left : 0, end = KvLen(b);
  if (options.causal != Causal::kNone) end = std::min(end, centre + 1);
  if (options.window_right >= 0) end = std::min(end, centre + options.window_right + 1);
  if (options.chunk > 0) {
    const int64_t start = centre / options.chunk * options.chunk;
    begin = std::max(begin, start);
    end = centre < 0 ? 0 : std::min(end, start + options.chunk);
  }
  end = std::max<int64_t>(end, 0);
  return {std::clamp<int64_t>(begin, 0, end), end};
}

Tensor Attention::MaskRow(int64_t b, int64_t h, int64_t i) const {
  Tensor row{.dtype = mask.dtype, .rank = 1};
  row.shape[0] = k.shape[2];
  row.strides[0] = mask.shape[3] == 1 ? 0 : mask.strides[3];
  row.data = mask.At(mask.shape[0] == 1 ? 0 : b, mask.shape[1] == 1 ? 0 : h, mask.shape[2] == 1 ? 0 : i);
  return row;
}

std::vector<int64_t> Attention::KeysSeen(int64_t b, int64_t h, int64_t i) const {
  const KeyRange band = Band(b, i);
  std::vector<double> bias(band.end - band.begin);
  Bias(b, h, i, band, bias.data());
  std::vector<int64_t> keys;
  for (int64_t j = band.begin; j < band.end; ++j)
    if (bias[j - band.begin] != -kInfinity) keys.push_back(j);
  return keys;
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
  if (alibi_slopes) {
    const double slope = Slope(b, h);
    const int64_t centre = Position(b, i);
    for (int64_t j = keys.begin; j < keys.end; ++j)
      bias[j - keys.begin] -= slope * static_cast<double>(std::abs(centre - j));
  }
  if (indices) HideUnlistedKeys(KeyList(b, i), keys, bias);
  if (blocks) HideDroppedBlocks(*this, b, h, i, keys, bias);
}

}  // namespace attnfuzz
