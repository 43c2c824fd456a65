#include "cases/values/per_head.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/random.h"
#include "cases/values/patterns.h"

namespace attnfuzz {
namespace {

constexpr double kNearSink = 2, kFarSink = 8, kFarthestSink = 120;  // From the LSE. e^120 is beyond f32.
constexpr double kLargestSink = 0x1p15;                             // Within f16.

// With n the largest power of two up to the number of heads, the first n slopes are 2^(-8 (h + 1) / n), and the others
// lie halfway between those. Unlike std::pow, roots and products have the same bits everywhere.
void FillUsualSlopes(float* slopes, int64_t heads) {
  const auto n = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(heads)));
  double half_step = 0x1p-4, slope = 1;
  for (int64_t parts = 1; parts < n; parts *= 2) half_step = std::sqrt(half_step);
  double step = 0x1p-8;
  for (int64_t parts = 1; parts < n; parts *= 2) step = std::sqrt(step);
  for (int64_t h = 0; h < n; ++h) {
    if (n + h < heads) slopes[n + h] = static_cast<float>(slope * half_step);
    slopes[h] = static_cast<float>(slope *= step);
  }
}

int64_t MostVisibleKeys(const Case& c) {
  int64_t keys = c.kv_len;
  if (c.options.window_left >= 0) keys = std::min(keys, c.options.window_left + 1);
  if (c.options.chunk > 0) keys = std::min(keys, c.options.chunk);
  return c.indices == KeyLists::kNone ? keys : std::min(keys, c.top_k);
}

}  // namespace

Tensor MakeSlopes(const Case& c) {
  const Tensor slopes = c.alibi == Alibi::kPerSequence ? Tensor::Uninitialized(DType::kF32, {c.batch, c.q_heads})
                                                       : Tensor::Uninitialized(DType::kF32, {c.q_heads});
  auto* values = reinterpret_cast<float*>(slopes.data);
  if (c.alibi == Alibi::kUsual) FillUsualSlopes(values, c.q_heads);
  for (int64_t n = 0; c.alibi != Alibi::kUsual && n < slopes.Count(); ++n) {
    Random random(StreamKey(c, Stream::kSlopes, n / c.q_heads, n % c.q_heads));
    const auto octave = static_cast<int>(random.Between(-10, -1));
    values[n] = static_cast<float>(std::ldexp(1 + random.Unit(), octave));
  }
  return slopes;
}

Tensor MakeSinks(const Case& c) {
  const Tensor sinks = Tensor::Uninitialized(DType::kF32, {c.q_heads});
  const double lse = TypicalLse(c, MostVisibleKeys(c));
  for (int64_t h = 0; h < c.q_heads; ++h) {
    const double unit = Random(StreamKey(c, Stream::kSinks, 0, h)).Unit();
    const double far = kFarSink + unit * (kFarthestSink - kFarSink), near = kNearSink * (2 * unit - 1);
    const double sink = std::clamp(lse + (c.sinks == Sinks::kAbove   ? far
                                          : c.sinks == Sinks::kBelow ? -far
                                                                     : near),
                                   -kLargestSink, kLargestSink);
    Store(DType::kF32, sinks.At(h),
          c.sinks == Sinks::kPrecise ? sink : RoundTo(DType::kBF16, std::round(sink * 256) / 256));
  }
  return sinks;
}

}  // namespace attnfuzz
