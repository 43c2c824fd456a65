// The scores and weights of one row in 113 bits, for both passes of the multiprecision oracle.
#pragma once

#include <boost/multiprecision/cpp_bin_float.hpp>
#include <vector>

#include "oracles/budget.h"
#include "oracles/rows.h"

namespace attnfuzz::exact {

using Exact = boost::multiprecision::cpp_bin_float_quad;

// A weight below e^-1000, times any tame value, is far below the smallest double.
inline constexpr double kLeastLogWeight = -1000;

struct ExactMath {
  using Number = Exact;
  static Exact Of(double x) { return x; }
  static Exact Abs(const Exact& x) { return abs(x); }
  static Exact Exp(const Exact& x) { return x > kLeastLogWeight ? exp(x) : 0; }
  static Exact IfAbove(const Exact& x, const Exact& y, const Exact& yes, const Exact& no) { return x > y ? yes : no; }
};

inline constexpr int64_t kSink = -1;  // In place of an index. It is one more key, whose k and v are zero.

struct Key {
  int64_t index = 0;
  Exact score, weight;
  double dot = 0, size = 0, inputs = 0;  // As ScoreRule takes them.
  double log_p = 0;
};

// The given keys, and then the row's sink if it has one. They have no weights yet.
std::vector<Key> Score(const Attention& a, const Scoring& scoring, const ExpectedRow& row,
                       const std::vector<VisibleKey>& visible);

const Key& TopOf(const std::vector<Key>& keys);

// Sets the keys' weights and returns the LSE.
double Softmax(std::vector<Key>& keys, const Exact& max);

}  // namespace attnfuzz::exact
