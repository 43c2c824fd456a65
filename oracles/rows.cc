// The loops over elements are plain, compiled once for each SIMD target and vectorized by the compiler.
#include "oracles/rows.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/errors.h"
#include "oracles/noise.h"
#include "oracles/precision.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "oracles/rows.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {
namespace {

template <typename T>
HWY_INLINE T Element(const std::byte* from, int64_t index) {
  T value;
  std::memcpy(&value, from + index * static_cast<int64_t>(sizeof(T)), sizeof(T));
  return value;
}

template <DType kType>
HWY_INLINE double Read(const std::byte* from, int64_t index) {
  if constexpr (kType == DType::kF16) return F16ToFloat(Element<uint16_t>(from, index));
  if constexpr (kType == DType::kBF16) return Bf16ToFloat(Element<uint16_t>(from, index));
  if constexpr (kType == DType::kF32) return Element<float>(from, index);
  if constexpr (kType == DType::kF64) return Element<double>(from, index);
  return Element<uint8_t>(from, index) != 0 ? 0 : -kInfinity;
}

template <DType kType>
void ReadAll(const std::byte* HWY_RESTRICT from, int64_t stride, int64_t count, double* HWY_RESTRICT to) {
  if (stride == 1) {
    ATTNFUZZ_SHORT_LOOP
    for (int64_t i = 0; i < count; ++i) to[i] = Read<kType>(from, i);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = Read<kType>(from, i * stride);
  }
}

// Without its sign, a float's bits order as its magnitude does, with NaN above infinity.
template <typename Bits>
Bits LargestMagnitude(const std::byte* from, int64_t rows, int64_t row_stride, int64_t width) {
  Bits largest = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < width; ++i) {
      const auto magnitude = static_cast<Bits>(Element<Bits>(from, row * row_stride + i) & (Bits(~Bits{0}) >> 1));
      largest = magnitude > largest ? magnitude : largest;
    }
  }
  return largest;
}

// Integers count as their lowest value, since a closer look would cost more than reading them.
double LargestCode(DType dtype, const std::byte* from, int64_t rows, int64_t row_stride, int64_t width) {
  return IsInteger(dtype) ? 128 : ByteValues(dtype)[LargestMagnitude<uint8_t>(from, rows, row_stride, width)];
}

}  // namespace

bool AreTameCodes(const Tensor& codes, const Scales& scales, int64_t batch, int64_t head, KeyRange keys, double limit) {
  const int64_t rows = keys.end - keys.begin, width = codes.shape[3];
  if (rows == 0 || width == 0) return true;
  const int64_t run = codes.strides[2] == width ? rows : 1;
  const double code =
      LargestCode(codes.dtype, codes.At(batch, head, keys.begin), rows / run, codes.strides[2], run * width);
  std::vector<double> row;
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    bool is_small = true;
    for (int64_t n = 0; n < scales.values.shape[3]; ++n)
      is_small &= code * std::fabs(scales.Get(batch, head, key, n)) <= limit;
    if (is_small && !scales.IsPerToken()) return true;
    if (is_small) continue;
    row.resize(width);
    Dequantize(codes, scales, batch, head, key, row.data());
    if (!std::ranges::all_of(row, [limit](double x) { return std::fabs(x) <= limit; })) return false;
  }
  return true;
}

void ReadElementsImpl(DType dtype, const std::byte* from, int64_t stride, int64_t count, double* to) {
  if (dtype == DType::kF16) return ReadAll<DType::kF16>(from, stride, count, to);
  if (dtype == DType::kBF16) return ReadAll<DType::kBF16>(from, stride, count, to);
  if (dtype == DType::kF32) return ReadAll<DType::kF32>(from, stride, count, to);
  if (dtype == DType::kF64) return ReadAll<DType::kF64>(from, stride, count, to);
  if (dtype == DType::kBool) return ReadAll<DType::kBool>(from, stride, count, to);
  throw InternalError("the oracle was given a tensor of integers");
}

double LargestOfImpl(const Tensor& tensor, int64_t batch, int64_t head, KeyRange keys) {
  int64_t rows = keys.end - keys.begin, width = tensor.shape[3];
  if (rows == 0 || width == 0) return 0;
  const int64_t stride = tensor.strides[2];
  if (stride == width) {
    width *= rows;
    rows = 1;
  }
  const std::byte* from = tensor.At(batch, head, keys.begin);
  if (tensor.dtype == DType::kF32) return std::bit_cast<float>(LargestMagnitude<uint32_t>(from, rows, stride, width));
  const auto largest = LargestMagnitude<uint16_t>(from, rows, stride, width);
  return tensor.dtype == DType::kF16 ? F16ToFloat(largest) : Bf16ToFloat(largest);
}

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz {

namespace {

void AppendListedKeys(std::span<const int32_t> list, KeyRange band, std::vector<KeyRange>& ranges) {
  std::vector<uint64_t> listed(band.end / 64 + 1);  // Faster than sorting.
  for (const int32_t key : list)
    if (key >= band.begin && key < band.end) listed[key / 64] |= uint64_t{1} << key % 64;
  const size_t first = ranges.size();
  for (int64_t word = band.begin / 64; word < std::ssize(listed); ++word) {
    for (uint64_t bits = listed[word]; bits != 0; bits &= bits - 1) {
      const int64_t key = 64 * word + std::countr_zero(bits);
      if (ranges.size() == first || key > ranges.back().end) ranges.push_back({key, key});
      ranges.back().end = key + 1;
    }
  }
}

}  // namespace

HWY_EXPORT(ReadElementsImpl);
HWY_EXPORT(LargestOfImpl);
HWY_EXPORT(AreTameCodes);

void ReadElements(DType dtype, const std::byte* from, int64_t stride, int64_t count, double* to) {
  HWY_DYNAMIC_DISPATCH(ReadElementsImpl)(dtype, from, stride, count, to);
}

double LargestOf(const Tensor& tensor, int64_t batch, int64_t head, KeyRange tokens) {
  return HWY_DYNAMIC_DISPATCH(LargestOfImpl)(tensor, batch, head, tokens);
}

bool IsTameHead(const Attention& attention, int64_t batch, int64_t kv_head) {
  const KeyRange keys = attention.Reach(batch);
  const auto is_tame = [&](const Tensor& tensor, const Scales& scales) {
    if (!scales) return LargestOf(tensor, batch, kv_head, keys) <= PrecisionOf(tensor.dtype).limit;
    return HWY_DYNAMIC_DISPATCH(AreTameCodes)(tensor, scales, batch, kv_head, keys,
                                              PrecisionOf(attention.dtype()).limit);
  };
  return is_tame(attention.k, attention.k_scales) && is_tame(attention.v, attention.v_scales);
}

HeadFacts InspectHead(const Attention& attention, int64_t batch, int64_t kv_head, Allowances allow) {
  const bool tame = IsTameHead(attention, batch, kv_head);
  return {tame, tame && HasRowBudgets(attention, batch, kv_head, allow)};
}

void AppendKeyRanges(const Attention& attention, const ExpectedRow& row, std::vector<KeyRange>& ranges) {
  const KeyRange band = attention.Band(row.batch, row.query);
  if (band.begin == band.end) return;
  if (attention.indices) return AppendListedKeys(attention.KeyList(row.batch, row.query), band, ranges);
  if (!attention.blocks) return ranges.push_back(band);
  const size_t first = ranges.size();
  const std::byte* list = attention.blocks.At(row.batch, row.head, row.query / attention.block_q);
  for (int64_t n = 0; n < attention.blocks.shape[3]; ++n) {
    uint16_t block = 0;
    std::memcpy(&block, list + n * attention.blocks.strides[3] * SizeOf(DType::kU16), sizeof block);
    if (block == kNoBlock) break;
    const KeyRange kept{std::max(block * attention.block_k, band.begin),
                        std::min((block + 1) * attention.block_k, band.end)};
    if (kept.begin >= kept.end) continue;
    if (ranges.size() > first && kept.begin <= ranges.back().end) {
      ranges.back().end = std::max(ranges.back().end, kept.end);
    } else {
      ranges.push_back(kept);
    }
  }
}

RowFacts InspectQuery(const Attention& attention, const ExpectedRow& row) {
  RowFacts facts;
  std::vector<double> query(attention.head_dim());
  ReadRow(attention.q, attention.q_scales, row.batch, row.head, row.query, query.data());
  for (const double q : query) {
    facts.nan_query |= std::isnan(q);
    facts.tame &= std::fabs(q) <= PrecisionOf(attention.dtype()).limit;
  }
  return facts;
}

std::vector<VisibleKey> InspectRow(const Attention& attention, bool tame_head, ExpectedRow& row) {
  RowFacts facts = InspectQuery(attention, row);
  facts.tame &= tame_head;
  const KeyRange band = attention.Band(row.batch, row.query);
  std::vector<double> bias(band.end - band.begin);
  if (!bias.empty()) attention.Bias(row.batch, row.head, row.query, band, bias.data());
  std::vector<VisibleKey> keys;
  for (int64_t key = band.begin; key < band.end; ++key) {
    const double value = bias[key - band.begin];
    facts.tame &= value < kInfinity;
    if (value != -kInfinity) keys.push_back({key, value});
  }
  facts.sees_key = !keys.empty();
  Classify(facts, row);
  return keys;
}

}  // namespace attnfuzz
#endif
