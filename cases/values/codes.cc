#include "cases/values/codes.h"

#include <cmath>

#include "base/random.h"
#include "cases/encodings/quantize.h"
#include "cases/values/crop.h"
#include "cases/values/patterns.h"

namespace attnfuzz {
namespace {

// Under Codes::kSmall, it leaves the scales of the blocks subnormal too.
constexpr float kSmallGlobalHeadroom = 0x1p16F;

// No factor is a power of two, and no two are equal.
float HeadroomOf(Codes codes, const Encoding& encoding, uint64_t key) {
  const float fraction = 1 + static_cast<float>(key >> 44) * 0x1p-20F;
  if (codes == Codes::kSmall) return encoding.largest / encoding.coarse_below / 2 * fraction;
  if (codes == Codes::kClipped) return fraction / 4;
  return encoding.largest < 127 ? fraction : std::ldexp(fraction, static_cast<int>(key % 3));
}

Headroom HeadroomOf(const Case& c, const Encoding& encoding, int64_t operand) {
  if (c.codes == Codes::kFull) return {};
  const auto of_scale = [&c, &encoding, operand](int64_t b, int64_t h, int64_t token, int64_t block) {
    return HeadroomOf(c.codes, encoding,
                      SubKey(SubKey(SubKey(StreamKey(c, Stream::kScales, b, h), operand), token), block));
  };
  return {of_scale, of_scale(0, 0, -1, 0) * (c.codes == Codes::kSmall ? kSmallGlobalHeadroom : 1)};
}

// Sequences or heads that share their values share their codes and scales.
Operand Quantize(const Case& c, int64_t operand, Encoded encoded, const Tensor& values) {
  const bool is_q = operand == 0;
  const Tensor own =
      values.Slice(0, 0, !is_q && c.storage.SharesBatch() ? std::min<int64_t>(c.batch, 1) : c.batch)
          .Slice(1, 0, !is_q && c.storage.SharesHeads() ? std::min<int64_t>(c.kv_heads, 1) : values.shape[1]);
  const int64_t group = is_q && c.kv_heads > 0 ? std::max<int64_t>(c.q_heads / c.kv_heads, 1) : 1;
  Scales scales = FitScales(own, encoded, c.scales_per, HeadroomOf(c, EncodingOf(encoded), operand), group);
  const Tensor codes = Encode(own, scales).Expanded(0, c.batch).Expanded(1, values.shape[1]);
  if (scales.per != ScalesPer::kTensor) scales.values = scales.values.Expanded(0, c.batch).Expanded(1, values.shape[1]);
  return {codes, scales};
}

void Replace(const Case& c, int64_t operand, Encoded encoded, Call& call) {
  const OperandMembers& members = kOperands[operand];
  std::optional<Operand> coded = c.recording != 0 ? CropCodes(c, members, encoded) : std::nullopt;
  call.unquantized.is_source &= c.recording == 0 || !Shelved(c.recording).k_scales;
  if (!coded) coded = Quantize(c, operand, encoded, call.attention.*members.values);
  call.attention.*members.values = coded->values;
  call.attention.*members.scales = coded->scales;
}

}  // namespace

void QuantizeKeys(const Case& c, Call& call) {
  if (!c.IsQuantized()) return;
  Attention& a = call.attention;
  std::tie(call.unquantized.k, call.unquantized.v) = std::tie(a.k, a.v);
  Replace(c, 1, c.kv_dtype, call);
  if (!c.storage.v_in_k) return Replace(c, 2, c.kv_dtype, call);
  a.v = a.k.Slice(3, 0, c.VDim());
  a.v_scales = a.k_scales.Channels(c.VDim());
}

void QuantizeQueries(const Case& c, Call& call) {
  if (c.IsQuantized()) call.unquantized.q = call.attention.q;
  if (c.q_dtype == Encoded::kNo) return;
  call.attention.out_dtype = c.dtype;
  Replace(c, 0, c.q_dtype, call);
}

}  // namespace attnfuzz
