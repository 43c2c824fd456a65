#include "oracles/rounding.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "oracles/compare.h"
#include "oracles/gradients/rounding_kernel.h"
#include "oracles/gradients/verdict.h"
#include "oracles/sample.h"

namespace attnfuzz {
namespace {

constexpr int kTrials = 12;
constexpr size_t kMaxRows = 16;
constexpr double kMaxWork = 2e6;  // Elements of K and V that the rows read, once there is one row.
// An error is alike if it lies between the least of the trials over the first factor, and their most times the second.
// The failed rows are the worst of many, and kernels round in more ways than the trials do.
constexpr double kBelow = 8, kAbove = 3;

// The errors of some rows, each as a multiple of its budget.
struct Errors {
  void AddOut(const std::vector<double>& got, const double* want, const double* budget) {
    for (size_t d = 0; d < got.size(); ++d) {
      const double error = (got[d] - want[d]) / budget[d];
      squares += error * error;
      gain += want[d] < 0 ? -error : error;
    }
  }

  double squares = 0;
  double gain = 0;  // Away from zero. Most roundings scatter, and have little of it.
  double lse_squares = 0;
};

// The worst row, and others spread evenly.
std::vector<size_t> ChooseRows(const Attention& a, const Expected& expected, const Judgement& judgement) {
  const double work = static_cast<double>(a.k.shape[2] * (a.head_dim() + a.v_dim() + 1));
  const std::vector<size_t>& failed = judgement.failed_rows;
  const size_t count = std::min({failed.size(), kMaxRows, static_cast<size_t>(kMaxWork / std::max(work, 1.0)) + 1});
  std::vector<size_t> rows;
  if (judgement.worst && judgement.worst->row < expected.rows.size()) rows.push_back(judgement.worst->row);
  for (size_t n = 1; n < count; ++n) rows.push_back(failed[n * failed.size() / count]);
  std::erase_if(rows, [&](size_t row) { return !expected.rows[row].decided; });
  return rows;
}

ErrorSize Compare(const Errors& seen, const std::array<Errors, kTrials>& trials, double Errors::* squares) {
  if (seen.*squares == 0) return ErrorSize::kAlike;
  const auto [least, most] = std::ranges::minmax(trials, {}, squares);
  if (!(seen.*squares <= kAbove * kAbove * (most.*squares))) return ErrorSize::kLarger;
  return kBelow * kBelow * (seen.*squares) < least.*squares ? ErrorSize::kSmaller : ErrorSize::kAlike;
}

ErrorSize SizeOf(const Errors& seen, const std::array<Errors, kTrials>& trials) {
  const auto gain_of = [](const Errors& errors) { return std::fabs(errors.gain); };
  const ErrorSize out = Compare(seen, trials, &Errors::squares), lse = Compare(seen, trials, &Errors::lse_squares);
  const bool gains = gain_of(seen) > 2 * kAbove * gain_of(std::ranges::max(trials, {}, gain_of));
  if (gains || out == ErrorSize::kLarger || lse == ErrorSize::kLarger) return ErrorSize::kLarger;
  return out == ErrorSize::kSmaller || lse == ErrorSize::kSmaller ? ErrorSize::kSmaller : ErrorSize::kAlike;
}

// The row of the worst element of a gradient, and other failed ones spread evenly.
std::vector<GradientElement> ChooseGradientRows(const Attention& a, const ExpectedGradient& expected, const Tensor& got,
                                                const Worst& worst) {
  const Output& output = kOutputs[worst.output];
  std::vector<GradientElement> failed, rows = {{output.id, worst.index}};
  ForEachGradientRow(a, output, [&](int64_t b, int64_t h, int64_t token) {
    for (int64_t d = 0; d < a.Width(output); ++d)
      if (GradientRatio(expected, got, {b, h, token, d}) > 1) return failed.push_back({output.id, {b, h, token, d}});
  });
  const double work = AuditWork(a, rows[0]) / kExactSlowdown;
  const size_t count = std::min({failed.size(), kMaxRows, static_cast<size_t>(kMaxWork / work) + 1});
  for (size_t n = 1; n < count; ++n) rows.push_back(failed[n * failed.size() / count]);
  return rows;
}

ErrorSize CompareGradient(const Attention& a, const Expected& expected, const Tensor& got, const Worst& worst,
                          Allowances allow) {
  const ExpectedGradient& gradient = expected.gradients[worst.output];
  Errors seen;
  std::array<Errors, kTrials> trials;
  for (const GradientElement& row : ChooseGradientRows(a, gradient, got, worst)) {
    const auto add = [&](Errors& errors, const auto& value) {
      const auto [b, h, token, channel] = row.index;
      for (int64_t d = 0; d < got.shape[3]; ++d) {
        const double budget = gradient.budget.Get(b, h, token, d), want = gradient.exact.Get(b, h, token, d);
        if (budget < kInfinity) errors.AddOut({value(d)}, &want, &budget);
      }
    };
    add(seen, [&](int64_t d) { return got.Get(row.index[0], row.index[1], row.index[2], d); });
    const std::vector<GradientTerm> terms = TermsOf(a, expected, row);
    for (int trial = 0; trial < kTrials; ++trial) {
      const std::vector<double> rounded = RoundingBackward(a, allow, trial).Sum(expected, row.output, terms);
      add(trials[trial], [&](int64_t d) { return rounded[d]; });
    }
  }
  return SizeOf(seen, trials);
}

}  // namespace

double RoundingWork(const Attention& attention) {
  constexpr double kSlowdown = 40;  // Of scalar code that rounds.
  return kTrials * kSlowdown * static_cast<double>(attention.k.shape[2]) * KeyWork(attention);
}

ErrorSize CompareWithRounding(const Attention& attention, const Expected& expected, const Outputs& output,
                              const Judgement& judgement, const OutputAllowances& allowances) {
  const OutputId failed = judgement.worst ? judgement.worst->output : kOut;
  const Allowances allow = allowances[failed];
  if (IsGradient(failed)) return CompareGradient(attention, expected, output[failed], *judgement.worst, allow);
  Errors seen;
  std::array<Errors, kTrials> trials;
  std::vector<RoundingKernel> kernels;
  for (int trial = 0; trial < kTrials; ++trial) kernels.emplace_back(attention, allow, trial);

  std::vector<double> got(expected[kOut].width), rounded;
  for (const size_t index : ChooseRows(attention, expected, judgement)) {
    const ExpectedRow& row = expected.rows[index];
    const double *want = expected[kOut].Exact(index), *budget = expected[kOut].Budget(index);
    const double want_lse = expected[kLse].exact[index], lse_budget = expected[kLse].budget[index];
    for (int64_t d = 0; d < expected[kOut].width; ++d) got[d] = output[kOut].Get(row.batch, row.head, row.query, d);
    const RowErrors errors = CompareRow(got.data(), want, budget, expected[kOut].width, PrecisionOf(attention.dtype()));
    const double lse_error = output[kLse] ? output[kLse].Get(row.batch, row.head, row.query) - want_lse : 0;
    // Only what failed needs explaining.
    const bool out_fails = errors.ratio > 1 || std::sqrt(errors.squares) > row.row_budget;
    const bool lse_fails = std::fabs(lse_error) > lse_budget;

    const RowInputs inputs(attention, row);
    for (int trial = 0; trial < kTrials; ++trial) {
      const double lse = kernels[trial].Attend(inputs, rounded);
      if (out_fails) trials[trial].AddOut(rounded, want, budget);
      if (lse_fails) trials[trial].lse_squares += std::pow((lse - want_lse) / lse_budget, 2);
    }
    if (out_fails) seen.AddOut(got, want, budget);
    if (lse_fails) seen.lse_squares += std::pow(lse_error / lse_budget, 2);
  }

  return SizeOf(seen, trials);
}

}  // namespace attnfuzz
