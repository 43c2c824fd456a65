// A sink as one more key of a row, whose k and v are zero, for an oracle that has summed the other keys without it.
#pragma once

#include <cmath>

#include "oracles/budget.h"

namespace attnfuzz {

class SinkTerms {
 public:
  // `query_error` is Scoring::QueryError. `max` and `log_sum` are the row's, with the sink.
  SinkTerms(const Arithmetic& c, double sink, double query_error, double reach, double max, double log_sum)
      : log_p_(sink - max - log_sum),
        merged_(std::fabs(max) + reach),
        error_(plain::ScoreRule<ScalarMath>::Error(c.scoring, 0, 0, query_error, sink,
                                                   std::fabs(max) + kReachesInScore * reach)),
        dominant_(sink == max && std::exp(-log_sum) > kDominantAbove) {}

  // What it gives the row's `shift`.
  double Shift() const { return dominant_ ? error_ : 0; }

  double High(double shift) const { return Formula::High(log_p_, dominant_ ? 0 : error_ + shift); }

  // Adds to `unrounded` and `moved`. The rest of `sums` must be complete.
  void AddTo(const Arithmetic& c, double underflow, RowSums& sums) const {
    const double high = High(sums.shift), unrounded = Formula::Unrounded(std::exp(log_p_), high, sums.keys, merged_);
    sums.unrounded += unrounded;
    sums.moved += Formula::WeightError(c, unrounded, high, underflow);
  }

 private:
  using Formula = plain::KeyBudget<ScalarMath>;

  double log_p_, merged_, error_;
  bool dominant_;
};

}  // namespace attnfuzz
