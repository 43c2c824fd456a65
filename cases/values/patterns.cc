#include "cases/values/patterns.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "cases/values/noise.h"

namespace attnfuzz {
namespace {

// Scores before the gain. A needle outweighs a million other keys 26,000 times over.
constexpr double kNeedleScore = 24, kCodeScore = 32, kRampScore = 16, kLevelScore = 4, kNegativeScore = -128;
constexpr float kOffset = 4, kOutlier = 16, kWide = 15;

// A run of rows of one head, being filled.
struct Rows {
  int64_t batch, head, first, count, width;
  float* values;
  float* Row(int64_t r) const { return values + r * width; }
};

// std::sqrt, std::frexp and std::ldexp are exact or correctly rounded everywhere, unlike the rest of libm.
float PowerOfTwo(int64_t exponent) { return std::ldexp(1.0F, static_cast<int>(exponent)); }

double PowerOfTwoBelow(double x) {
  int exponent = 0;
  std::frexp(x, &exponent);
  return std::ldexp(0.5, exponent);
}

double Root(int64_t size) { return std::sqrt(static_cast<double>(std::max<int64_t>(size, 1))); }
double Scale(const Case& c) { return c.options.scale ? *c.options.scale : 1 / Root(c.head_dim); }
double ScaleSize(const Case& c) { return Scale(c) == 0 ? 1 : std::clamp(std::abs(Scale(c)), 0x1p-32, 0x1p32); }
double ScaleSign(const Case& c) { return Scale(c) < 0 ? -1 : 1; }

// In these patterns each query is a multiple of one key's code of signs, or of the sum of two.
bool IsCoded(Scores scores) {
  return (scores >= Scores::kNeedleDiagonal && scores <= Scores::kNeedleRandom) || scores == Scores::kNeedlePairs;
}

// In these, channel 0 gives each key the same score with every query, and the other channels add quiet noise.
bool IsProfile(Scores scores) {
  return scores >= Scores::kNeedleFirst && scores <= Scores::kNegative && !IsCoded(scores);
}

bool IsHighLevel(const Case& c, const Rows& rows, int64_t key) {
  return (SubKey(StreamKey(c, Stream::kLevels, rows.batch, rows.head), key) & 1) != 0;
}

double ProfileScore(const Case& c, const Rows& rows, int64_t key) {
  const int64_t length = std::max<int64_t>(c.storage.SharesBatch() ? c.kv_len : c.KvLen(rows.batch), 1);
  switch (c.scores) {
    case Scores::kNeedleFirst: return key == 0 ? kNeedleScore : 0;
    case Scores::kNeedleLast: return key == length - 1 ? kNeedleScore : 0;
    case Scores::kNeedleAt: return key == c.needle ? kNeedleScore : 0;
    case Scores::kRampUp: return kRampScore * static_cast<double>(key) / static_cast<double>(length);
    case Scores::kRampDown: return kRampScore * static_cast<double>(length - 1 - key) / static_cast<double>(length);
    case Scores::kTwoLevel: return IsHighLevel(c, rows, key) ? kLevelScore : 0;
    case Scores::kSink:
      return key == 0 ? 1 + 0.7 * static_cast<double>(std::bit_width(static_cast<uint64_t>(length))) : 0;
    default: return kNegativeScore;
  }
}

// The size of Q's part in a structured score. K carries the rest, so that neither passes the type's limit first.
double QueryShare(const Case& c) {
  return PowerOfTwoBelow(std::sqrt(kRampScore * PowerOfTwo(c.score_gain) / ScaleSize(c)));
}

float QuietNoise(const Case& c) {
  return static_cast<float>(0.5 * std::min(1.0, PowerOfTwoBelow(1.5 / std::sqrt(ScaleSize(c) * Root(c.head_dim)))));
}

float CodeSize(const Case& c) {
  return static_cast<float>(std::sqrt(kCodeScore * PowerOfTwo(c.score_gain) / ScaleSize(c)) / Root(c.head_dim));
}

// The token just before or just after the nearest edge of a tile of 8 to 1,024.
int64_t AtTileEdge(int64_t token, uint64_t random) {
  const int64_t tile = int64_t{8} << (random >> 61);
  return (token + tile / 2) / tile * tile - static_cast<int64_t>((random >> 60) & 1);
}

int64_t PositionOf(const Case& c, const Rows& rows, int64_t query, int64_t keys) {
  return query + (c.options.Alignment() == Causal::kTopLeft ? 0 : keys - c.QLen(rows.batch));
}

int64_t NeedleOf(const Case& c, const Rows& rows, int64_t query) {
  const int64_t length = std::max<int64_t>(c.KvLen(rows.batch), 1);
  const uint64_t random = SubKey(StreamKey(c, Stream::kNeedles, rows.batch, rows.head), query);
  auto key = static_cast<int64_t>(random % length);
  if (c.scores == Scores::kNeedleDiagonal) key = PositionOf(c, rows, query, length) + c.needle;
  if (c.scores == Scores::kNeedleEdges) key = AtTileEdge(key, random);
  return std::clamp<int64_t>(key, 0, length - 1);
}

// Two keys that the causal rule and the left window leave to the query. One is often its last, and one at a tile's
// edge.
std::array<int64_t, 2> NeedlePairOf(const Case& c, const Rows& rows, int64_t query) {
  const int64_t length = std::max<int64_t>(c.KvLen(rows.batch), 1), position = PositionOf(c, rows, query, length);
  const int64_t last = c.options.causal == Causal::kNone ? length - 1 : std::clamp<int64_t>(position, 0, length - 1);
  const int64_t first = c.options.window_left < 0 ? 0 : std::clamp<int64_t>(position - c.options.window_left, 0, last);
  const uint64_t random = SubKey(StreamKey(c, Stream::kNeedles, rows.batch, rows.head), query), more = Mix(random);
  const auto any = [&](uint64_t bits) { return first + static_cast<int64_t>(bits % (last - first + 1)); };
  const int64_t one = (more >> 63) != 0 ? last : any(more),
                other = std::clamp(AtTileEdge(any(random), random), first, last);
  return {one, other != one ? other : one > first ? one - 1 : last};
}

void FillNoise(const Case& c, Stream stream, const Rows& rows, Noise noise, float gain, float shift = 0) {
  NoiseRows(noise, StreamKey(c, stream, rows.batch, rows.head), rows.first, rows.count, rows.width, gain, shift,
            rows.values);
}

// The patterns in which Q and K are filled alike.
void FillUnstructured(const Case& c, Stream stream, const Rows& rows) {
  const int64_t half = c.score_gain / 2;
  const float gain = PowerOfTwo(stream == Stream::kQ ? c.score_gain - half : half);
  switch (c.scores) {
    case Scores::kConstant: std::fill_n(rows.values, rows.count * rows.width, gain / 2); return;
    case Scores::kOffset: return FillNoise(c, stream, rows, Noise::kNormal, gain, kOffset * gain);
    case Scores::kUniform: return FillNoise(c, stream, rows, Noise::kUniform, gain);
    case Scores::kUniformSigned: return FillNoise(c, stream, rows, Noise::kUniform, 2 * gain, -gain);
    case Scores::kUniformWide: return FillNoise(c, stream, rows, Noise::kUniform, 2 * kWide * gain, -kWide * gain);
    default: FillNoise(c, stream, rows, Noise::kNormal, gain);
  }
  for (int64_t r = 0; c.scores == Scores::kOutlier && r < rows.count; ++r) rows.Row(r)[0] *= kOutlier;
}

void FillQueries(const Case& c, const Rows& rows) {
  if (IsCoded(c.scores)) {
    const int64_t kv_head = c.storage.SharesHeads() ? 0 : rows.head * c.kv_heads / c.q_heads;
    const uint64_t keys = StreamKey(c, Stream::kK, c.storage.SharesBatch() ? 0 : rows.batch, kv_head);
    const auto gain = static_cast<float>(ScaleSign(c) * CodeSize(c));
    std::vector<float> second(c.scores == Scores::kNeedlePairs ? rows.width : 0);
    for (int64_t r = 0; r < rows.count; ++r) {
      if (second.empty()) {
        NoiseRows(Noise::kSigns, keys, NeedleOf(c, rows, rows.first + r), 1, rows.width, gain, 0, rows.Row(r));
        continue;
      }
      const auto [one, other] = NeedlePairOf(c, rows, rows.first + r);
      NoiseRows(Noise::kSigns, keys, one, 1, rows.width, gain / 2, 0, rows.Row(r));
      NoiseRows(Noise::kSigns, keys, other, 1, rows.width, gain / 2, 0, second.data());
      for (int64_t d = 0; d < rows.width; ++d) rows.Row(r)[d] += second[d];
    }
  } else if (IsProfile(c.scores)) {
    FillNoise(c, Stream::kQ, rows, Noise::kNormal, QuietNoise(c));
    const auto share = static_cast<float>(ScaleSign(c) * QueryShare(c));
    for (int64_t r = 0; r < rows.count; ++r) rows.Row(r)[0] = share;
  } else {
    FillUnstructured(c, Stream::kQ, rows);
  }
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  if (c.nan_q == NanQuery::kAll) std::fill_n(rows.values, rows.count * rows.width, kNan);
  if (c.nan_q == NanQuery::kOne && rows.batch == 0 && rows.head == 0 && rows.first == 0) rows.values[0] = kNan;
}

void FillKeys(const Case& c, const Rows& rows) {
  if (IsCoded(c.scores)) return FillNoise(c, Stream::kK, rows, Noise::kSigns, CodeSize(c));
  if (!IsProfile(c.scores)) return FillUnstructured(c, Stream::kK, rows);
  FillNoise(c, Stream::kK, rows, Noise::kNormal, QuietNoise(c));
  const double per_score = PowerOfTwo(c.score_gain) / (QueryShare(c) * ScaleSize(c));
  for (int64_t r = 0; r < rows.count; ++r)
    rows.Row(r)[0] = static_cast<float>(ProfileScore(c, rows, rows.first + r) * per_score);
}

void MarkOneHot(const Rows& rows, int64_t r, float gain) {
  const int64_t token = rows.first + r, mark = (3 * rows.head + 5 * rows.batch + token / rows.width) % 8;
  rows.Row(r)[(token + rows.head + rows.batch) % rows.width] = gain * (1 + static_cast<float>(mark) / 8);
}

void FillValues(const Case& c, const Rows& rows) {
  const float gain = PowerOfTwo(c.value_gain);
  switch (c.values) {
    case Values::kNormal: return FillNoise(c, Stream::kV, rows, Noise::kNormal, gain);
    case Values::kMirrored:
      FillNoise(c, Stream::kV, rows, Noise::kNormal, PowerOfTwo(kMirroredGain) * gain);
      return void(std::fill_n(rows.values, rows.first == 0 ? rows.width : 0, gain));
    case Values::kLargeMean: return FillNoise(c, Stream::kV, rows, Noise::kNormal, gain, 16 * gain);
    case Values::kUniform: return FillNoise(c, Stream::kV, rows, Noise::kUniform, gain);
    case Values::kUniformSigned: return FillNoise(c, Stream::kV, rows, Noise::kUniform, 2 * gain, -gain);
    case Values::kUniformWide: return FillNoise(c, Stream::kV, rows, Noise::kUniform, 2 * kWide * gain, -kWide * gain);
    default: break;
  }
  for (int64_t r = 0; r < rows.count; ++r) {
    const int64_t key = rows.first + r;
    const bool negative = c.values == Values::kByLevel && !IsHighLevel(c, rows, key);
    std::fill_n(rows.Row(r), rows.width, c.values == Values::kOneHot ? 0 : negative ? -gain : gain);
    if (c.values == Values::kOneHot) MarkOneHot(rows, r, gain);
  }
}

int64_t LoneRowOf(const Case& c, const Rows& rows) {
  const int64_t last = std::max<int64_t>(c.QLen(rows.batch) - 1, 0);
  if (c.dout != Dout::kEdgeRow) return c.dout == Dout::kFirstRow ? 0 : last;
  const uint64_t random = SubKey(StreamKey(c, Stream::kDout, rows.batch, rows.head), -1);
  const int64_t tile = int64_t{16} << (random >> 62);
  return std::max<int64_t>(last / tile * tile - static_cast<int64_t>(random & 1), 0);
}

void FillDout(const Case& c, const Rows& rows) {
  const float gain = PowerOfTwo(c.dout_gain);
  if (c.dout == Dout::kNormal) return FillNoise(c, Stream::kDout, rows, Noise::kNormal, gain);
  std::fill_n(rows.values, rows.count * rows.width, c.dout == Dout::kOnes ? gain : 0);
  if (c.dout == Dout::kOnes) return;
  if (c.dout == Dout::kOneHot) {
    for (int64_t r = 0; r < rows.count; ++r) MarkOneHot(rows, r, gain);
  } else if (const int64_t r = LoneRowOf(c, rows) - rows.first; r >= 0 && r < rows.count) {
    FillNoise(c, Stream::kDout, {rows.batch, rows.head, rows.first + r, 1, rows.width, rows.Row(r)}, Noise::kNormal,
              gain);
  }
}

Tensor Make(const Case& c, const std::vector<int64_t>& shape, void (*fill)(const Case&, const Rows&)) {
  Tensor tensor = Tensor::Uninitialized(c.dtype, shape);
  if (tensor.Count() == 0) return tensor;
  // Past these a correct kernel may overflow, if only in a scale that it makes.
  const bool has_f16 = c.dtype == DType::kF16 || (c.IsQuantized() && EncodingOf(c.kv_dtype).scale == DType::kF16);
  const float limit = has_f16 ? 6e4F : 0x1p32F;
  const int64_t length = shape[2], width = shape[3], step = std::clamp<int64_t>(4096 / width, 1, length);
  std::vector<float> values(step * width);
  for (int64_t b = 0; b < shape[0]; ++b) {
    for (int64_t h = 0; h < shape[1]; ++h) {
      for (int64_t first = 0; first < length; first += step) {
        const Rows rows{b, h, first, std::min(step, length - first), width, values.data()};
        fill(c, rows);
        StoreRounded(rows.values, rows.count * width, limit, c.dtype, tensor.At(b, h, first));
      }
    }
  }
  return tensor;
}

// Each token of a sequence's second half becomes `sign` times the one as far from its start. The last is the first
// again.
void Mirror(const Case& c, const Tensor& tensor, double sign) {
  for (int64_t n = 0; n < tensor.shape[0] * tensor.shape[1]; ++n) {
    const int64_t b = n / tensor.shape[1], h = n % tensor.shape[1];
    const int64_t length = c.storage.SharesBatch() ? c.kv_len : c.KvLen(b);
    for (int64_t j = length / 2; j < length; ++j) {
      const double factor = j + 1 == length ? 1 : sign < 0 && 2 * j + 1 == length ? 0 : sign;
      for (int64_t d = 0; d < tensor.shape[3]; ++d)
        Store(tensor.dtype, tensor.At(b, h, j, d), factor * tensor.Get(b, h, length - 1 - j, d));
    }
  }
}

Tensor MakeShared(const Case& c, int64_t width, void (*fill)(const Case&, const Rows&), double mirror_sign) {
  const std::vector<int64_t> shape = {c.storage.SharesBatch() ? 1 : c.batch, c.storage.SharesHeads() ? 1 : c.kv_heads,
                                      c.kv_len, width};
  const Tensor tensor = Make(c, shape, fill);
  if (c.values == Values::kMirrored && tensor.Count() > 0) Mirror(c, tensor, mirror_sign);
  return tensor.Expanded(0, c.batch).Expanded(1, c.kv_heads);
}

// Before the gain: the score of most keys, and the highest. `deviations` is how far out the largest of a row's noise
// is.
std::pair<double, double> UsualScores(const Case& c, double log_keys, double deviations) {
  const auto noise = [&](double mean, double spread) {
    const double level = mean * static_cast<double>(c.head_dim) * Scale(c);
    return std::pair(level, level + deviations * spread * Root(c.head_dim) * std::abs(Scale(c)));
  };
  switch (c.scores) {
    case Scores::kNormal: return noise(0, 1);
    case Scores::kConstant:
    case Scores::kUniform: return noise(0.25, 0);
    case Scores::kOffset: return noise(kOffset * kOffset, kOffset);
    case Scores::kOutlier: return noise(0, kOutlier * kOutlier / Root(c.head_dim));
    case Scores::kUniformSigned: return noise(0, 1.0 / 3);
    case Scores::kUniformWide: return noise(0, kWide * kWide / 3);
    case Scores::kRampUp:
    case Scores::kRampDown: return {kRampScore * 0.75, kRampScore};
    case Scores::kTwoLevel: return {kLevelScore, kLevelScore};
    case Scores::kSink: return {0, 1 + log_keys};
    case Scores::kNegative: return {kNegativeScore, kNegativeScore};
    case Scores::kNeedlePairs: return {0, kCodeScore / 2};
    default: return {0, IsCoded(c.scores) ? kCodeScore : kNeedleScore};
  }
}

}  // namespace

uint64_t StreamKey(const Case& c, Stream stream, int64_t batch, int64_t head) {
  return SubKey(SubKey(SubKey(Mix(c.seed), static_cast<int64_t>(stream)), batch), head);
}

Tensor MakeQueries(const Case& c) { return Make(c, {c.batch, c.q_heads, c.q_len, c.head_dim}, FillQueries); }
Tensor MakeKeys(const Case& c) { return MakeShared(c, c.head_dim, FillKeys, 1); }
Tensor MakeValues(const Case& c) { return MakeShared(c, c.VDim(), FillValues, -1); }

Tensor MakeDout(const Case& c) { return Make(c, {c.batch, c.q_heads, c.q_len, c.VDim()}, FillDout); }

double TypicalLse(const Case& c, int64_t keys) {
  const double log_keys = 0.7 * static_cast<double>(std::bit_width(static_cast<uint64_t>(keys / 2)));
  const double cap = c.options.softcap > 0 ? c.options.softcap : kInfinity;
  const auto gained = [&](double score) {
    return Scale(c) == 0 ? 0 : std::clamp(score * PowerOfTwo(c.score_gain), -cap, cap);
  };
  const auto [level, peak] = UsualScores(c, log_keys, std::sqrt(2 * log_keys));
  return std::max(gained(level) + log_keys, gained(peak));
}

double ScoreBound(const Case& c) {
  if (c.recording != 0) return 0;
  const double gain = PowerOfTwo(c.score_gain), width = static_cast<double>(c.head_dim);
  if (IsCoded(c.scores)) return 1.1 * kCodeScore * gain;
  if (IsProfile(c.scores)) return 1.1 * (c.scores == Scores::kNegative ? -kNegativeScore : kNeedleScore) * gain + 10;
  const double noise = 24 + 7 * Root(c.head_dim);  // A sum of products of normal values stays below this.
  double dot = width;
  if (c.scores == Scores::kNormal) dot = noise;
  if (c.storage.shared_buffer == SharedBuffer::kSame) dot = 2 * (width + 2 * noise);  // A row meets itself.
  if (c.scores == Scores::kOffset) dot = kOffset * kOffset * width + 2 * kOffset * noise;
  if (c.scores == Scores::kOutlier) dot = 30 * kOutlier * kOutlier + noise;
  if (c.scores == Scores::kUniformWide) dot = kWide * kWide * std::min(width, noise / 3);
  return dot * gain * std::abs(Scale(c));
}

}  // namespace attnfuzz
