#include "oracles/exact.h"

#include <algorithm>
#include <boost/multiprecision/cpp_bin_float.hpp>
#include <cmath>
#include <vector>

#include "oracles/compare.h"

namespace attnfuzz {
namespace {

using Exact = boost::multiprecision::cpp_bin_float_quad;

// A weight below e^-1000, times any tame value, is far below the smallest double.
constexpr double kLeastLogWeight = -1000;

struct ExactMath {
  using Number = Exact;
  static Exact Of(double x) { return x; }
  static Exact Abs(const Exact& x) { return abs(x); }
  static Exact Exp(const Exact& x) { return x > kLeastLogWeight ? exp(x) : 0; }
  static Exact IfAbove(const Exact& x, const Exact& y, const Exact& yes, const Exact& no) { return x > y ? yes : no; }
};

constexpr int64_t kSink = -1;  // In place of an index. It is one more key, whose k and v are zero.

struct Key {
  int64_t index = 0;
  Exact score, weight;
  double dot = 0, size = 0, inputs = 0;  // As ScoreRule takes them.
  double log_p = 0;
};

std::vector<Key> Score(const Attention& a, const Scoring& scoring, const ExpectedRow& row,
                       const std::vector<VisibleKey>& visible) {
  std::vector<double> q(a.head_dim()), k(a.head_dim());
  ReadRow(a.q, a.q_scales, row.batch, row.head, row.query, q.data());
  double query_sum = 0, query_peak = 0;
  for (const double value : q) {
    query_sum += std::fabs(value);
    query_peak = std::max(query_peak, std::fabs(value));
  }
  const Exact scale = a.Scale();
  std::vector<Key> keys;
  keys.reserve(visible.size());
  for (const auto& [index, bias] : visible) {
    Key key{.index = index, .inputs = scoring.QueryError(query_sum)};
    ReadRow(a.k, a.k_scales, row.batch, a.KvHead(row.head), index, k.data());
    Exact dot = 0;
    for (int64_t d = 0; d < a.head_dim(); ++d) {
      const double product = q[d] * k[d];  // Exact unless there are scales: neither factor has more than 24 bits.
      if (product != 0) dot += product;
      if (const double rest = a.k_scales ? std::fma(q[d], k[d], -product) : 0; rest != 0) dot += rest;
      key.size += std::fabs(product * a.Scale());
      key.inputs += scoring.KeyError(query_peak) * std::fabs(k[d]);
    }
    dot *= scale;
    Exact added = bias;
    plain::ScoreRule<ExactMath>::MoveBias(scoring, dot, added);
    key.dot = static_cast<double>(dot);
    key.score = plain::ScoreRule<ExactMath>::Score(scoring, dot, added);
    keys.push_back(key);
  }
  if (const double sink = a.Sink(row.head); sink > -kInfinity)
    keys.push_back({.index = kSink, .score = sink, .inputs = scoring.QueryError(query_sum)});
  return keys;
}

// Sets the keys' weights and returns the LSE.
double Softmax(std::vector<Key>& keys, const Exact& max) {
  Exact sum = 0;
  for (Key& key : keys) {
    key.weight = ExactMath::Exp(key.score - max);
    sum += key.weight;
  }
  const Exact log_sum = log(sum);
  for (Key& key : keys) {
    key.weight /= sum;
    key.log_p = static_cast<double>(key.score - max - log_sum);
  }
  return static_cast<double>(max + log_sum);
}

// Each weight's error. Completes `sums`.
std::vector<double> WeightErrors(const Arithmetic& c, const std::vector<Key>& keys, const Key& top, double reach,
                                 RowSums& sums) {
  using Formula = plain::KeyBudget<ScalarMath>;
  const auto score_error = [&](const Key& key) {
    return plain::ScoreRule<ScalarMath>::Error(c.scoring, key.dot, key.size, key.inputs, static_cast<double>(key.score),
                                               std::fabs(sums.max) + kReachesInScore * reach);
  };
  const bool dominant = static_cast<double>(top.weight) > kDominantAbove;
  sums.shift = dominant ? score_error(top) : 0;
  std::vector<double> highs, errors;
  for (const Key& key : keys)
    highs.push_back(Formula::High(key.log_p, dominant && &key == &top ? 0 : score_error(key) + sums.shift));
  const double underflow =
      Formula::Underflow(c, sums.shift) + (c.Has(kFp8Weights) ? Formula::Fp8Underflow(std::ranges::max(highs)) : 0);
  double heavy_keys = 0;
  for (const Key& key : keys) {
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

}  // namespace

double ExactRow(const Attention& attention, const Arithmetic& arithmetic, HeadFacts head, Expected& expected,
                size_t index) {
  ExpectedRow& row = expected.rows[index];
  double *out = expected[kOut].Exact(index), *budget = expected[kOut].Budget(index);
  const std::vector<VisibleKey> visible = InspectRow(attention, head.tame, row);
  if (!row.live) return 0;
  std::vector<Key> keys = Score(attention, arithmetic.scoring, row, visible);
  const Key& top =
      *std::max_element(keys.begin(), keys.end(), [](const Key& x, const Key& y) { return x.score < y.score; });
  const double lse = *expected[kLse].Exact(index) = Softmax(keys, top.score);

  RowSums sums{.keys = static_cast<double>(keys.size()), .max = static_cast<double>(top.score), .lse = lse};
  const std::vector<double> errors =
      WeightErrors(arithmetic, keys, top, AlibiReach(attention, row.batch, row.head), sums);
  const int64_t kv_head = attention.KvHead(row.head);
  std::vector<Exact> answer(attention.v_dim());
  std::vector<double> spread(attention.v_dim()), values(attention.v_dim());
  double max_score = 0;
  for (size_t j = 0; j < keys.size(); ++j) {
    if (keys[j].index == kSink) continue;
    max_score = std::max(max_score, std::fabs(keys[j].dot));
    ReadRow(attention.v, attention.v_scales, row.batch, kv_head, keys[j].index, values.data());
    for (int64_t d = 0; d < attention.v_dim(); ++d) {
      const double v = values[d];
      if (v != 0 && !keys[j].weight.is_zero()) answer[d] += keys[j].weight * v;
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

}  // namespace attnfuzz
