#include "oracles/gradients/verdict.h"

#include <algorithm>
#include <cmath>

#include "oracles/rows.h"
#include "oracles/tally.h"

namespace attnfuzz {
namespace {

// Of several that fail, the first is named. Each depends on all that those before it do.
constexpr OutputId kBlameOrder[] = {kDv, kDq, kDk, kDsinks};

// An answer this far within its budget is as good as zero, as dQ is where a row has one key.
constexpr double kZeroShare = 1e-3;

class GradientReferee {
 public:
  GradientReferee(const Attention& attention, const Expected& expected, const Output& output, const Tensor& got,
                  bool track_only)
      : attention_(attention),
        expected_(expected.gradients[output.id]),
        output_(output),
        got_(got),
        track_only_(track_only),
        no_row_(expected.rows.size()),
        exact_(attention.Width(output)),
        budget_(exact_.size()) {
    tally_.got.resize(exact_.size());
    ForEachGradientRow(attention, output, [&](int64_t b, int64_t h, int64_t token) { JudgeRow(b, h, token); });
  }

  // Padding gets no gradient from a kernel that gives it zeros.
  void JudgePaddedRows() {
    for (int64_t n = 0; output_.has_channels && n < got_.shape[0] * got_.shape[1]; ++n) {
      const int64_t b = n / got_.shape[1], h = n % got_.shape[1];
      for (int64_t token = attention_.Length(output_, b); token < got_.shape[2] && verdict == Verdict::kPass; ++token) {
        for (int64_t d = 0; d < got_.shape[3] && verdict == Verdict::kPass; ++d) {
          if (got_.Get(b, h, token, d) == 0) continue;
          Fail(Verdict::kEmptyRow, b, h, token, d);
          worst->padded = true;
        }
      }
    }
  }

  OutputFigures Summary() const {
    OutputFigures figures = tally_.Summary();
    if (verdict == Verdict::kNonfinite) figures.ratio = kInfinity;
    return figures;
  }
  bool IsSharp() const { return tally_.total.sharp; }
  bool IsBlunt() const { return !IsSharp() && !is_zero_; }

  Verdict verdict = Verdict::kPass;
  std::optional<Worst> worst;
  RelativeError error;

 private:
  void JudgeRow(int64_t b, int64_t h, int64_t token) {
    const int64_t width = std::ssize(exact_);
    double* got = tally_.got.data();
    const auto* exact = reinterpret_cast<const double*>(expected_.exact.At(b, h, token));
    ReadElements(got_.dtype, got_.At(b, h, token), got_.strides[3], width, got);
    ReadElements(DType::kF32, expected_.budget.At(b, h, token), 1, width, budget_.data());
    int64_t asked = width;
    if (!AllFinite(budget_.data(), width)) {
      asked = 0;
      for (int64_t d = 0; d < width; ++d) {
        is_zero_ &= budget_[d] < kInfinity || exact[d] == 0;
        if (budget_[d] == kInfinity) continue;
        std::tie(got[asked], exact_[asked], budget_[asked]) = std::tuple(got[d], exact[d], budget_[d]);
        ++asked;
      }
      exact = exact_.data();
    }
    if (!AllFinite(got, asked)) {
      if (verdict != Verdict::kNonfinite) Fail(Verdict::kNonfinite, b, h, token, WorstChannel(b, h, token));
      return;
    }
    const RowErrors errors = CompareRow(got, exact, budget_.data(), asked, PrecisionOf(attention_.dtype()));
    const bool is_worst = asked > 0 && (!worst || errors.ratio > tally_.total.ratio);
    tally_.Add(errors, asked);
    for (int64_t d = 0; is_zero_ && d < asked; ++d) is_zero_ = std::fabs(exact[d]) <= kZeroShare * budget_[d];
    if (verdict == Verdict::kNonfinite) return;
    if (is_worst) worst = Element(b, h, token, WorstChannel(b, h, token));
    if (errors.ratio <= 1 || track_only_) return;
    verdict = Verdict::kOverBudget;
    double excess = 0;
    for (int64_t d = 0; d < asked; ++d) excess += std::pow(std::max(std::fabs(got[d] - exact[d]) - budget_[d], 0.0), 2);
    const double length = std::max(LengthOf(exact, asked), LengthOf(got, asked));
    error.Raise({std::sqrt(errors.squares) / length, std::sqrt(excess) / length});
  }

  int64_t WorstChannel(int64_t b, int64_t h, int64_t token) const {
    std::pair<double, int64_t> highest(-1, 0);
    for (int64_t d = 0; d < std::ssize(exact_); ++d)
      if (const double ratio = GradientRatio(expected_, got_, {b, h, token, d}); ratio > highest.first)
        highest = {ratio, d};
    return highest.second;
  }

  Worst Element(int64_t b, int64_t h, int64_t token, int64_t d) const {
    return {no_row_,
            output_.id,
            {b, h, token, d},
            got_.Get(b, h, token, d),
            expected_.exact.Get(b, h, token, d),
            expected_.budget.Get(b, h, token, d)};
  }

  void Fail(Verdict kind, int64_t b, int64_t h, int64_t token, int64_t d) {
    verdict = kind;
    worst = Element(b, h, token, d);
    error = kWhollyWrong;
  }

  const Attention& attention_;
  const ExpectedGradient& expected_;
  const Output& output_;
  const Tensor& got_;
  const bool track_only_;
  const size_t no_row_;
  std::vector<double> exact_, budget_;  // Of the elements of one row that have a budget.
  Tally tally_;
  bool is_zero_ = true;
};

}  // namespace

double GradientRatio(const ExpectedGradient& expected, const Tensor& got, const std::array<int64_t, 4>& index) {
  const auto [b, h, token, d] = index;
  const double budget = expected.budget.Get(b, h, token, d);
  const double ratio = std::fabs(got.Get(b, h, token, d) - expected.exact.Get(b, h, token, d)) / budget;
  return budget == kInfinity ? -1 : std::isnan(ratio) ? kInfinity : ratio;
}

void JudgeGradients(const Attention& attention, const Expected& expected, const Outputs& outputs, EmptyRows padded_rows,
                    bool track_only, Judgement& judgement) {
  const bool decides = !IsFailure(judgement.verdict);
  bool given = false, sharp = false, blunt = false;
  for (const OutputId id : kBlameOrder) {
    if (!outputs[id]) continue;
    GradientReferee referee(attention, expected, kOutputs[id], outputs[id], track_only);
    if (padded_rows == EmptyRows::kZero) referee.JudgePaddedRows();
    const double ratio = (judgement.figures[id] = referee.Summary()).ratio;
    if (!decides) continue;
    given = true;
    sharp |= referee.IsSharp();
    blunt |= referee.IsBlunt() && id != kDsinks;  // Its terms mostly cancel.
    const bool fails = IsFailure(referee.verdict);
    if (judgement.failed.none() && (fails || ratio > judgement.figures.ratio)) {
      judgement.worst = referee.worst;
      judgement.figures.ratio = std::fmax(ratio, judgement.figures.ratio);
      if (fails) judgement.verdict = referee.verdict;
    }
    judgement.failed[id] = fails;
    judgement.error.Raise(referee.error);
  }
  if (given && judgement.failed.none()) judgement.verdict = sharp && !blunt ? Verdict::kPass : Verdict::kUndecided;
}

}  // namespace attnfuzz
