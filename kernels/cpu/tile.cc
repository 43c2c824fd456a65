#include "kernels/cpu/tile.h"

#include "kernels/common/elements.h"

// The products keep vectors in arrays, which the scalable instruction sets do not allow.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/tile.cc"
#include <hwy/foreach_target.h>
// The other Highway headers must follow that one.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::kernel::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kMaxLanes>;
using Vector = hn::Vec<Floats>;
constexpr Floats kF;
constexpr int64_t kLanes = hn::MaxLanes(kF);

HWY_INLINE float Total(Vector x) { return hn::GetLane(hn::SumOfLanes(kF, x)); }

// exp(x) for x <= 0. Unlike hn::Exp it keeps a NaN, and it gives 0 just before the result would be a slow subnormal.
HWY_INLINE Vector Weight(Vector x) {
  const auto vanishes = hn::Lt(x, hn::Set(kF, -84.0F));
  const Vector weight = hn::IfThenZeroElse(vanishes, hn::Exp(kF, hn::IfThenZeroElse(vanishes, x)));
  return hn::IfThenElse(hn::Eq(x, x), weight, x);
}

// cap * tanh(x / cap). It too keeps a NaN.
HWY_INLINE Vector Capped(Vector x, Vector cap) {
  return hn::IfThenElse(hn::Eq(x, x), hn::Mul(cap, hn::Tanh(kF, hn::Div(x, cap))), x);
}

// What to subtract from the scores: the peak, or 0 while a row has seen no key.
HWY_INLINE Vector Shift(Vector peak) { return hn::IfThenZeroElse(hn::Eq(peak, hn::Set(kF, kHidden)), peak); }

// Turns the dot products at `at` into scores. A hidden key stays hidden even from a query that holds a NaN.
HWY_INLINE Vector Score(float* scores, const float* bias, int64_t at, Vector scale, float softcap) {
  Vector score = hn::Mul(hn::LoadU(kF, scores + at), scale);
  if (softcap > 0) score = Capped(score, hn::Set(kF, softcap));
  if (bias != nullptr) {
    const Vector added = hn::LoadU(kF, bias + at);
    score = hn::IfThenElse(hn::Eq(added, hn::Set(kF, kHidden)), added, hn::Add(score, added));
  }
  hn::StoreU(score, kF, scores + at);
  return score;
}

// Turns the scores at `at` into weights.
HWY_INLINE Vector Weigh(float* at, Vector shift) {
  const Vector weight = Weight(hn::Sub(hn::LoadU(kF, at), shift));
  hn::StoreU(weight, kF, at);
  return weight;
}

template <typename Half>
HWY_INLINE int64_t Widen(const char* row, int64_t width, float* to) {
  const hn::Rebind<Half, Floats> halves;
  int64_t c = 0;
  for (; c + kLanes <= width; c += kLanes) {
    hn::StoreU(hn::PromoteTo(kF, hn::LoadU(halves, reinterpret_cast<const Half*>(row) + c)), kF, to + c);
  }
  return c;
}

// Finds the tile's rows of K or V. Contiguous f32 stays where it is, and anything else is converted into `staged`.
void FindRows(const Problem& p, bool of_v, const Tile& tile, const float** rows) {
  // Without F16C, Highway's conversion turns infinity and NaN into numbers.
  constexpr bool kConvertsF16 = !HWY_ARCH_X86 || HWY_TARGET <= HWY_AVX2;
  const View& view = of_v ? p.v : p.k;
  const int64_t width = of_v ? p.v_dim : p.head_dim;
  const bool contiguous = view.stride.channel == 1;
  for (int64_t n = 0; n < tile.key_count; ++n) {
    float* to = tile.staged + n * width;
    rows[n] = to;
    if (p.k_coding) {
      LoadKey(p, of_v, tile.b, tile.kv_head, tile.keys[n], to);
      continue;
    }
    const char* row = p.KeyRow(view, tile.b, tile.kv_head, tile.keys[n]);
    if (contiguous && view.dtype == ATTNFUZZ_F32) {
      rows[n] = reinterpret_cast<const float*>(row);
      continue;
    }
    int64_t done = 0;
    if (contiguous && view.dtype == ATTNFUZZ_BF16) done = Widen<hwy::bfloat16_t>(row, width, to);
    if (contiguous && view.dtype == ATTNFUZZ_F16 && kConvertsF16) done = Widen<hwy::float16_t>(row, width, to);
    if (done < width) {
      WithChannels(view, row, [&](auto channel) {
        for (int64_t c = done; c < width; ++c) to[c] = channel(c);
      });
    }
  }
}

// The two products of a tall tile, whose matrices have `pitch` lanes to a line:
//   scores  result[m] = sum over n of rows[m][n] x input[n]
//   values  result[m] = result[m] x keep + sum over n of rows[n][m] x input[n]
struct Product {
  const float* const* rows;
  const float *input, *keep;
  float* result;
  int64_t lines, depth, pitch;
};

// kLines x kVectors of the result, held in registers.
template <bool kValues, int kLines, int kVectors>
HWY_INLINE void MultiplyBlock(const Product& x, int64_t line, int64_t lane) {
  Vector sums[kLines * kVectors];
  const auto at = [&](int n) { return x.result + (line + n / kVectors) * x.pitch + lane + n % kVectors * kLanes; };
#pragma GCC unroll 16
  for (int n = 0; n < kLines * kVectors; ++n) sums[n] = hn::Zero(kF);
  const float* input = x.input + lane;
  for (int64_t step = 0; step < x.depth; ++step, input += x.pitch) {
#pragma GCC unroll 16
    for (int n = 0; n < kLines * kVectors; ++n) {
      const int64_t m = line + n / kVectors;
      const Vector factor = hn::Set(kF, kValues ? x.rows[step][m] : x.rows[m][step]);
      sums[n] = hn::MulAdd(factor, hn::LoadU(kF, input + n % kVectors * kLanes), sums[n]);
    }
  }
#pragma GCC unroll 16
  for (int n = 0; n < kLines * kVectors; ++n) {
    if (kValues)
      sums[n] = hn::MulAdd(hn::LoadU(kF, at(n)), hn::LoadU(kF, x.keep + lane + n % kVectors * kLanes), sums[n]);
    hn::StoreU(sums[n], kF, at(n));
  }
}

// As many vectors at once as the registers hold, then fewer for the lanes that remain.
template <bool kValues, int kVectors = (kLanes == 16 ? 4 : 3)>
void Multiply(const Product x, int64_t lane = 0) {
  constexpr int kLines = kVectors == 1 ? 8 : 4;
  for (; lane + kVectors * kLanes <= x.pitch; lane += kVectors * kLanes) {
    int64_t line = 0;
    for (; line + kLines <= x.lines; line += kLines) MultiplyBlock<kValues, kLines, kVectors>(x, line, lane);
    for (; line < x.lines; ++line) MultiplyBlock<kValues, 1, kVectors>(x, line, lane);
  }
  if constexpr (kVectors > 1) Multiply<kValues, kVectors - 1>(x, lane);
}

void AbsorbTall(const Problem& p, const Tile& tile, const Running& running) {
  const int64_t pitch = tile.layout.padded_rows(), end = tile.key_count * pitch;
  float* const scores = tile.scores;
  const float* const bias = tile.has_bias ? tile.bias : nullptr;
  const Vector scale = hn::Set(kF, p.scale);
  const float softcap = p.softcap;
  const float* rows[kTileKeys];
  float keep[kTileRows];

  FindRows(p, false, tile, rows);
  Multiply<false>({rows, tile.q, nullptr, scores, tile.key_count, p.head_dim, pitch});
  for (int64_t lane = 0; lane < pitch; lane += kLanes) {
    const Vector old_peak = hn::LoadU(kF, running.peak + lane);
    Vector peak = old_peak, sum = hn::Zero(kF);
    for (int64_t at = lane; at < end; at += pitch) peak = hn::Max(peak, Score(scores, bias, at, scale, softcap));
    const Vector shift = Shift(peak), kept = Weight(hn::Sub(old_peak, shift));
    for (int64_t at = lane; at < end; at += pitch) sum = hn::Add(sum, Weigh(scores + at, shift));
    hn::StoreU(peak, kF, running.peak + lane);
    hn::StoreU(hn::MulAdd(hn::LoadU(kF, running.sum + lane), kept, sum), kF, running.sum + lane);
    hn::StoreU(kept, kF, keep + lane);
  }
  FindRows(p, true, tile, rows);
  Multiply<true>({rows, scores, keep, running.out, p.v_dim, tile.key_count, pitch});
}

HWY_INLINE float Dot(const float* a, const float* b, int64_t size) {
  Vector sums = hn::Zero(kF);
  int64_t c = 0;
  for (; c + kLanes <= size; c += kLanes) sums = hn::MulAdd(hn::LoadU(kF, a + c), hn::LoadU(kF, b + c), sums);
  float sum = Total(sums);
  for (; c < size; ++c) sum += a[c] * b[c];
  return sum;
}

// Turns one row of a flat tile from dot products into weights. Returns the factor for the row's earlier output.
float WeighRow(const Problem& p, const Tile& tile, int64_t row, const Running& running) {
  float* const scores = tile.scores + row * kTileKeys;
  const float* const bias = tile.has_bias ? tile.bias + row * kTileKeys : nullptr;
  const Vector old_peak = hn::Set(kF, running.peak[row]);
  Vector peak = old_peak, sum = hn::Zero(kF);
  for (int64_t at = 0; at < tile.key_count; at += kLanes) {
    const auto is_key = hn::FirstN(kF, tile.key_count - at);
    const Vector score =
        hn::IfThenElse(is_key, Score(scores, bias, at, hn::Set(kF, p.scale), p.softcap), hn::Set(kF, kHidden));
    hn::StoreU(score, kF, scores + at);
    peak = hn::Max(peak, score);
  }
  peak = hn::Set(kF, hn::GetLane(hn::MaxOfLanes(kF, peak)));
  const Vector shift = Shift(peak);
  for (int64_t at = 0; at < tile.key_count; at += kLanes) sum = hn::Add(sum, Weigh(scores + at, shift));
  const float keep = hn::GetLane(Weight(hn::Sub(old_peak, shift)));
  running.peak[row] = hn::GetLane(peak);
  running.sum[row] = running.sum[row] * keep + Total(sum);
  return keep;
}

// out = out x keep + the weighted rows, from channel c on.
template <int kVectors = 8>
void AddValues(const float* const* rows, const float* weights, int64_t count, float keep, float* out, int64_t width,
               int64_t c = 0) {
  for (; c + kVectors * kLanes <= width; c += kVectors * kLanes) {
    Vector sums[kVectors];
#pragma GCC unroll 8
    for (int n = 0; n < kVectors; ++n) sums[n] = hn::Mul(hn::LoadU(kF, out + c + n * kLanes), hn::Set(kF, keep));
    for (int64_t key = 0; key < count; ++key) {
#pragma GCC unroll 8
      for (int n = 0; n < kVectors; ++n) {
        sums[n] = hn::MulAdd(hn::Set(kF, weights[key]), hn::LoadU(kF, rows[key] + c + n * kLanes), sums[n]);
      }
    }
#pragma GCC unroll 8
    for (int n = 0; n < kVectors; ++n) hn::StoreU(sums[n], kF, out + c + n * kLanes);
  }
  if constexpr (kVectors > 1) {
    AddValues<kVectors / 2>(rows, weights, count, keep, out, width, c);
  } else {
    for (; c < width; ++c) {
      float sum = out[c] * keep;
      for (int64_t key = 0; key < count; ++key) sum += weights[key] * rows[key][c];
      out[c] = sum;
    }
  }
}

void AbsorbFlat(const Problem& p, const Tile& tile, const Running& running) {
  const float* rows[kTileKeys];
  FindRows(p, false, tile, rows);
  for (int64_t n = 0; n < tile.key_count; ++n) {
    for (int64_t row = 0; row < tile.layout.rows; ++row) {
      tile.scores[row * kTileKeys + n] = Dot(tile.q + row * p.head_dim, rows[n], p.head_dim);
    }
  }
  FindRows(p, true, tile, rows);
  for (int64_t row = 0; row < tile.layout.rows; ++row) {
    const float keep = WeighRow(p, tile, row, running);
    AddValues(rows, tile.scores + row * kTileKeys, tile.key_count, keep, running.out + row * p.v_dim, p.v_dim);
  }
}

}  // namespace

void Absorb(const Problem& p, const Tile& tile, const Running& running) {
  tile.layout.tall() ? AbsorbTall(p, tile, running) : AbsorbFlat(p, tile, running);
}

}  // namespace attnfuzz::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz::kernel {

HWY_EXPORT(Absorb);

void AbsorbTile(const Problem& p, const Tile& tile, const Running& running) {
  HWY_DYNAMIC_DISPATCH(Absorb)(p, tile, running);
}

}  // namespace attnfuzz::kernel
#endif
