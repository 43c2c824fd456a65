// The products and the arithmetic that both passes of the flash kernel use, for one SIMD target.
#if defined(ATTNFUZZ_KERNELS_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNFUZZ_KERNELS_CPU_TILE_INL_H_
#undef ATTNFUZZ_KERNELS_CPU_TILE_INL_H_
#else
#define ATTNFUZZ_KERNELS_CPU_TILE_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "kernels/common/elements.h"
#include "kernels/cpu/tile.h"

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::kernel::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kMaxLanes>;
using Vector = hn::Vec<Floats>;
inline constexpr Floats kF;
inline constexpr int64_t kLanes = hn::MaxLanes(kF);

HWY_INLINE float Total(Vector x) { return hn::GetLane(hn::SumOfLanes(kF, x)); }

// exp(x) for x up to about 0. Unlike hn::Exp it keeps a NaN, and it gives 0 just before the result would be a slow
// subnormal.
HWY_INLINE Vector Weight(Vector x) {
  const auto vanishes = hn::Lt(x, hn::Set(kF, -84.0F));
  const Vector weight = hn::IfThenZeroElse(vanishes, hn::Exp(kF, hn::IfThenZeroElse(vanishes, x)));
  return hn::IfThenElse(hn::Eq(x, x), weight, x);
}

// cap * tanh(x / cap). It too keeps a NaN.
HWY_INLINE Vector Capped(Vector x, Vector cap) {
  return hn::IfThenElse(hn::Eq(x, x), hn::Mul(cap, hn::Tanh(kF, hn::Div(x, cap))), x);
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
inline void FindRows(const Problem& p, bool of_v, const Tile& tile, const float** rows) {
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

HWY_INLINE float Dot(const float* a, const float* b, int64_t size) {
  Vector sums = hn::Zero(kF);
  int64_t c = 0;
  for (; c + kLanes <= size; c += kLanes) sums = hn::MulAdd(hn::LoadU(kF, a + c), hn::LoadU(kF, b + c), sums);
  float sum = Total(sums);
  for (; c < size; ++c) sum += a[c] * b[c];
  return sum;
}

// The product of a flat tile: dots[row][key] = input[row] . rows[key]
inline void FlatDots(const Tile& tile, const float* input, const float* const* rows, int64_t width, float* dots) {
  for (int64_t n = 0; n < tile.key_count; ++n)
    for (int64_t row = 0; row < tile.layout.rows; ++row)
      dots[row * kTileKeys + n] = Dot(input + row * width, rows[n], width);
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

}  // namespace attnfuzz::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
