#include "kernels/cpu/tile.h"

#include "kernels/common/elements.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/tile.cc"
#include <hwy/foreach_target.h>
// The other Highway headers must follow that one.
#include <hwy/highway.h>

#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::kernel::HWY_NAMESPACE {
namespace {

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

void AbsorbFlat(const Problem& p, const Tile& tile, const Running& running) {
  const float* rows[kTileKeys];
  FindRows(p, false, tile, rows);
  FlatDots(tile, tile.q, rows, p.head_dim, tile.scores);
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
