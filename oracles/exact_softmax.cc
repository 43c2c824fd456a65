#include "oracles/exact_softmax.h"

#include <algorithm>
#include <cmath>

namespace attnfuzz::exact {

template <typename N>
std::vector<KeyOf<N>> Score(const Attention& a, const Scoring& scoring, const ExpectedRow& row,
                            const std::vector<VisibleKey>& visible) {
  std::vector<double> q(a.head_dim()), k(a.head_dim());
  ReadRow(a.q, a.q_scales, row.batch, row.head, row.query, q.data());
  double query_sum = 0, query_peak = 0;
  for (const double value : q) {
    query_sum += std::fabs(value);
    query_peak = std::max(query_peak, std::fabs(value));
  }
  const double plain_scale = a.Scale(), key_error = scoring.KeyError(query_peak);
  const N scale = plain_scale;
  std::vector<KeyOf<N>> keys;
  keys.reserve(visible.size());
  for (const auto& [index, bias] : visible) {
    KeyOf<N> key{.index = index, .inputs = scoring.QueryError(query_sum)};
    ReadRow(a.k, a.k_scales, row.batch, a.KvHead(row.head), index, k.data());
    N dot = 0;
    for (int64_t d = 0; d < a.head_dim(); ++d) {
      const double product = q[d] * k[d];  // Exact unless there are scales: neither factor has more than 24 bits.
      if (product != 0) dot += product;
      if (const double rest = a.k_scales ? std::fma(q[d], k[d], -product) : 0; rest != 0) dot += rest;
      key.size += std::fabs(product * plain_scale);
      key.inputs += key_error * std::fabs(k[d]);
    }
    dot *= scale;
    N added = bias;
    plain::ScoreRule<MathOf<N>>::MoveBias(scoring, dot, added);
    key.dot = static_cast<double>(dot);
    key.score = plain::ScoreRule<MathOf<N>>::Score(scoring, dot, added);
    keys.push_back(key);
  }
  if (const double sink = a.Sink(row.head); sink > -kInfinity)
    keys.push_back({.index = kSink, .score = sink, .inputs = scoring.QueryError(query_sum)});
  return keys;
}

template <typename N>
double Softmax(std::vector<KeyOf<N>>& keys, const N& max) {
  N sum = 0;
  for (KeyOf<N>& key : keys) {
    key.weight = MathOf<N>::Exp(key.score - max);
    sum += key.weight;
  }
  const N log_sum = log(sum);
  for (KeyOf<N>& key : keys) {
    key.weight /= sum;
    key.log_p = static_cast<double>(key.score - max - log_sum);
  }
  return static_cast<double>(max + log_sum);
}

template std::vector<Key> Score(const Attention&, const Scoring&, const ExpectedRow&, const std::vector<VisibleKey>&);
template std::vector<KeyOf<long double>> Score(const Attention&, const Scoring&, const ExpectedRow&,
                                               const std::vector<VisibleKey>&);
template double Softmax(std::vector<Key>&, const Exact&);
template double Softmax(std::vector<KeyOf<long double>>&, const long double&);

}  // namespace attnfuzz::exact
