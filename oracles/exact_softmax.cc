#include "oracles/exact_softmax.h"

#include <algorithm>
#include <cmath>

namespace attnfuzz::exact {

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

const Key& TopOf(const std::vector<Key>& keys) {
  return *std::max_element(keys.begin(), keys.end(), [](const Key& x, const Key& y) { return x.score < y.score; });
}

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

}  // namespace attnfuzz::exact
