#include "oracles/exact.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "oracles/compare.h"
#include "oracles/exact_softmax.h"

namespace attnfuzz {
namespace {

using namespace exact;

// Each weight's error. Completes `sums`.
template <typename N>
std::vector<double> WeightErrors(const Arithmetic& c, const std::vector<KeyOf<N>>& keys, const KeyOf<N>& top,
                                 double reach, RowSums& sums) {
  using Formula = plain::KeyBudget<ScalarMath>;
  const auto score_error = [&](const KeyOf<N>& key) {
    return plain::ScoreRule<ScalarMath>::Error(c.scoring, key.dot, key.size, key.inputs, static_cast<double>(key.score),
                                               std::fabs(sums.max) + kReachesInScore * reach);
  };
  const bool dominant = static_cast<double>(top.weight) > kDominantAbove;
  sums.shift = dominant ? score_error(top) : 0;
  std::vector<double> highs, errors;
  for (const KeyOf<N>& key : keys)
    highs.push_back(Formula::High(key.log_p, dominant && &key == &top ? 0 : score_error(key) + sums.shift));
  const double underflow =
      Formula::Underflow(c, sums.shift) + (c.Has(kFp8Weights) ? Formula::Fp8Underflow(std::ranges::max(highs)) : 0);
  double heavy_keys = 0;
  for (const KeyOf<N>& key : keys) {
    const double p = static_cast<double>(key.weight), high = highs[errors.size()];
    const double unrounded = Formula::Unrounded(p, high, sums.keys, std::fabs(sums.max) + reach);
    errors.push_back(Formula::WeightError(c, unrounded, high, underflow));
    sums.unrounded += unrounded;
    sums.moved += errors.back();
    if (c.Has(kDequant)) errors.back() += Formula::ValueError(c, p, errors.back());
    heavy_keys += Formula::Heavy(c, high);
  }
  if (c.Has(kLowSums)) {
    const Formula::SumGrowth growth = Formula::Growth(c, sums.keys, heavy_keys);
    for (size_t j = 0; j < keys.size(); ++j) errors[j] += Formula::SumError(c, highs[j], growth);
  }
  return errors;
}

template <typename N>
double RowIn(const Attention& attention, const Arithmetic& arithmetic, HeadFacts head, Expected& expected,
             size_t index) {
  ExpectedRow& row = expected.rows[index];
  double *out = expected[kOut].Exact(index), *budget = expected[kOut].Budget(index);
  const std::vector<VisibleKey> visible = InspectRow(attention, head.tame, row);
  if (!row.live) return 0;
  std::vector<KeyOf<N>> keys = Score<N>(attention, arithmetic.scoring, row, visible);
  const KeyOf<N>& top = TopOf(keys);
  const double lse = *expected[kLse].Exact(index) = Softmax(keys, top.score);

  RowSums sums{.keys = static_cast<double>(keys.size()), .max = static_cast<double>(top.score), .lse = lse};
  std::tie(row.max, row.keys) = std::tie(sums.max, sums.keys);
  const std::vector<double> errors =
      WeightErrors(arithmetic, keys, top, AlibiReach(attention, row.batch, row.head), sums);
  const int64_t kv_head = attention.KvHead(row.head);
  std::vector<N> answer(attention.v_dim());
  std::vector<double> spread(attention.v_dim()), values(attention.v_dim());
  double max_score = 0;
  for (size_t j = 0; j < keys.size(); ++j) {
    if (keys[j].index == kSink) continue;
    max_score = std::max(max_score, std::fabs(keys[j].dot));
    ReadRow(attention.v, attention.v_scales, row.batch, kv_head, keys[j].index, values.data());
    const bool has_weight = keys[j].weight != 0;
    for (int64_t d = 0; d < attention.v_dim(); ++d) {
      const double v = values[d];
      if (v != 0 && has_weight) answer[d] += keys[j].weight * v;
      spread[d] += errors[j] * std::fabs(v);
      sums.walk += (errors[j] * v) * (errors[j] * v);
    }
  }

  const RowBudget row_budget(arithmetic, sums);
  row.decided = row_budget.decided();
  *expected[kLse].Budget(index) = row_budget.Lse();
  for (int64_t d = 0; d < attention.v_dim(); ++d) {
    out[d] = static_cast<double>(answer[d]);
    budget[d] = row_budget.Out(out[d], spread[d]);
  }
  if (head.row_budgets)
    row.row_budget = row_budget.Length(LengthOf(out, attention.v_dim()), static_cast<double>(attention.v_dim()));
  return max_score;
}

}  // namespace

double ExactRow(const Attention& attention, const Arithmetic& arithmetic, HeadFacts head, Expected& expected,
                size_t index, Mantissa bits) {
  return (bits == Mantissa::k113 ? RowIn<Exact> : RowIn<long double>)(attention, arithmetic, head, expected, index);
}

}  // namespace attnfuzz
