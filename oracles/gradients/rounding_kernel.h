// The backward pass of the model in oracles/rounding_kernel.h.
#pragma once

#include "oracles/gradients/gradients.h"
#include "oracles/rounding_kernel.h"

namespace attnfuzz {

class RoundingBackward : RoundingKernel {
 public:
  using RoundingKernel::RoundingKernel;

  // One row of a gradient, from its terms. The output and the LSE that it saved are those of `expected`, rounded.
  std::vector<double> Sum(const Expected& expected, OutputId output, const std::vector<GradientTerm>& terms) {
    const Grid store = TypeGrid(), round_sum = TypeGrid(), operand = OperandGrid();
    const size_t split = Has(kSplit) ? (terms.size() + 3) / 4 : terms.size();
    std::vector<double> total(a_.Width(kOutputs[output])), part(total.size()), dout(a_.v_dim());
    const Random grids = random_;
    for (size_t n = 0; n < terms.size(); ++n) {
      random_ = grids;  // Every term is rounded on the same ones.
      const auto& [index, key, bias] = terms[n];
      const ExpectedRow& row = expected.rows[index];
      const RowInputs inputs(a_, row,
                             output == kDsinks ? std::vector<VisibleKey>() : std::vector{VisibleKey{key, bias}});
      ReadRow(a_.dout, {}, row.batch, row.head, row.query, dout.data());
      const double lse = *expected[kLse].Exact(index), score = output == kDsinks ? bias : Scores(inputs)[0];
      const double p = std::exp(score - (Has(kLowLse) ? store(lse) : lse));
      double weight = p;
      if (output != kDv) weight *= Dp(dout, inputs) - Delta(dout, expected[kOut].Exact(index));
      if (output == kDq || output == kDk) weight *= DotFactor(inputs, bias);
      const std::vector<double> one = {1};
      const std::vector<double>& input = output == kDq   ? inputs.k
                                         : output == kDk ? inputs.q
                                         : output == kDv ? dout
                                                         : one;
      for (size_t d = 0; d < part.size() && weight != 0; ++d)
        part[d] += operand(weight) * (tf32_ ? operand(input[d]) : input[d]);

      const bool last = n + 1 == terms.size(), ends_part = last || (n + 1) % split == 0;
      if (Has(kLowSums) && (last || (n + 1) % SumTile() == 0)) std::ranges::transform(part, part.begin(), round_sum);
      for (size_t d = 0; ends_part && d < part.size(); ++d) total[d] += store(std::exchange(part[d], 0));
    }
    return total;
  }

 private:
  double Dp(const std::vector<double>& dout, const RowInputs& inputs) {
    const Grid operand = OperandGrid(), product = TypeGrid();
    double dp = 0;
    for (size_t d = 0; d < inputs.v.size(); ++d)
      dp += tf32_ ? operand(dout[d]) * operand(inputs.v[d]) : dout[d] * inputs.v[d];
    return Has(kLowScores) ? product(dp) : dp;
  }

  double Delta(const std::vector<double>& dout, const double* out) {
    const Grid stored = OperandGrid();
    double delta = 0;
    for (size_t d = 0; d < dout.size(); ++d) delta += dout[d] * stored(out[d]);
    return delta;
  }

  // From the gradient of a score to that of q.k.
  double DotFactor(const RowInputs& inputs, double bias) const {
    if (a_.options.softcap == 0) return a_.Scale();
    const double dot = a_.Scale() * std::inner_product(inputs.q.begin(), inputs.q.end(), inputs.k.begin(), 0.0);
    return a_.Scale() * (1 - std::pow(std::tanh((dot + (a_.caps_bias ? bias : 0)) / a_.options.softcap), 2));
  }
};

}  // namespace attnfuzz
