// The definition of the gradients, one query and one key at a time in 113 bits.
#include <algorithm>
#include <cmath>

#include "base/errors.h"
#include "oracles/exact_softmax.h"
#include "oracles/gradients/backward.h"
#include "oracles/gradients/gradients.h"

namespace attnfuzz {
namespace {

using namespace exact;
using Formula = BackwardRow::Formula;

std::vector<double> RowOf(const Tensor& tensor, int64_t batch, int64_t head, int64_t token) {
  std::vector<double> row(tensor.shape[3]);
  ReadRow(tensor, {}, batch, head, token, row.data());
  return row;
}

// Each product is exact, since neither factor has more than 24 bits.
Exact DotOf(const std::vector<double>& a, const std::vector<double>& b) {
  Exact sum = 0;
  for (size_t d = 0; d < a.size(); ++d)
    if (a[d] * b[d] != 0) sum += a[d] * b[d];
  return sum;
}

// The factor from the gradient of a score to that of q.k.
Exact DotFactor(const Scoring& scoring, const Key& key) {
  if (scoring.IsLinear()) return scoring.scale;
  const Exact tanh = plain::ScoreRule<ExactMath>::Score(scoring, key.dot, 0) / scoring.cap;
  return (1 - tanh * tanh) * scoring.scale;
}

// One row of a gradient.
class Sum {
 public:
  explicit Sum(int64_t width) : exact_(width), errors_(width), tops_(width) {}

  void Add(const GradientArithmetic& c, const Pass& pass, Line& line, const Exact& weight, Formula::Bounded bounded,
           const std::vector<double>& input) {
    const double top = bounded.Top(), error = bounded.error + pass.Take(c, top, line);
    for (size_t d = 0; pass.sums && d < input.size(); ++d) {
      if (input[d] == 0) continue;
      if (!weight.is_zero()) exact_[d] += weight * input[d];
      errors_[d] += error * std::fabs(input[d]);
      tops_[d] += top * std::fabs(input[d]);
    }
  }

  void Write(const Backward& backward, OutputId output, int64_t batch, int64_t head, int64_t token, const Line& line) {
    if (!backward.wanted[output]) return;
    const LineBudget formula = backward.BudgetOf(output, batch, line);
    const auto [exact, budget] = backward.RowOf(output, batch, head, token);
    for (size_t d = 0; d < exact_.size(); ++d) {
      exact[d] = static_cast<double>(exact_[d]);
      budget[d] = formula.Of(exact[d], errors_[d], tops_[d]);
    }
  }

 private:
  std::vector<Exact> exact_;
  std::vector<double> errors_, tops_;
};

class ExactHead {
 public:
  ExactHead(Backward& backward, const Block& first)
      : backward_(backward),
        a_(backward.attention),
        c_(backward.c),
        batch_(first.batch),
        kv_head_(first.kv_head),
        keys_(a_.KvLen(batch_), {Sum(a_.head_dim()), Sum(a_.v_dim())}) {}

  void AddRow(const Pass& pass, size_t index) {
    ExpectedRow at = backward_.forward.rows[index];
    std::vector<double> q(a_.head_dim()), dout(a_.v_dim());
    BackwardRow row = backward_.Begin(index, q.data(), dout.data());
    std::vector<Term> terms;
    if (row.weighs()) terms = Weigh(at, dout, row);
    Exact delta = 0;
    for (const Term& term : terms) delta += term.key.weight * term.dp;
    backward_.Settle(index, pass, row);

    Sum dq(a_.head_dim());
    for (const auto& [key, dp, bounds] : terms) {
      const Formula::Bounded dbias = Formula::Bias(bounds, row.delta), ds = Formula::Dot(c_, bounds, dbias);
      const Exact exact = key.weight * (dp - delta) * DotFactor(c_.scoring, key);
      row.highest = std::max(row.highest, dbias.Top());
      KeySums& sums = keys_[key.index];
      dq.Add(c_, pass, backward_.LineOf(index), exact, ds, RowOf(a_.k, batch_, kv_head_, key.index));
      sums.dk.Add(c_, pass, sums.dk_line, exact, ds, q);
      sums.dv.Add(c_, pass, sums.dv_line, key.weight, bounds.p, dout);
    }
    backward_.End(index, row);
    if (pass.sums) dq.Write(backward_, kDq, batch_, at.head, at.query, backward_.LineOf(index));
  }

  void WriteKeys() {
    for (int64_t j = 0; j < std::ssize(keys_); ++j) {
      keys_[j].dk.Write(backward_, kDk, batch_, kv_head_, j, keys_[j].dk_line);
      keys_[j].dv.Write(backward_, kDv, batch_, kv_head_, j, keys_[j].dv_line);
    }
  }

 private:
  struct KeySums {
    Sum dk, dv;
    Line dk_line, dv_line;
  };
  struct Term {
    Key key;
    Exact dp;
    Formula::Term bounds;
  };

  std::vector<Term> Weigh(ExpectedRow& at, const std::vector<double>& dout, BackwardRow& row) const {
    const std::vector<VisibleKey> visible = InspectRow(a_, true, at);
    std::vector<Key> keys = Score(a_, c_.scoring, at, visible);
    Softmax(keys, TopOf(keys).score);
    std::vector<Term> terms;
    for (size_t j = 0; j < visible.size(); ++j) {
      const Key& key = keys[j];
      const std::vector<double> v = RowOf(a_.v, batch_, kv_head_, key.index);
      const Exact dp = DotOf(dout, v);
      double dp_size = 0;
      for (size_t d = 0; d < v.size(); ++d) dp_size += std::fabs(dout[d] * v[d]);
      const double bias = c_.scoring.caps_bias ? 0 : visible[j].bias;  // Score has moved it into the dot.
      const Formula::Term bounds =
          Formula::Weigh(c_, {key.dot, key.size, key.inputs, bias, static_cast<double>(dp), dp_size}, row.softmax);
      row.moved += bounds.p.error;
      row.delta_error += Formula::DeltaError(bounds, row.keys);
      terms.push_back({key, dp, bounds});
    }
    return terms;
  }

  Backward& backward_;
  const Attention& a_;
  const GradientArithmetic& c_;
  const int64_t batch_, kv_head_;
  std::vector<KeySums> keys_;
};

}  // namespace

void ExactHeadGradients(Backward& backward, std::span<const Block> blocks) {
  ExactHead head(backward, blocks.front());
  for (const Pass& pass : PassesOf(backward.c)) {
    for (const Block& block : blocks) {
      for (int r = 0; r < block.count; ++r) {
        backward.options.poll();
        head.AddRow(pass, block.rows[r]);
      }
    }
  }
  head.WriteKeys();
}

void AuditGradient(const Attention& a, const Expected& expected, const GradientElement& element) {
  const auto [b, h, token, channel] = element.index;
  const double fast = expected.gradients[element.output].exact.Get(b, h, token, channel);
  const double budget = expected.gradients[element.output].budget.Get(b, h, token, channel);
  if (budget == kInfinity) return;
  const Scoring scoring(a, 0);
  Exact sum = 0;
  for (const auto& [index, key, bias] : TermsOf(a, expected, element)) {
    const ExpectedRow& row = expected.rows[index];
    const int64_t kv_head = a.KvHead(row.head);
    const std::vector<double> dout = RowOf(a.dout, row.batch, row.head, row.query);
    const Key scored = key == kSink ? Key{.score = bias} : Score(a, scoring, row, {{key, bias}}).front();
    const Exact p = ExactMath::Exp(scored.score - *expected[kLse].Exact(index));
    if (element.output == kDv) {
      sum += p * dout[channel];
      continue;
    }
    Exact gap = key == kSink ? 0 : DotOf(dout, RowOf(a.v, row.batch, kv_head, key));
    for (size_t d = 0; d < dout.size(); ++d) gap -= Exact(dout[d]) * expected[kOut].Exact(index)[d];
    if (key != kSink) {
      gap *= DotFactor(scoring, scored) * (element.output == kDq ? a.k.Get(row.batch, kv_head, key, channel)
                                                                 : a.q.Get(row.batch, row.head, row.query, channel));
    }
    sum += p * gap;
  }
  if (const auto want = static_cast<double>(sum); !(std::fabs(fast - want) <= kAuditShare * budget)) {
    throw InternalError("the f64 and multiprecision oracles disagree: {}[{}] is {} or {}, with a budget of {}",
                        kOutputs[element.output].name, fmt::join(element.index, ","), fast, want, budget);
  }
}

}  // namespace attnfuzz
