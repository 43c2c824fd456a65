// The scores and weights of one row in 113 bits, for both passes of the multiprecision oracle.
#pragma once

#include <algorithm>
#include <boost/multiprecision/cpp_bin_float.hpp>
#include <vector>

#include "oracles/budget.h"
#include "oracles/rows.h"

namespace attnfuzz::exact {

using Exact = boost::multiprecision::cpp_bin_float_quad;

// A weight below e^-1000, times any tame value, is far below the smallest double.
inline constexpr double kLeastLogWeight = -1000;

using std::abs, std::exp, std::log;

template <typename N>
struct MathOf {
  using Number = N;
  static N Of(double x) { return x; }
  static N Abs(const N& x) { return abs(x); }
  static N Exp(const N& x) { return x > kLeastLogWeight ? exp(x) : 0; }
  static N IfAbove(const N& x, const N& y, const N& yes, const N& no) { return x > y ? yes : no; }
};
using ExactMath = MathOf<Exact>;

inline constexpr int64_t kSink = -1;  // In place of an index. It is one more key, whose k and v are zero.

// N is Exact or long double.
template <typename N>
struct KeyOf {
  int64_t index = 0;
  N score = 0, weight = 0;
  double dot = 0, size = 0, inputs = 0;  // As ScoreRule takes them.
  double log_p = 0;
};
using Key = KeyOf<Exact>;

// The given keys, and then the row's sink if it has one. They have no weights yet.
template <typename N = Exact>
std::vector<KeyOf<N>> Score(const Attention& a, const Scoring& scoring, const ExpectedRow& row,
                            const std::vector<VisibleKey>& visible);

template <typename N>
const KeyOf<N>& TopOf(const std::vector<KeyOf<N>>& keys) {
  return *std::ranges::max_element(keys, std::less(), &KeyOf<N>::score);
}

// Sets the keys' weights and returns the LSE.
template <typename N>
double Softmax(std::vector<KeyOf<N>>& keys, const N& max);

}  // namespace attnfuzz::exact
