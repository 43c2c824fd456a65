// The SIMD step of the backward pass: one tile of queries against one tile of keys.
#include <algorithm>

#include "kernels/common/elements.h"
#include "kernels/cpu/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/tile_backward.cc"
#include <hwy/foreach_target.h>
// The other Highway headers must follow that one.
#include <hwy/highway.h>

#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::kernel::HWY_NAMESPACE {
namespace {

// Turns q.k at `at` into P, and dP into the gradient of q.k.
HWY_INLINE void Differentiate(const Problem& p, float* scores, float* dp, const float* bias, int64_t at, Vector lse,
                              Vector delta) {
  Vector factor = hn::Set(kF, p.scale), score = hn::Mul(hn::LoadU(kF, scores + at), factor);
  if (p.softcap > 0) {
    score = Capped(score, hn::Set(kF, p.softcap));
    const Vector tanh = hn::Div(score, hn::Set(kF, p.softcap));
    factor = hn::Mul(factor, hn::NegMulAdd(tanh, tanh, hn::Set(kF, 1.0F)));
  }
  if (bias != nullptr) score = hn::Add(score, hn::LoadU(kF, bias + at));
  const Vector weight = Weight(hn::Sub(score, lse));
  hn::StoreU(weight, kF, scores + at);
  hn::StoreU(hn::Mul(hn::Mul(weight, hn::Sub(hn::LoadU(kF, dp + at), delta)), factor), kF, dp + at);
}

// sums[key] += the sum over the tile's rows of weights(row, key) x input[row]. Both have `pitch` floats to a line.
struct KeyProduct {
  const Tile& tile;
  const float *weights, *input;
  float* sums;
  int64_t pitch;
};

template <int kKeys, int kVectors>
HWY_INLINE void AddToKeyBlock(const KeyProduct& x, int64_t key, int64_t channel) {
  const TileLayout layout = x.tile.layout;
  const int64_t key_step = layout.column_step(), row_step = layout.RowStart(1, kTileKeys);
  Vector sums[kKeys * kVectors];
#pragma GCC unroll 16
  for (int n = 0; n < kKeys * kVectors; ++n) sums[n] = hn::Zero(kF);
  const float *weights = x.weights + key * key_step, *input = x.input + channel;
  for (int64_t row = 0; row < layout.rows; ++row, weights += row_step, input += x.pitch) {
#pragma GCC unroll 16
    for (int n = 0; n < kKeys * kVectors; ++n)
      sums[n] = hn::MulAdd(hn::Set(kF, weights[n / kVectors * key_step]), hn::LoadU(kF, input + n % kVectors * kLanes),
                           sums[n]);
  }
#pragma GCC unroll 16
  for (int n = 0; n < kKeys * kVectors; ++n) {
    float* to = x.sums + x.tile.keys[key + n / kVectors] * x.pitch + channel + n % kVectors * kLanes;
    hn::StoreU(hn::Add(hn::LoadU(kF, to), sums[n]), kF, to);
  }
}

template <int kVectors = (kLanes == 16 ? 4 : 2)>
void AddToKeys(const KeyProduct& x, int64_t channel = 0) {
  for (; channel + kVectors * kLanes <= x.pitch; channel += kVectors * kLanes) {
    int64_t key = 0;
    for (; key + 4 <= x.tile.key_count; key += 4) AddToKeyBlock<4, kVectors>(x, key, channel);
    for (; key < x.tile.key_count; ++key) AddToKeyBlock<1, kVectors>(x, key, channel);
  }
  if constexpr (kVectors > 1) AddToKeys<kVectors / 2>(x, channel);
}

void DifferentiateTall(const Problem& p, const Tile& tile, const BackwardStep& step, const float* bias) {
  const int64_t pitch = tile.layout.padded_rows();
  const float* rows[kTileKeys];
  FindRows(p, true, tile, rows);
  Multiply<false>({rows, step.dout, nullptr, step.dp, tile.key_count, p.v_dim, pitch});
  FindRows(p, false, tile, rows);
  Multiply<false>({rows, tile.q, nullptr, tile.scores, tile.key_count, p.head_dim, pitch});
  for (int64_t lane = 0; lane < pitch; lane += kLanes) {
    const Vector lse = hn::LoadU(kF, step.lse + lane), delta = hn::LoadU(kF, step.delta + lane);
    for (int64_t at = lane; at < tile.key_count * pitch; at += pitch)
      Differentiate(p, tile.scores, step.dp, bias, at, lse, delta);
  }
  float keep[kTileRows];
  std::fill_n(keep, pitch, 1.0F);
  Multiply<true>({rows, step.dp, keep, step.dq, p.head_dim, tile.key_count, pitch});
}

void DifferentiateFlat(const Problem& p, const Tile& tile, const BackwardStep& step, const float* bias) {
  const float* rows[kTileKeys];
  FindRows(p, true, tile, rows);
  FlatDots(tile, step.dout, rows, p.v_dim, step.dp);
  FindRows(p, false, tile, rows);
  FlatDots(tile, tile.q, rows, p.head_dim, tile.scores);
  for (int64_t row = 0; row < tile.layout.rows; ++row) {
    const Vector lse = hn::Set(kF, step.lse[row]), delta = hn::Set(kF, step.delta[row]);
    for (int64_t key = 0; key < tile.key_count; key += kLanes)
      Differentiate(p, tile.scores, step.dp, bias, row * kTileKeys + key, lse, delta);
    AddValues(rows, step.dp + row * kTileKeys, tile.key_count, 1, step.dq + row * p.head_dim, p.head_dim);
  }
}

}  // namespace

void DifferentiateStep(const Problem& p, const Tile& tile, const BackwardStep& step) {
  (tile.layout.tall() ? DifferentiateTall : DifferentiateFlat)(p, tile, step, tile.has_bias ? tile.bias : nullptr);
  AddToKeys({tile, tile.scores, step.dout_rows, step.dv, step.v_pitch});
  AddToKeys({tile, step.dp, step.q_rows, step.dk, step.k_pitch});
}

}  // namespace attnfuzz::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz::kernel {

HWY_EXPORT(DifferentiateStep);

void DifferentiateTile(const Problem& p, const Tile& tile, const BackwardStep& step) {
  HWY_DYNAMIC_DISPATCH(DifferentiateStep)(p, tile, step);
}

}  // namespace attnfuzz::kernel
#endif
