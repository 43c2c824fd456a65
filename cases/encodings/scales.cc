#include "cases/encodings/scales.h"

#include <algorithm>
#include <cmath>

namespace attnfuzz {

Scales Scales::Tokens(int64_t first, int64_t count) const {
  return {encoded, per, IsPerToken() ? values.Slice(2, first, count) : values, global};
}

Scales Scales::Channels(int64_t count) const {
  return {encoded, per, *this ? values.Slice(3, 0, encoding().ScalesInRow(count)) : values, global};
}

Scales ScalesFor(Encoded encoded, ScalesPer per, const std::array<int64_t, kMaxRank>& shape) {
  const Encoding& encoding = EncodingOf(encoded);
  if (encoding.block > 0) per = ScalesPer::kToken;
  const int own_axes = per == ScalesPer::kToken ? 3 : per == ScalesPer::kHead ? 2 : 0;
  std::vector<int64_t> sizes = {1, 1, 1, encoding.ScalesInRow(shape[3])};
  std::copy_n(shape.begin(), own_axes, sizes.begin());
  Tensor values = Tensor::Zeros(encoding.scale, sizes);
  std::fill(values.strides.begin() + own_axes, values.strides.begin() + 3, 0);
  return {encoded, per, values};
}

void Dequantize(const Tensor& codes, const Scales& scales, int64_t b, int64_t h, int64_t token,
                double* __restrict row) {
  const int64_t width = codes.shape[3], block = scales.encoding().block > 0 ? scales.encoding().block : width;
  const double* values = ByteValues(codes.dtype).data();
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes.At(b, h, token));
  for (int64_t first = 0, n = 0; first < width; first += block) {
    const double scale = scales.Get(b, h, token, n++);
    for (int64_t d = first; d < first + block; ++d) row[d] = values[bytes[d]] * scale;
  }
}

Tensor Dequantized(const Tensor& codes, const Scales& scales, DType dtype) {
  const Tensor wide = Tensor::Uninitialized(dtype, codes.Shape());
  const auto& [batch, heads, tokens, width] = codes.shape;
  std::vector<double> row(width);
  for (int64_t n = 0; n < batch * heads * tokens && width > 0; ++n) {
    Dequantize(codes, scales, n / tokens / heads, n / tokens % heads, n % tokens, row.data());
    for (int64_t d = 0; d < width; ++d)
      Store(dtype, wide.data + (n * width + d) * SizeOf(dtype), WithinRange(dtype, row[d]));
  }
  return wide;
}

Tensor Packed(const Tensor& codes, const Scales& scales) {
  if (!scales || scales.encoding().block == 0) return codes;
  const Encoding& encoding = scales.encoding();
  const auto& [batch, heads, tokens, width] = codes.shape;
  const Tensor stored = Tensor::Uninitialized(DType::kU8, {batch, heads, tokens, encoding.StoredWidth(width)});
  std::byte* block = stored.data;
  for (int64_t row = 0; row < batch * heads * tokens; ++row) {
    const int64_t b = row / tokens / heads, h = row / tokens % heads, j = row % tokens;
    for (int64_t n = 0; n * encoding.block < width; ++n, block += encoding.block_bytes)
      encoding.pack(codes.At(b, h, j, n * encoding.block), scales.values.At(b, h, j, n), block);
  }
  return stored;
}

std::pair<Tensor, Tensor> UnpackedCodes(const Tensor& stored, const Encoding& encoding) {
  if (encoding.block == 0) return {stored, {}};
  std::vector<int64_t> shape = stored.Shape();
  shape.back() /= encoding.block_bytes;
  const Tensor scales = Tensor::Uninitialized(encoding.scale, shape);
  shape.back() *= encoding.block;
  const Tensor codes = Tensor::Uninitialized(encoding.code, shape);
  for (int64_t n = 0; n < scales.Count(); ++n) {
    encoding.unpack(stored.data + n * encoding.block_bytes, codes.data + n * encoding.block,
                    scales.data + n * SizeOf(encoding.scale));
  }
  return {codes, encoding.holds_scale ? scales : Tensor()};
}

uint64_t HashScales(const Scales& scales, uint64_t seed) {
  if (!scales) return seed;
  const float kind[] = {static_cast<float>(scales.encoded), static_cast<float>(scales.per), scales.global};
  return HashElements(scales.values, HashBytes(kind, sizeof kind, seed));
}

}  // namespace attnfuzz
