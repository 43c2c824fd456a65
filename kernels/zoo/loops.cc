#include "kernels/zoo/loops.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/common/elements.h"
#include "kernels/zoo/variant.h"

#ifdef __x86_64__
#define CLONED __attribute__((target_clones("avx2", "default")))
#else
#define CLONED
#endif

namespace attnfuzz::kernel::zoo {
namespace {

constexpr int64_t kLanes = 8;

template <typename Convert>
[[gnu::always_inline]] inline bool RoundWith(float* x, int64_t count, Convert convert) {
  int overflowed = 0;
  for (int64_t n = 0; n < count; ++n) {
    const float rounded = convert(x[n]);
    const bool overflows = std::abs(rounded) == kInfinity;
    overflowed |= static_cast<int>(overflows);
    x[n] = overflows ? x[n] : rounded;
  }
  return overflowed == 0;
}

CLONED bool RoundHalves(float* x, int64_t count, int32_t dtype) {
  if (dtype == ATTNFUZZ_F16) return RoundWith(x, count, [](float value) { return F16ToFloat(FloatToF16(value)); });
  return RoundWith(x, count, [](float value) { return Bf16ToFloat(FloatToBf16(value)); });
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where a Taylor series of degree 7 is exact to f32.
CLONED void ExponentiateAll(float* x, int64_t count, float shift) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves a whole number in the low bits.
  for (int64_t at = 0; at < count; ++at) {
    const float wanted = x[at] - shift, power = wanted < -84 ? 0 : wanted;
    const float rounded = power * 1.44269504F + kRounder, n = rounded - kRounder;
    const float r = (power - n * 0.693359375F) + n * 2.12194440e-4F;
    float series = 1.0F / 5040;
    for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) series = series * r + term;
    const float value = series * std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127) << 23);
    x[at] = wanted < -84 ? 0 : wanted > 88 ? kInfinity : value;
  }
}

// out[n] += sum over k of a[k] x b[k * pitch + n], for as many runs of kWidth as fit. Returns where they end.
template <int64_t kWidth>
[[gnu::always_inline]] inline int64_t AddRuns(const float* a, const float* b, int64_t depth, int64_t pitch, float* out,
                                              int64_t first, int64_t width) {
  for (; first + kWidth <= width; first += kWidth) {
    float sums[kWidth];
    std::copy_n(out + first, kWidth, sums);
    for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 32
      for (int64_t n = 0; n < kWidth; ++n) sums[n] += a[k] * b[k * pitch + first + n];
    }
    std::copy_n(sums, kWidth, out + first);
  }
  return first;
}

CLONED void AddProduct(const float* a, const float* b, int64_t depth, int64_t pitch, float* out, int64_t width) {
  int64_t done = AddRuns<4 * kLanes>(a, b, depth, pitch, out, 0, width);
  done = AddRuns<kLanes>(a, b, depth, pitch, out, done, width);
  AddRuns<1>(a, b, depth, pitch, out, done, width);
}

CLONED void DotEachRow(const float* x, const float* rows, int64_t dim, int64_t count, float* dots) {
  for (const float* row = rows; count-- > 0; row += dim) {
    float lanes[kLanes] = {}, dot = 0;
    int64_t c = 0;
    for (; c + kLanes <= dim; c += kLanes) {
      for (int64_t n = 0; n < kLanes; ++n) lanes[n] += x[c + n] * row[c + n];
    }
    for (; c < dim; ++c) dot += x[c] * row[c];
    *dots++ = dot + ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) + ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
  }
}

CLONED void AddToEachRow(const float* weights, const float* __restrict x, int64_t count, int64_t dim,
                         float* __restrict rows) {
  for (int64_t n = 0; n < count; ++n) {
    const float weight = weights[n];
    for (int64_t c = 0; c < dim; ++c) rows[n * dim + c] += weight * x[c];
  }
}

// Independent lanes let the compiler vectorize without reordering. A short tile uses them as a full one does.
template <typename Combine>
float Reduce(const float* x, int64_t count, float start, Combine combine) {
  float lanes[kLanes], result = start;
  std::fill_n(lanes, kLanes, start);
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    for (int64_t n = 0; n < kLanes; ++n) lanes[n] = combine(lanes[n], x[at + n]);
  }
  for (; at < count; ++at) lanes[at % kLanes] = combine(lanes[at % kLanes], x[at]);
  for (const float lane : lanes) result = combine(result, lane);
  return result;
}

}  // namespace

void Gather(const View& view, const char* row, Range channels, float* to, int64_t step) {
  WithChannels(view, row, [&](auto channel) {
    for (int64_t c = channels.begin; c < channels.end; ++c) to[(c - channels.begin) * step] = channel(c);
  });
}

void Scatter(const View& view, char* row, const float* from) { StoreRow(view, row, from); }
void Spread(const float* from, int64_t count, float* to, int64_t step) {
  for (int64_t n = 0; n < count; ++n) to[n * step] = from[n];
}

void BlockCodes(int32_t encoding, Bytes block, int64_t channels, float* to) {
  ReadCodes(encoding, block, channels, to);
}
float BlockScale(int32_t encoding, Bytes row, const char* scales, int64_t n) {
  return ReadScale(encoding, row, scales, n);
}

void Put(const Problem& p, int64_t b, int64_t kv_head, int64_t i, int64_t slot, const Rounder& rounder) {
  for (const bool of_v : {false, true}) AppendToken(p, of_v, b, kv_head, i, slot, rounder);
}

void RoundToE4M3(float* x, int64_t count) {
  for (int64_t n = 0; n < count; ++n)
    x[n] = std::isnan(x[n]) ? x[n] : kE4M3Values[Rounder().Minifloat(kE4M3Values, 127, x[n])];
}

void RoundToInt8(float* x, int64_t count) {
  float peak = 0;
  for (int64_t n = 0; n < count; ++n) peak = std::max(peak, std::abs(x[n]));
  for (int64_t n = 0; peak > 0 && n < count; ++n) x[n] = std::round(x[n] / peak * 127) * (peak / 127);
}

void Fill(float* x, int64_t count, float value) { std::fill_n(x, count, value); }

void Scale(float* x, int64_t count, float factor) {
  for (int64_t n = 0; n < count; ++n) x[n] *= factor;
}

void Divide(float* x, int64_t count, float divisor) {
  for (int64_t n = 0; n < count; ++n) x[n] /= divisor;
}

void AddConstant(float* x, int64_t count, float value) {
  for (int64_t n = 0; n < count; ++n) x[n] += value;
}

void AddScaled(float* x, int64_t count, const float* y, float factor) {
  for (int64_t n = 0; n < count; ++n) x[n] += factor * y[n];
}

float Sum(const float* x, int64_t count) {
  return Reduce(x, count, 0, [](float a, float b) { return a + b; });
}

float Peak(const float* x, int64_t count) {
  return Reduce(x, count, kHidden, [](float a, float b) { return b > a ? b : a; });
}

void AddBias(float* x, int64_t count, const float* bias) {
  for (int64_t n = 0; n < count; ++n) {
    const float sum = x[n] + bias[n];
    x[n] = bias[n] == kHidden ? kHidden : sum;
  }
}

void Exponentiate(float* x, int64_t count, float shift) { ExponentiateAll(x, count, shift); }

bool Round(float* x, int64_t count, int32_t dtype) { return dtype == ATTNFUZZ_F32 || RoundHalves(x, count, dtype); }

void Truncate(float* x, int64_t count, int kept_bits) {
  const uint32_t kept = ~uint32_t{0} << (23 - kept_bits);
  for (int64_t n = 0; n < count; ++n) x[n] = std::bit_cast<float>(std::bit_cast<uint32_t>(x[n]) & kept);
}

void ReplaceMagnitudes(float* x, int64_t count, float low, float high, float to) {
  for (int64_t n = 0; n < count; ++n) {
    x[n] = std::abs(x[n]) >= low && std::abs(x[n]) <= high ? std::copysign(to, x[n]) : x[n];
  }
}

void Select(float* x, int64_t count, float from, float yes, float no) {
  for (int64_t n = 0; n < count; ++n) x[n] = x[n] == from ? yes : no;
}

void Dots(const float* q, const float* keys, int64_t dim, int64_t count, float* dots) {
  std::fill_n(dots, count, 0.0F);
  AddProduct(q, keys, dim, kKeyTile, dots, count);
}

void RowDots(const float* x, const float* rows, int64_t dim, int64_t count, float* dots) {
  DotEachRow(x, rows, dim, count, dots);
}

void AddToRows(const float* weights, const float* x, int64_t count, int64_t dim, float* rows) {
  AddToEachRow(weights, x, count, dim, rows);
}

void AddWeighted(const float* weights, const float* values, int64_t count, int64_t dim, float* out) {
  AddProduct(weights, values, count, dim, out, dim);
}

void AddWeightedIn(int32_t dtype, const float* weights, const float* values, int64_t count, int64_t dim, float* out) {
  for (int64_t n = 0; n < count; ++n) {
    AddScaled(out, dim, values + n * dim, weights[n]);
    Round(out, dim, dtype);
  }
}

void AddDistances(float* x, int64_t count, int64_t first, float slope) {
  for (int64_t n = 0; n < count; ++n) x[n] += slope * static_cast<float>(std::abs(static_cast<int32_t>(first + n)));
}

void ShowListed(const int32_t* list, int64_t count, int64_t keys, float* x) {
  for (int64_t n = 0; n < count; ++n)
    if (list[n] >= 0 && list[n] < keys) x[list[n]] = 0;
}

void Cap(float* x, int64_t count, float cap, Tanh how) {
  for (int64_t n = 0; n < count; ++n) {
    if (std::isinf(x[n])) continue;
    if (how == Tanh::kLibrary) {
      x[n] = cap * std::tanh(x[n] / cap);
      continue;
    }
    const float square = std::exp(2 * x[n] / cap);
    x[n] = cap * (how == Tanh::kQuotient ? (square - 1) / (square + 1) : 1 - 2 / (square + 1));
  }
}

}  // namespace attnfuzz::kernel::zoo
