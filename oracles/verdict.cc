#include "oracles/verdict.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/errors.h"
#include "oracles/compare.h"
#include "oracles/rows.h"

namespace attnfuzz {
namespace {

constexpr std::array<std::string_view, kVerdictCount> kVerdictNames = {
    "pass",   "undecided",        "refused", "nonfinite", "over-budget", "empty-row", "nan-hidden",
    "memory", "accepted-invalid", "crash",   "hang",      "error",       "inaccurate"};

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// The scale of `rms` and `bias` is at least this share of the type's spacing. Rounding ordinary numbers costs 0.29 of
// it, so the floor acts only where the answers happen to be nearly representable.
constexpr double kLeastRounding = 0.25;

constexpr RelativeError kWhollyWrong = {RelativeError::kWhole, RelativeError::kWhole};

class Referee {
 public:
  Referee(const Attention& attention, const Expected& expected, const Output& output, EmptyRows empty_rows)
      : attention_(attention),
        expected_(expected),
        output_(output),
        empty_rows_(empty_rows),
        precision_(PrecisionOf(attention.dtype())),
        got_(expected.v_dim) {}

  void JudgeRow(size_t index) {
    const ExpectedRow& row = expected_.rows[index];
    Read(row);
    if (row.live && CheckFinite(index, row)) {
      if (row.decided && !CheckBudget(index)) Fail(index, ErrorOf(index));
    } else if (row.live || (row.empty && !CheckEmpty(index)) || (row.nan && !CheckNan(index))) {
      Fail(index, kWhollyWrong);
    }
  }

  // Stops at the first row that fails, since classing a row costs as much as reading all its keys' biases.
  void JudgeRowsOutsideSample() {
    auto sample = expected_.rows.begin();
    for (int64_t b = 0; b < attention_.batch(); ++b) {
      for (int64_t h = 0; h < attention_.q_heads(); ++h) {
        std::optional<bool> tame_head;
        for (int64_t i = 0; i < attention_.QLen(b) && !nonfinite_; ++i) {
          if (sample != expected_.rows.end() && sample->batch == b && sample->head == h && sample->query == i) {
            ++sample;
            continue;
          }
          ExpectedRow row{.batch = b, .head = h, .query = i};
          Read(row);
          if (AllFinite(got_.data(), expected_.v_dim)) continue;
          if (!tame_head) tame_head = IsTameHead(attention_, b, attention_.KvHead(h));
          if (!*tame_head || !InspectQuery(attention_, row).tame) continue;
          InspectRow(attention_, true, row);
          if (row.live) CheckFinite(expected_.rows.size(), row);
        }
      }
    }
  }

  Judgement Finish() && {
    SetFigures();
    const auto conclude = [&](Verdict verdict, const std::optional<Worst>& worst) {
      judgement_.verdict = verdict;
      judgement_.worst = worst;
      return std::move(judgement_);
    };
    if (nonfinite_) judgement_.error = kWhollyWrong;
    if (nonfinite_) return conclude(Verdict::kNonfinite, nonfinite_);
    if (total_.ratio > 1) return conclude(Verdict::kOverBudget, HighestRatio());
    if (empty_row_) return conclude(Verdict::kEmptyRow, empty_row_);
    if (nan_hidden_) return conclude(Verdict::kNanHidden, nan_hidden_);
    if (inaccurate_) return conclude(Verdict::kInaccurate, inaccurate_);
    return conclude(total_.sharp ? Verdict::kPass : Verdict::kUndecided, HighestRatio());
  }

 private:
  void Fail(size_t index, const RelativeError& error) {
    judgement_.failed_rows.push_back(index);
    judgement_.error.Raise(error);
  }

  // Of the row last read. An error of the LSE counts as the relative error of the sum that it stands for.
  RelativeError ErrorOf(size_t index) const {
    const ExpectedRow& row = expected_.rows[index];
    const size_t at = index * expected_.v_dim;
    double squares = 0, excess_squares = 0;
    for (int64_t d = 0; d < expected_.v_dim; ++d) {
      const double error = std::fabs(got_[d] - expected_.out[at + d]);
      squares += error * error;
      excess_squares += std::pow(std::max(error - expected_.budget[at + d], 0.0), 2);
    }
    const double excess = std::max(std::sqrt(excess_squares), std::sqrt(squares) - row.row_budget);
    const double length =
        std::max(LengthOf(expected_.out.data() + at, expected_.v_dim), LengthOf(got_.data(), expected_.v_dim));
    RelativeError error = excess > 0 ? RelativeError{std::sqrt(squares) / length, excess / length} : RelativeError{};
    const double lse_error = output_.lse ? std::fabs(Lse(index).got - row.lse) : 0;
    if (lse_error > row.lse_budget) error.Raise({-std::expm1(-lse_error), -std::expm1(row.lse_budget - lse_error)});
    return error;
  }

  void Read(const ExpectedRow& row) {
    if (got_.empty()) return;
    const Tensor& out = output_.out;
    ReadElements(out.dtype, out.At(row.batch, row.head, row.query), out.strides[3], expected_.v_dim, got_.data());
  }

  // An element of the row last read.
  Worst Element(size_t index, const ExpectedRow& row, int64_t channel) const {
    const bool known = index < expected_.rows.size();
    const size_t at = index * expected_.v_dim + channel;
    return {.row = index,
            .index = {row.batch, row.head, row.query, channel},
            .got = got_[channel],
            .want = known ? expected_.out[at] : kNan,
            .budget = known ? expected_.budget[at] : kNan};
  }

  Worst Lse(size_t index) const {
    const ExpectedRow& row = expected_.rows[index];
    return {.row = index,
            .in_lse = true,
            .index = {row.batch, row.head, row.query, 0},
            .got = output_.lse.Get(row.batch, row.head, row.query),
            .want = row.lse,
            .budget = row.lse_budget};
  }

  bool CheckFinite(size_t index, const ExpectedRow& row) {
    if (AllFinite(got_.data(), expected_.v_dim)) return true;
    const auto found = std::find_if(got_.begin(), got_.end(), [](double x) { return !std::isfinite(x); });
    if (!nonfinite_) nonfinite_ = Element(index, row, found - got_.begin());
    return false;
  }

  bool CheckBudget(size_t index) {
    const size_t at = index * expected_.v_dim;
    const RowErrors errors =
        CompareRow(got_.data(), expected_.out.data() + at, expected_.budget.data() + at, expected_.v_dim, precision_);
    elements_ += static_cast<double>(expected_.v_dim);
    total_.max_error = std::max(total_.max_error, errors.max_error);
    total_.squares += errors.squares;
    total_.signed_errors += errors.signed_errors;
    total_.rounding_squares += errors.rounding_squares;
    total_.spacing_squares += errors.spacing_squares;
    total_.sharp |= errors.sharp;
    if (!got_.empty()) NoteRatio(errors.ratio, index, false);
    const bool lse_fine = !output_.lse || CheckLse(index);
    return CheckLength(index, std::sqrt(errors.squares)) && errors.ratio <= 1 && lse_fine;
  }

  bool CheckLength(size_t index, double error) {
    const ExpectedRow& row = expected_.rows[index];
    if (row.row_budget == kInfinity) return true;
    const double length = LengthOf(expected_.out.data() + index * expected_.v_dim, expected_.v_dim);
    const double ratio = error / row.row_budget;
    total_.sharp |= length > row.row_budget;
    if (ratio > std::max(judgement_.figures.row_ratio, 1.0)) {
      inaccurate_ = {index, false, {row.batch, row.head, row.query, 0}, error, length, row.row_budget, true};
    }
    judgement_.figures.row_ratio = std::max(judgement_.figures.row_ratio, ratio);
    return ratio <= 1;
  }

  bool CheckLse(size_t index) {
    const Worst lse = Lse(index);
    if (!std::isfinite(lse.got)) {
      if (!nonfinite_) nonfinite_ = lse;
      return false;
    }
    const double error = std::fabs(lse.got - lse.want);
    judgement_.figures.lse_error = std::fmax(judgement_.figures.lse_error, error);
    NoteRatio(error / lse.budget, index, true);
    return error / lse.budget <= 1;
  }

  bool CheckEmpty(size_t index) {
    if (empty_rows_ == EmptyRows::kAny) return true;
    const bool zero = empty_rows_ == EmptyRows::kZero;
    const auto found = std::find_if(got_.begin(), got_.end(), [&](double x) { return zero ? x != 0 : !std::isnan(x); });
    if (found == got_.end()) return true;
    if (!empty_row_) {
      empty_row_ = Element(index, expected_.rows[index], found - got_.begin());
      empty_row_->want = zero ? 0 : kNan;
    }
    return false;
  }

  // A row of no channels has nowhere to show a NaN.
  bool CheckNan(size_t index) {
    if (got_.empty() || std::any_of(got_.begin(), got_.end(), [](double x) { return std::isnan(x); })) return true;
    if (!nan_hidden_) {
      nan_hidden_ = Element(index, expected_.rows[index], 0);
      nan_hidden_->want = kNan;
    }
    return false;
  }

  void NoteRatio(double ratio, size_t index, bool in_lse) {
    if (highest_row_ && ratio <= total_.ratio) return;
    total_.ratio = ratio;
    highest_row_ = index;
    highest_in_lse_ = in_lse;
  }

  std::optional<Worst> HighestRatio() {
    if (!highest_row_) return std::nullopt;
    if (highest_in_lse_) return Lse(*highest_row_);
    const ExpectedRow& row = expected_.rows[*highest_row_];
    Read(row);
    const size_t at = *highest_row_ * expected_.v_dim;
    int64_t worst = 0;
    double highest = 0;
    for (int64_t d = 0; d < expected_.v_dim; ++d) {
      const double ratio = std::fabs(got_[d] - expected_.out[at + d]) / expected_.budget[at + d];
      if (ratio > highest) highest = ratio, worst = d;
    }
    return Element(*highest_row_, row, worst);
  }

  void SetFigures() {
    Figures& figures = judgement_.figures;
    figures.ratio = nonfinite_ ? kInfinity : total_.ratio;
    if (elements_ == 0) return;
    const double scale = std::sqrt(
        std::max(total_.rounding_squares, kLeastRounding * kLeastRounding * total_.spacing_squares) / elements_);
    figures.rms = std::sqrt(total_.squares / elements_) / scale;
    figures.bias = total_.signed_errors / elements_ / scale;
    figures.max_error = total_.max_error;
  }

  const Attention& attention_;
  const Expected& expected_;
  const Output& output_;
  const EmptyRows empty_rows_;
  const Precision precision_;
  std::vector<double> got_;

  Judgement judgement_;
  RowErrors total_;
  double elements_ = 0;
  std::optional<size_t> highest_row_;
  bool highest_in_lse_ = false;
  std::optional<Worst> nonfinite_, empty_row_, nan_hidden_;  // The first of each.
  std::optional<Worst> inaccurate_;                          // The worst.
};

void CheckShape(const Tensor& tensor, const Attention& a, int64_t channels) {
  const std::array<int64_t, kMaxRank> shape = {a.batch(), a.q_heads(), a.q.shape[2], channels};
  if (tensor.shape == shape && IsFloat(tensor.dtype)) return;
  throw InternalError(fmt::format("cannot judge an output of {} {} for Q {} and V {}", Name(tensor.dtype),
                                  tensor.ShapeText(), a.q.ShapeText(), a.v.ShapeText()));
}

}  // namespace

std::string_view Name(Verdict verdict) { return kVerdictNames.at(static_cast<size_t>(verdict)); }

std::optional<Verdict> ParseVerdict(std::string_view name) {
  const auto* found = std::find(kVerdictNames.begin(), kVerdictNames.end(), name);
  if (found == kVerdictNames.end()) return std::nullopt;
  return static_cast<Verdict>(found - kVerdictNames.begin());
}

Judgement Judge(const Attention& attention, const Expected& expected, const Output& output, EmptyRows empty_rows) {
  CheckShape(output.out, attention, expected.v_dim);
  if (output.lse) CheckShape(output.lse, attention, 1);
  Referee referee(attention, expected, output, empty_rows);
  for (size_t row = 0; row < expected.rows.size(); ++row) referee.JudgeRow(row);
  if (expected.sampled) referee.JudgeRowsOutsideSample();
  return std::move(referee).Finish();
}

}  // namespace attnfuzz
