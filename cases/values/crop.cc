#include "cases/values/crop.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "base/errors.h"
#include "cases/recipe/case_text.h"
#include "cases/values/masks.h"
#include "cases/values/patterns.h"
#include "cases/values/per_head.h"

namespace attnfuzz {
namespace {

constexpr double kHiddenBelow = -1e4;  // An additive mask that becomes a bool one hides its keys from here down.

struct Shelf {
  std::map<uint64_t, std::function<Attention()>> readers;
  uint64_t latest_hash = 0;
  Attention latest;
} shelf;

double Converted(DType from, DType to, double value) {
  if (to == DType::kBool) return value > kHiddenBelow ? 1 : 0;
  if (from == DType::kBool) return value != 0 ? 0 : -kInfinity;
  return WithinRange(to, value);
}

struct Start {
  int64_t batch, row, column;
  std::function<int64_t(int64_t)> head;  // The source's, for each of the result.
};

Tensor Crop(const Tensor& source, DType dtype, const std::vector<int64_t>& shape, const Start& start) {
  Tensor cropped = Tensor::Zeros(dtype, shape);
  if (source.Count() == 0 || cropped.Count() == 0) return cropped;
  const auto wrapped = [&](int axis, int64_t index) { return index % source.shape[axis]; };
  for (int64_t n = 0; n < shape[0] * shape[1] * shape[2]; ++n) {
    const int64_t b = n / shape[2] / shape[1], h = n / shape[2] % shape[1], row = n % shape[2];
    const int64_t from_b = wrapped(0, start.batch + b), from_h = wrapped(1, start.head(h)),
                  from_row = wrapped(2, start.row + row);
    for (int64_t column = 0; column < shape[3]; ++column) {
      const std::byte* from = source.At(from_b, from_h, from_row, wrapped(3, start.column + column));
      if (source.dtype == dtype) {
        std::memcpy(cropped.At(b, h, row, column), from, SizeOf(dtype));
      } else {
        Store(dtype, cropped.At(b, h, row, column), Converted(source.dtype, dtype, Load(source.dtype, from)));
      }
    }
  }
  return cropped;
}

// Crops a tensor with the axes of the recording's Q, K or V. Each key head is the one that the first query head of its
// group was recorded with.
Tensor CropLike(const Case& c, const OperandMembers& operand, const Tensor& source, DType dtype, int64_t width,
                int64_t first_column) {
  if (operand.values == &Attention::q) {
    return Crop(source, dtype, {c.batch, c.q_heads, c.q_len, width},
                {c.origin.batch, c.origin.query, first_column, [&](int64_t h) { return c.origin.head + h; }});
  }
  const Attention recorded = Shelved(c.recording);
  const int64_t group = c.q_heads / std::max<int64_t>(c.kv_heads, 1);
  const auto head = [&](int64_t h) {
    return recorded.q_heads() == 0 ? 0 : recorded.KvHead((c.origin.head + h * group) % recorded.q_heads());
  };
  const std::vector<int64_t> shape = {c.storage.SharesBatch() ? 1 : c.batch, c.storage.SharesHeads() ? 1 : c.kv_heads,
                                      c.kv_len, width};
  return Crop(source, dtype, shape, {c.origin.batch, c.origin.key, first_column, head})
      .Expanded(0, c.batch)
      .Expanded(1, c.kv_heads);
}

int64_t WidthOf(const Case& c, const OperandMembers& operand) {
  return operand.values == &Attention::v ? c.VDim() : c.head_dim;
}

// With a scale for each row or block. Empty if the case cuts through blocks.
std::optional<Operand> CropRows(const Case& c, const OperandMembers& operand) {
  const Attention recorded = Shelved(c.recording);
  const Scales& given = recorded.*operand.scales;
  const int64_t block = BlockOf(given.encoded), width = WidthOf(c, operand);
  if (c.origin.channel % block != 0 || width % block != 0) return std::nullopt;
  const Encoding& encoding = given.encoding();
  const Tensor scales =
      CropLike(c, operand, given.values, encoding.scale, encoding.ScalesInRow(width), c.origin.channel / block);
  return Operand{CropLike(c, operand, recorded.*operand.values, encoding.code, width, c.origin.channel),
                 {given.encoded, ScalesPer::kToken, scales, given.global}};
}

Tensor CropOperand(const Case& c, const OperandMembers& operand) {
  const Attention recorded = Shelved(c.recording);
  const Tensor& values = recorded.*operand.values;
  const Scales& scales = recorded.*operand.scales;
  if (const auto rows = scales ? CropRows(c, operand) : std::nullopt)
    return Dequantized(rows->values, rows->scales, c.dtype);
  return CropLike(c, operand, scales ? Dequantized(values, scales, c.dtype) : values, c.dtype, WidthOf(c, operand),
                  c.origin.channel);
}

}  // namespace

void Shelve(uint64_t hash, std::function<Attention()> read, std::optional<Attention> tensors) {
  shelf.readers[hash] = std::move(read);
  if (tensors) std::tie(shelf.latest_hash, shelf.latest) = std::pair(hash, *tensors);
}

Attention Shelved(uint64_t hash) {
  if (shelf.latest_hash == hash) return shelf.latest;
  shelf.latest = Within("the case needs the recording " + IdText(hash), [&] {
    if (!shelf.readers.contains(hash)) throw InputError("replay its file once, so that the database knows it");
    return shelf.readers[hash]();
  });
  shelf.latest_hash = hash;
  return shelf.latest;
}

Tensor CropQueries(const Case& c) { return CropOperand(c, kOperands[0]); }
Tensor CropKeys(const Case& c) { return CropOperand(c, kOperands[1]); }
Tensor CropValues(const Case& c) { return CropOperand(c, kOperands[2]); }

Tensor CropDout(const Case& c) {
  const Tensor recorded = Shelved(c.recording).dout;
  if (!recorded || c.dout != Dout::kNormal || c.dout_gain != 0) return MakeDout(c);
  return CropLike(c, kOperands[0], recorded, c.dtype, c.VDim(), c.origin.channel);
}

std::optional<Operand> CropCodes(const Case& c, const OperandMembers& operand, Encoded encoded) {
  const Scales given = Shelved(c.recording).*operand.scales;
  if (given.encoded != encoded || (BlockOf(encoded) == 1 && given.per > c.scales_per)) return std::nullopt;
  std::optional<Operand> rows = CropRows(c, operand);
  if (!rows || rows->values.Count() == 0) return std::nullopt;
  const Scales shared = ScalesFor(encoded, c.scales_per, rows->values.shape);
  if (shared.IsPerToken()) return rows;
  // The query heads of one key head have one scale.
  const int64_t heads = shared.values.shape[1], group = std::max<int64_t>(heads / c.kv_heads, 1);
  for (int64_t n = 0; n < shared.values.Count(); ++n)
    Store(DType::kF32, shared.values.At(n / heads, n % heads),
          rows->scales.Get(n / heads, n % heads / group * group, 0, 0));
  return Operand{rows->values, shared};
}

Tensor CropMask(const Case& c) {
  const Tensor recorded = Shelved(c.recording).mask;
  if (!recorded || recorded.Count() == 0) return MakeMask(c);  // An open one.
  return Crop(recorded, MaskDType(c), MaskShape(c),
              {c.origin.batch, c.origin.query, c.origin.key, [&](int64_t h) { return c.origin.head + h; }});
}

// A list keeps the keys that the case still has, as far as it has room.
Tensor CropKeyLists(const Case& c) {
  const Attention recorded = Shelved(c.recording);
  if (!recorded.indices || recorded.indices.Count() == 0) return MakeKeyLists(c);
  Tensor lists = Tensor::Uninitialized(DType::kI32, {c.batch, c.q_len, c.top_k});
  for (int64_t row = 0; row < c.batch * c.q_len; ++row) {
    const int64_t b = row / c.q_len, i = row % c.q_len;
    auto *list = reinterpret_cast<int32_t*>(lists.At(b, i)), *end = list + c.top_k;
    for (const int64_t key : recorded.KeyList((c.origin.batch + b) % recorded.indices.shape[0],
                                              (c.origin.query + i) % recorded.indices.shape[1])) {
      if (list < end && key >= c.origin.key && key - c.origin.key < c.KvLen(b))
        *list++ = static_cast<int32_t>(key - c.origin.key);
    }
    std::fill(list, end, -1);
  }
  return lists;
}

Tensor CropSlopes(const Case& c) {
  const Attention recorded = Shelved(c.recording);
  Tensor slopes = MakeSlopes(c);
  if (c.alibi == Alibi::kUsual || !recorded.alibi_slopes || recorded.alibi_slopes.Count() == 0) return slopes;
  for (int64_t n = 0; n < slopes.Count(); ++n) {
    const int64_t b = (c.origin.batch + n / c.q_heads) % std::max<int64_t>(recorded.batch(), 1);
    reinterpret_cast<float*>(slopes.data)[n] =
        static_cast<float>(recorded.Slope(b, (c.origin.head + n % c.q_heads) % recorded.q_heads()));
  }
  return slopes;
}

Tensor CropSinks(const Case& c) {
  const Attention recorded = Shelved(c.recording);
  Tensor sinks = MakeSinks(c);
  if (c.sinks == Sinks::kAbove || c.sinks == Sinks::kBelow || !recorded.sinks || recorded.q_heads() == 0) return sinks;
  for (int64_t h = 0; h < c.q_heads; ++h)
    Store(DType::kF32, sinks.At(h), recorded.Sink((c.origin.head + h) % recorded.q_heads()));
  return sinks;
}

}  // namespace attnfuzz
