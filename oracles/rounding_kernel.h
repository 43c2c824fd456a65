// A model of how kernels round, to tell how large the errors of an allowance really are.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "base/random.h"
#include "oracles/budget.h"
#include "oracles/rows.h"

namespace attnfuzz {

// Rounds as a type does, but to numbers that are all some factor away from the type's. Equal values still round alike,
// yet none is spared by being representable.
class Grid {
 public:
  Grid(const Precision& precision, Random& random, bool truncates = false)
      : precision_(precision), factor_(std::exp2(random.Unit() - 0.5)), truncates_(truncates) {}

  double operator()(double x) const {
    const double shifted = x * factor_;
    const auto power = std::bit_cast<double>(std::bit_cast<uint64_t>(shifted) & 0x7FF0000000000000);
    const double spacing = 2 * std::max(power * precision_.unit, precision_.tiny);
    const double aligner = spacing * 0x1.8p52;  // Its last place is the spacing, so adding it rounds.
    return (((shifted - (truncates_ ? std::copysign(spacing / 2, shifted) : 0)) + aligner) - aligner) / factor_;
  }

 private:
  Precision precision_;
  double factor_;
  bool truncates_;
};

// One row's visible keys, or some of them.
struct RowInputs {
  RowInputs(const Attention& a, ExpectedRow row) : RowInputs(a, row, InspectRow(a, true, row)) {}
  RowInputs(const Attention& a, const ExpectedRow& row, std::vector<VisibleKey> visible)
      : keys(std::move(visible)), q(a.head_dim()), sink(a.Sink(row.head)) {
    const auto read = [&](const Tensor& tensor, const Scales& scales, std::vector<double>& values) {
      values.resize(keys.size() * tensor.shape[3]);
      for (size_t j = 0; j < keys.size(); ++j)
        ReadRow(tensor, scales, row.batch, a.KvHead(row.head), keys[j].key, values.data() + j * tensor.shape[3]);
    };
    ReadRow(a.q, a.q_scales, row.batch, row.head, row.query, q.data());
    read(a.k, a.k_scales, k);
    read(a.v, a.v_scales, v);
  }

  std::vector<VisibleKey> keys;
  std::vector<double> q, k, v;
  double sink;
};

// A kernel that computes in f64 but for its roundings. `trial` picks among the ways in which kernels make them.
class RoundingKernel {
 public:
  RoundingKernel(const Attention& attention, Allowances allow, int trial)
      : a_(attention),
        allow_(InEffect(attention, allow)),
        trial_(trial),
        random_(trial),
        tf32_(Has(kTf32) && a_.dtype() == DType::kF32) {}

  // Returns the LSE.
  double Attend(const RowInputs& row, std::vector<double>& out) {
    std::vector<double> weights = Scores(row);
    const double max = std::max(std::ranges::max(weights), row.sink), sink = std::exp(row.sink - max);
    for (double& weight : weights) weight = std::exp(weight - max);
    const double sum = std::accumulate(weights.begin(), weights.end(), sink);
    const double divisor = trial_ % 4 < 2 || Has(kFp8Weights) ? 1 : sum;  // Eager attention normalizes first.
    const Grid round = Has(kFp8Weights) ? Fp8Grid() : OperandGrid();
    for (double& weight : weights) weight = weight == 0 ? 0 : round(weight / divisor);
    const double rounded_sum = divisor * std::accumulate(weights.begin(), weights.end(), 0.0) + sink;

    out = WeightedSum(row, weights);
    const Grid store = TypeGrid();
    for (double& value : out) value = store(value * divisor / sum);
    const double lse = max + std::log(Has(kRoundedSum) && rounded_sum > 0 ? rounded_sum : sum);
    return Has(kLowLse) ? store(lse) : lse;
  }

 protected:
  bool Has(Allowance allowance) const { return (allow_ & allowance) != 0; }
  Grid TypeGrid() { return {PrecisionOf(a_.dtype()), random_}; }
  Grid OperandGrid() { return tf32_ ? Grid({0x1p-11, 0x1p-120}, random_, trial_ % 2 == 0) : TypeGrid(); }

  // Some kernels lift the weights to the top of e4m3's range, where they hardly underflow.
  Grid Fp8Grid() { return {{kFp8Weight.unit, kFp8Weight.tiny / (trial_ % 2 == 0 ? 1 : 256)}, random_}; }

  // As a block of 32 channels does, or as the whole row.
  void RoundToInt8(std::vector<double>& q) {
    const size_t block = trial_ % 2 == 0 ? 32 : q.size();
    for (size_t first = 0; first < q.size(); first += block) {
      const std::span<double> values = std::span(q).subspan(first, std::min(block, q.size() - first));
      const double peak = std::fabs(std::ranges::max(values, {}, [](double x) { return std::fabs(x); }));
      const double step = peak / (127 - 8 * random_.Unit()), stored = Grid(PrecisionOf(DType::kF16), random_)(step);
      for (double& value : values) value = peak > 0 ? std::round(value / step) * stored : 0;
    }
  }

  std::vector<double> Scores(const RowInputs& row) {
    const Grid round_q = OperandGrid(), round_k = OperandGrid(), product = TypeGrid(), scaled = TypeGrid();
    const bool rounds_q = tf32_ || Has(kPrescale) || (Has(kDequant) && a_.q_scales);
    const bool rounds_k = tf32_ || Has(kDequant) || (Has(kPrescale) && trial_ % 2 == 0);
    const Scoring scoring(a_, allow_);
    const double scale = scoring.scale, early = Has(kPrescale) && scale != 0 ? scale : 1;
    std::optional<Grid> coarse_tanh;
    if (Has(kFastTanh) && !scoring.IsLinear()) coarse_tanh.emplace(Precision{kFastTanhError, 0x1p-120}, random_);
    std::vector<double> q = row.q, scores;
    for (double& value : q) value = rounds_q ? round_q(value * early) / early : value;
    if (Has(kInt8Q)) RoundToInt8(q);
    for (size_t j = 0; j < row.keys.size(); ++j) {
      const double* k = row.k.data() + j * q.size();
      double dot = 0, bias = row.keys[j].bias;
      for (size_t d = 0; d < q.size(); ++d) dot += q[d] * (rounds_k ? round_k(k[d]) : k[d]);
      dot = Has(kLowScores) ? scaled(product(dot) * scale) : dot * scale;
      plain::ScoreRule<ScalarMath>::MoveBias(scoring, dot, bias);
      const double capped = plain::ScoreRule<ScalarMath>::Score(scoring, dot, 0);
      const double score = (coarse_tanh ? (*coarse_tanh)(capped) : capped) + bias;
      scores.push_back(Has(kLowScores) ? scaled(score) : score);
    }
    return scores;
  }

  // How many terms it adds in f32 before it rounds a sum that it keeps in T.
  size_t SumTile() const { return std::array<size_t, 3>{1, 16, 128}[trial_ % 3]; }

  std::vector<double> WeightedSum(const RowInputs& row, const std::vector<double>& weights) {
    constexpr size_t kSplits = 4;
    const size_t keys = weights.size(), tile = SumTile(), split = (keys + kSplits - 1) / kSplits;
    const auto channels = static_cast<size_t>(a_.v_dim());
    const Grid round_v = OperandGrid(), round_sum = TypeGrid();
    std::vector<double> out(channels), part(channels);
    for (size_t j = 0; j < keys; ++j) {
      const double* v = row.v.data() + j * channels;
      for (size_t d = 0; d < channels; ++d) part[d] += weights[j] * (tf32_ || Has(kDequant) ? round_v(v[d]) : v[d]);
      const bool last = j + 1 == keys, ends_split = last || (Has(kSplit) && (j + 1) % split == 0);
      if (Has(kLowSums) && (last || (j + 1) % tile == 0)) std::ranges::transform(part, part.begin(), round_sum);
      if (!ends_split) continue;
      if (Has(kSplit)) std::ranges::transform(part, part.begin(), TypeGrid());
      for (size_t d = 0; d < channels; ++d) out[d] += std::exchange(part[d], 0);
    }
    return out;
  }

  const Attention& a_;
  const Allowances allow_;
  const int trial_;
  Random random_;
  const bool tf32_;
};

}  // namespace attnfuzz
