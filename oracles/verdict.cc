#include "oracles/verdict.h"

#include <cmath>

#include "base/errors.h"
#include "oracles/gradients/verdict.h"
#include "oracles/rows.h"
#include "oracles/tally.h"

namespace attnfuzz {
namespace {

constexpr std::array<std::string_view, kVerdictCount> kVerdictNames = {
    "pass",   "undecided",        "refused", "nonfinite", "over-budget", "empty-row",  "nan-hidden",
    "memory", "accepted-invalid", "crash",   "hang",      "error",       "inaccurate", "bits-differ"};

// Every output of the forward pass must be within its budget in the decided rows. The rules for the other rows are
// about `out` alone.
class Referee {
 public:
  Referee(const Attention& attention, const Expected& expected, const Outputs& outputs, EmptyRows empty_rows,
          bool track_only)
      : attention_(attention),
        expected_(expected),
        outputs_(outputs),
        empty_rows_(empty_rows),
        track_only_(track_only) {
    for (const Output& output : kForwardOutputs)
      tallies_[output.id].got.resize(outputs[output.id] ? attention.Width(output) : 0);
  }

  void JudgeRow(size_t index) {
    const ExpectedRow& row = expected_.rows[index];
    Read(kOut, row);
    if (row.live && CheckFinite(kOut, index, row)) {
      if (row.decided && !CheckBudgets(index)) Fail(index, ErrorOf(index));
    } else if (row.live || (row.empty && !CheckEmpty(index, row, empty_rows_)) || (row.nan && !CheckNan(index))) {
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
          Read(kOut, row);
          if (AllFinite(out_.data(), std::ssize(out_))) continue;
          if (!tame_head) tame_head = IsTameHead(attention_, b, attention_.KvHead(h));
          if (!*tame_head || !InspectQuery(attention_, row).tame) continue;
          InspectRow(attention_, true, row);
          if (row.live) CheckFinite(kOut, expected_.rows.size(), row);
        }
      }
    }
  }

  void JudgePaddedRows(EmptyRows rule) {
    for (int64_t n = 0; n < attention_.batch() * attention_.q_heads(); ++n) {
      ExpectedRow row{.batch = n / attention_.q_heads(), .head = n % attention_.q_heads()};
      for (row.query = attention_.QLen(row.batch); row.query < attention_.q.shape[2] && !empty_row_; ++row.query) {
        Read(kOut, row);
        if (!CheckEmpty(expected_.rows.size(), row, rule)) judgement_.error = kWhollyWrong;
      }
    }
  }

  Judgement Finish() && {
    for (const Output& output : kForwardOutputs) judgement_.figures[output.id] = tallies_[output.id].Summary();
    const auto conclude = [&](Verdict verdict, const std::optional<Worst>& worst) {
      judgement_.verdict = judgement_.forward = verdict;
      judgement_.worst = worst;
      return std::move(judgement_);
    };
    if (nonfinite_) {
      judgement_.error = kWhollyWrong;
      judgement_.figures.ratio = judgement_.figures[nonfinite_->output].ratio = kInfinity;
      return conclude(Verdict::kNonfinite, nonfinite_);
    }
    const bool is_over = judgement_.figures.ratio > 1;
    if (is_over && !track_only_) return conclude(Verdict::kOverBudget, HighestRatio());
    if (empty_row_) return conclude(Verdict::kEmptyRow, empty_row_);
    if (nan_hidden_) return conclude(Verdict::kNanHidden, nan_hidden_);
    if (inaccurate_ && !track_only_) return conclude(Verdict::kInaccurate, inaccurate_);
    return conclude(tallies_[kOut].total.sharp || is_over || inaccurate_ ? Verdict::kPass : Verdict::kUndecided,
                    HighestRatio());
  }

 private:
  void Fail(size_t index, const RelativeError& error) {
    judgement_.failed_rows.push_back(index);
    judgement_.error.Raise(error);
  }

  // Of the row last read. An error of a logarithm counts as the relative error of what it stands for.
  RelativeError ErrorOf(size_t index) const {
    RelativeError worst;
    for (const Output& output : kForwardOutputs) {
      const std::vector<double>& got = tallies_[output.id].got;
      const double *exact = expected_[output.id].Exact(index), *budget = expected_[output.id].Budget(index);
      double squares = 0, excess_squares = 0;
      for (size_t d = 0; d < got.size(); ++d) {
        const double error = std::fabs(got[d] - exact[d]);
        squares += error * error;
        excess_squares += std::pow(std::max(error - budget[d], 0.0), 2);
      }
      const double error = std::sqrt(squares),
                   row_budget = output.id == kOut ? expected_.rows[index].row_budget : kInfinity;
      const double excess = std::max(std::sqrt(excess_squares), error - row_budget);
      if (!(excess > 0)) continue;
      const double length = std::max(LengthOf(exact, std::ssize(got)), LengthOf(got.data(), std::ssize(got)));
      worst.Raise(output.is_logarithm ? RelativeError{-std::expm1(-error), -std::expm1(-excess)}
                                      : RelativeError{error / length, excess / length});
    }
    return worst;
  }

  void Read(OutputId id, const ExpectedRow& row) {
    const Tensor& tensor = outputs_[id];
    std::vector<double>& got = tallies_[id].got;
    if (!got.empty())
      ReadElements(tensor.dtype, tensor.At(row.batch, row.head, row.query), tensor.strides[3], std::ssize(got),
                   got.data());
  }

  // An element of the row last read.
  Worst Element(OutputId id, size_t index, const ExpectedRow& row, int64_t channel) const {
    const bool known = index < expected_.rows.size();
    return {.row = index,
            .output = id,
            .index = {row.batch, row.head, row.query, channel},
            .got = tallies_[id].got[channel],
            .want = known ? expected_[id].Exact(index)[channel] : kNan,
            .budget = known ? expected_[id].Budget(index)[channel] : kNan};
  }

  bool CheckFinite(OutputId id, size_t index, const ExpectedRow& row) {
    const std::vector<double>& got = tallies_[id].got;
    if (AllFinite(got.data(), std::ssize(got))) return true;
    const auto found = std::ranges::find_if(got, [](double x) { return !std::isfinite(x); });
    if (!nonfinite_) nonfinite_ = Element(id, index, row, found - got.begin());
    return false;
  }

  bool CheckBudgets(size_t index) {
    bool fine = true;
    for (const Output& output : kForwardOutputs) {
      Tally& tally = tallies_[output.id];
      const double *exact = expected_[output.id].Exact(index), *budget = expected_[output.id].Budget(index);
      if (tally.got.empty() || (output.id != kOut && *budget == kInfinity)) continue;
      if (output.id != kOut) Read(output.id, expected_.rows[index]);
      if (output.id != kOut && !CheckFinite(output.id, index, expected_.rows[index])) return false;
      const RowErrors errors = CompareRow(tally.got.data(), exact, budget, std::ssize(tally.got),
                                          PrecisionOf(output.dtype.value_or(attention_.dtype())));
      tally.Add(errors, std::ssize(tally.got));
      if (!highest_ || errors.ratio > judgement_.figures.ratio) {
        judgement_.figures.ratio = errors.ratio;
        highest_ = {index, output.id};
      }
      fine &= errors.ratio <= 1;
      if (output.id == kOut) fine &= CheckLength(index, std::sqrt(errors.squares));
    }
    return fine || track_only_;
  }

  bool CheckLength(size_t index, double error) {
    const ExpectedRow& row = expected_.rows[index];
    if (row.row_budget == kInfinity) return true;
    const double length = LengthOf(expected_[kOut].Exact(index), std::ssize(out_)), ratio = error / row.row_budget;
    tallies_[kOut].total.sharp |= length > row.row_budget;
    if (ratio > std::max(judgement_.figures.row_ratio, 1.0))
      inaccurate_ = {index, kOut, {row.batch, row.head, row.query, 0}, error, length, row.row_budget, true};
    judgement_.figures.row_ratio = std::max(judgement_.figures.row_ratio, ratio);
    return ratio <= 1;
  }

  bool CheckEmpty(size_t index, const ExpectedRow& row, EmptyRows rule) {
    if (rule == EmptyRows::kAny) return true;
    const bool zero = rule == EmptyRows::kZero;
    const auto found = std::ranges::find_if(out_, [&](double x) { return zero ? x != 0 : !std::isnan(x); });
    if (found == out_.end()) return true;
    if (!empty_row_) {
      empty_row_ = Element(kOut, index, row, found - out_.begin());
      empty_row_->padded = row.query >= attention_.QLen(row.batch);
      empty_row_->want = zero ? 0 : kNan;
    }
    return false;
  }

  // A row of no channels has nowhere to show a NaN.
  bool CheckNan(size_t index) {
    if (out_.empty() || std::ranges::any_of(out_, [](double x) { return std::isnan(x); })) return true;
    if (!nan_hidden_) {
      nan_hidden_ = Element(kOut, index, expected_.rows[index], 0);
      nan_hidden_->want = kNan;
    }
    return false;
  }

  std::optional<Worst> HighestRatio() {
    if (!highest_) return std::nullopt;
    const auto [index, id] = *highest_;
    Read(id, expected_.rows[index]);
    const auto ratio = [&](int64_t d) {
      return std::fabs(tallies_[id].got[d] - expected_[id].Exact(index)[d]) / expected_[id].Budget(index)[d];
    };
    int64_t worst = 0;
    for (int64_t d = 1; d < expected_[id].width; ++d) worst = ratio(d) > ratio(worst) ? d : worst;
    return Element(id, index, expected_.rows[index], worst);
  }

  const Attention& attention_;
  const Expected& expected_;
  const Outputs& outputs_;
  const EmptyRows empty_rows_;
  const bool track_only_;
  std::array<Tally, kForwardOutputs.size()> tallies_;
  const std::vector<double>& out_ = tallies_[kOut].got;

  Judgement judgement_;
  std::optional<std::pair<size_t, OutputId>> highest_;       // The row with the highest ratio.
  std::optional<Worst> nonfinite_, empty_row_, nan_hidden_;  // The first of each.
  std::optional<Worst> inaccurate_;                          // The worst.
};

void CheckShape(const Tensor& tensor, const Attention& a, const Output& output) {
  std::vector<int64_t> shape = a.Shape(output);
  shape.resize(kMaxRank, 1);
  if (!tensor ? output.id != kOut : a.Has(output) && std::ranges::equal(tensor.shape, shape) && IsFloat(tensor.dtype))
    return;
  throw InternalError("cannot judge {} as {} {} for Q {} and V {}", output.name, Name(tensor.dtype), tensor.ShapeText(),
                      a.q.ShapeText(), a.v.ShapeText());
}

}  // namespace

std::string_view Name(Verdict verdict) { return kVerdictNames.at(static_cast<size_t>(verdict)); }

std::optional<Verdict> ParseVerdict(std::string_view name) {
  const auto* found = std::find(kVerdictNames.begin(), kVerdictNames.end(), name);
  if (found == kVerdictNames.end()) return std::nullopt;
  return static_cast<Verdict>(found - kVerdictNames.begin());
}

EmptyRows EmptyRowsFor(const Attention& attention, EmptyRows declared) {
  return attention.sinks && declared == EmptyRows::kNan ? EmptyRows::kAny : declared;
}

Judgement Judge(const Attention& attention, const Expected& expected, const Outputs& outputs, EmptyRows empty_rows,
                EmptyRows padded_rows, bool track_only) {
  for (const Output& output : kOutputs) CheckShape(outputs[output.id], attention, output);
  Referee referee(attention, expected, outputs, EmptyRowsFor(attention, empty_rows), track_only);
  for (size_t row = 0; row < expected.rows.size(); ++row) referee.JudgeRow(row);
  if (expected.sampled) referee.JudgeRowsOutsideSample();
  if (padded_rows != EmptyRows::kAny) referee.JudgePaddedRows(padded_rows);
  Judgement judgement = std::move(referee).Finish();
  if (IsFailure(judgement.verdict)) judgement.failed.set(judgement.worst->output);
  JudgeGradients(attention, expected, outputs, padded_rows, track_only, judgement);
  return judgement;
}

}  // namespace attnfuzz
