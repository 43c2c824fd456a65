#include "kernels/zoo/softmax.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <numbers>
#include <vector>

namespace attnfuzz::kernel::zoo {
namespace {

using enum Fault;

constexpr float kF16Overflow = 65520;

template <typename Multiply>
void OnTensorCores(const Job& job, Multiply multiply) {
  if (job.Rounds(kTruncating)) std::fesetround(FE_TOWARDZERO);
  multiply();
  if (job.Rounds(kTruncating)) std::fesetround(FE_TONEAREST);
}

// Returns the peak of the scores before the bias, if a fault needs it.
float Score(const Job& job, Query query, const float* keys, int64_t count, const float* bias, float* scores) {
  OnTensorCores(job, [&] { Dots(query.channels, keys, job.head_dim, count, scores); });
  if (job.Has(kDotOverflowsF16) && job.dtype == ATTNFUZZ_F16) {
    ReplaceMagnitudes(scores, count, kF16Overflow, kInfinity, kInfinity);
  }
  Scale(scores, count, query.scale);
  if (job.Rounds(kLowScores)) Round(scores, count, job.dtype);
  const Tanh tanh = job.Has(kTanhOverflows)  ? Tanh::kQuotient
                    : job.Rounds(kTanhByExp) ? Tanh::kOneExponential
                                             : Tanh::kLibrary;
  if (job.softcap > 0 && !job.Has(kCapAfterBias)) Cap(scores, count, job.softcap, tanh);
  if (job.softcap > 0 && job.Rounds(kFastTanh)) Truncate(scores, count, 11);
  const float unmasked_peak = job.Has(kPeakBeforeMask) ? Peak(scores, count) : -kInfinity;
  AddBias(scores, count, bias);
  if (job.softcap > 0 && job.Has(kCapAfterBias)) Cap(scores, count, job.softcap, tanh);
  if (job.Rounds(kLowScores)) Round(scores, count, job.dtype);
  return unmasked_peak;
}

float TilePeak(const Job& job, const float* scores, int64_t count) {
  if (job.Has(kShortRowSkipsPeak) && job.options.max_kv_len <= 8) {
    if (job.dtype == ATTNFUZZ_BF16) return 0;
  }
  if (job.Has(kPeakBeforeScale) && job.scale < 0 && !job.mask) {
    float lowest = kInfinity;  // The largest dot product, once scaled.
    for (int64_t n = 0; n < count; ++n) lowest = scores[n] > -kInfinity ? std::min(lowest, scores[n]) : lowest;
    return lowest;
  }
  return job.Has(kPeakStartsFinite) ? std::max(Peak(scores, count), -1e4F) : Peak(scores, count);
}

void Rescale(const Job& job, float peak, int64_t first_key, Partial& partial) {
  const float rise = peak - partial.peak, keep = std::exp(-rise);
  partial.peak = peak;
  if (job.Has(kLazyRescale) && rise < 0.125F) return;
  if (!job.Has(kLongSumSkipsRescale) || first_key % kChunk != 0) partial.sum *= keep;
  if (job.Has(kLongRowSkipsRescale) && first_key >= kChunk) return;
  Scale(partial.out, job.v_dim, keep);
  if (job.Rounds(kLowSums)) Round(partial.out, job.v_dim, job.dtype);
}

// Turns scores into weights, and returns their sum.
float Weigh(const Job& job, float* scores, int64_t count, float peak) {
  Exponentiate(scores, count, peak);
  if (job.Has(kSmallWeightsSkipped)) ReplaceMagnitudes(scores, count, 0, 0x1p-12F, 0);
  if (job.Rounds(kCoarseExp) && job.dtype != ATTNFUZZ_F32) Truncate(scores, count, 14);
  const float sum = Sum(scores, count);
  if (job.Rounds(kRoundedWeights)) Round(scores, count, job.dtype);
  if (job.Rounds(kFp8Weights) && job.k_coding) RoundToE4M3(scores, count);
  if (job.Rounds(kTf32) && job.dtype == ATTNFUZZ_F32) Truncate(scores, count, 10);
  return job.Rounds(kRoundedSum) ? Sum(scores, count) : sum;
}

// Takes a factor out of the tile's values, as dynamic quantization does.
void AddScaledValues(const Job& job, float* weights, const float* values, int64_t count, Partial& partial) {
  int exponent = 0;
  const float peak = Peak(values, count * job.v_dim),
              factor = std::isnormal(peak) ? 2 * std::frexp(peak, &exponent) : 1;
  std::vector<float> product(job.v_dim);
  Scale(weights, count, factor);
  AddWeighted(weights, values, count, job.v_dim, product.data());
  AddScaled(partial.out, job.v_dim, product.data(), 1 / factor);
}

// Divides the output by its sum, and returns the LSE.
float Normalize(const Job& job, Partial& partial, bool divides_empty) {
  const bool empty = job.Has(kNanSumIsEmpty) ? !(partial.sum > 0) : partial.sum == 0;
  if (empty && !divides_empty) {
    Fill(partial.out, job.v_dim, 0);
    return -kInfinity;
  }
  Divide(partial.out, job.v_dim, partial.sum);
  const bool stale = job.Has(kLongLseStalePeak) && partial.first_chunk_peak > -kInfinity;
  return (stale ? partial.first_chunk_peak : partial.peak) + std::log(partial.sum);
}

float Merge(const Job& job, std::span<Partial> splits, float* out) {
  const int64_t count = std::ssize(splits);
  const bool sees_keys = std::ranges::any_of(splits, [](const Partial& split) { return split.sum != 0; });
  if (!sees_keys) return -kInfinity;
  float weights[kMaxSplits];
  for (int64_t n = 0; n < count; ++n) {
    weights[n] = Normalize(job, splits[n], job.Has(kEmptySplitDivides) && splits[n].skipped_tile);
    if (job.Rounds(kRoundedSplits)) Round(splits[n].out, job.v_dim, job.dtype);
  }
  const float first_lse = weights[0], peak = Peak(weights, count);
  Exponentiate(weights, count, peak);
  const float lse = peak + std::log(Sum(weights, count));
  if (job.Has(kLongSplitsAveraged) && job.options.max_kv_len > kChunk) {
    for (int64_t n = 0; n < count; ++n) weights[n] = splits[n].sum;
  }
  for (int64_t n = 0; n < count; ++n) AddScaled(out, job.v_dim, splits[n].out, weights[n]);
  Divide(out, job.v_dim, Sum(weights, count));
  return job.Has(kLseOfFirstSplit) && job.options.max_q_len == 1 ? first_lse : lse;
}

void JoinSink(const Job& job, float sink, Partial& partial) {
  if (sink > partial.peak && !job.Has(kSinkOutsidePeak)) Rescale(job, sink, 0, partial);
  partial.sum += std::exp(sink - partial.peak);
}

float FinishKeys(const Job& job, std::span<Partial> splits, float* out) {
  Fill(out, job.v_dim, 0);
  if (splits.size() > 1) return Merge(job, splits, out);
  const float lse = Normalize(job, splits[0], job.Has(kEmptyRowDivides));
  AddScaled(out, job.v_dim, splits[0].out, 1);
  return lse;
}

// The sink takes its share of an output that is complete without it.
float FinishThenSink(const Job& job, std::span<Partial> splits, float sink, float* out) {
  const float lse = FinishKeys(job, splits, out);
  Scale(out, job.v_dim, 1 / (1 + std::exp(sink - lse)));
  if (job.Has(kLseWithoutSink)) return lse;
  return std::max(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
}

}  // namespace

void Absorb(const Job& job, Query query, const Staged& staged, Range keys, const float* bias, Partial& partial) {
  const int64_t count = keys.end - keys.begin;
  float weights[kKeyTile];
  const float unmasked_peak = Score(job, query, staged.Keys(keys.begin), count, bias, weights);
  if (job.Has(kHiddenFirstTile) && partial.skipped_tile) {
    // NOLINTNEXTLINE(misc-redundant-expression): the NaN is the fault.
    if (partial.peak == -kInfinity) partial.sum += std::exp(partial.peak - partial.peak);
  }
  float peak = TilePeak(job, weights, count);
  // Downwards, since a reference above the maximum would flush weights that the budget counts on.
  if (job.Has(kPeakBeforeMask) && unmasked_peak > peak) peak -= std::min(unmasked_peak - peak, 1.0F);
  if (peak > partial.peak) Rescale(job, peak, keys.begin, partial);
  if (keys.begin < kChunk) partial.first_chunk_peak = partial.peak;
  partial.sum += Weigh(job, weights, count, partial.peak);

  const float* values = staged.Values(keys.begin);
  if (job.Has(kValuesByTilePeak)) return AddScaledValues(job, weights, values, count, partial);
  if (job.Rounds(kLowSums)) return AddWeightedIn(job.dtype, weights, values, count, job.v_dim, partial.out);
  OnTensorCores(job, [&] { AddWeighted(weights, values, count, job.v_dim, partial.out); });
  if (job.Has(kSumOverflowsF16) && job.dtype == ATTNFUZZ_F16) {
    ReplaceMagnitudes(partial.out, job.v_dim, kF16Overflow, kInfinity, kInfinity);
  }
}

float Finish(const Job& job, std::span<Partial> splits, float sink, float* out) {
  if (job.Has(kSinkScaled) && job.sinks) sink *= job.scale;
  if (job.sinks && (job.Rounds(kSinkLast) || job.Has(kLseWithoutSink))) return FinishThenSink(job, splits, sink, out);
  for (Partial& split : splits) {
    if (!job.sinks || split.sum == 0) continue;
    JoinSink(job, sink, split);
    if (!job.Has(kSinkInEverySplit)) break;
  }
  const float lse = FinishKeys(job, splits, out);
  return job.Has(kLseBase2) ? lse * std::numbers::log2e_v<float> : lse;
}

}  // namespace attnfuzz::kernel::zoo
