#include "oracles/gradients/backward.h"

#include <algorithm>
#include <cmath>

#include "oracles/rows.h"

namespace attnfuzz {
namespace {

using Formula = BackwardRow::Formula;

constexpr Pass kOnePass[] = {{true, false, true}};
constexpr Pass kThreePasses[] = {{true, false, false}, {false, true, false}, {false, false, true}};

}  // namespace

double Pass::Take(const GradientArithmetic& c, double top, Line& line) const {
  if (counts) {
    line.terms += top > 0 ? 1 : 0;
    line.total += top;
    return 0;
  }
  const bool is_heavy = top > line.HeavyAbove(c);
  if (weighs) line.heavy += is_heavy ? 1 : 0;
  return !sums ? 0 : top * (is_heavy ? line.Growth(c).heavy : line.Growth(c).light);
}

std::span<const Pass> PassesOf(const Arithmetic& c) {
  return c.Has(kLowSums) ? std::span<const Pass>(kThreePasses) : kOnePass;
}

Backward::Backward(const Attention& attention, const Expected& forward, OutputSet wanted, const OracleOptions& options,
                   std::array<ExpectedGradient, kOutputCount>& gradients)
    : attention(attention),
      c(attention, forward.allow),
      forward(forward),
      wanted(wanted),
      options(options),
      gradients_(gradients),
      rows_(forward.rows.size()) {
  for (const Output& output : kGradients) {
    if (!wanted[output.id]) continue;
    const std::vector<int64_t> shape = attention.Shape(output);
    gradients[output.id] = {Tensor::Uninitialized(DType::kF64, shape), Tensor::Uninitialized(DType::kF32, shape)};
  }
}

BackwardRow Backward::Begin(size_t index, double* q, double* dout) const {
  const ExpectedRow& at = forward.rows[index];
  const int64_t head_dim = attention.head_dim(), v_dim = attention.v_dim();
  BackwardRow row;
  row.tame = (at.live || at.empty) && LargestOf(attention.dout, at.batch, at.head, {at.query, at.query + 1}) <= c.limit;
  if (!row.tame || at.empty) {
    std::fill_n(q, head_dim, 0);
    std::fill_n(dout, v_dim, 0);
    return row;
  }
  ReadRow(attention.q, {}, at.batch, at.head, at.query, q);
  ReadRow(attention.dout, {}, at.batch, at.head, at.query, dout);
  row.softmax = {std::fabs(at.max) + kReachesInScore * AlibiReach(attention, at.batch, at.head),
                 *forward[kLse].Exact(index), *forward[kLse].Budget(index)};
  row.keys = at.keys;
  double query_sum = 0;
  for (int64_t d = 0; c.scoring.HasInputError() && d < head_dim; ++d) query_sum += std::fabs(q[d]);
  row.query_error = c.scoring.QueryError(query_sum);
  row.key_error = c.scoring.KeyError(0);
  // A kernel may take delta from its own rounded output.
  const double *out = forward[kOut].Exact(index), *budget = forward[kOut].Budget(index);
  for (int64_t d = 0; d < v_dim; ++d) {
    row.delta.value += dout[d] * out[d];
    row.delta.error += std::fabs(dout[d]) * (budget[d] + c.delta_unit * (std::fabs(out[d]) + budget[d]));
  }
  return row;
}

void Backward::Settle(size_t index, const Pass& pass, BackwardRow& row) {
  const double sink = attention.Sink(forward.rows[index].head);
  if (sink == -kInfinity) {
    row.delta.error = std::max(row.delta.error, row.delta_error);
    return;
  }
  GradientArithmetic uncapped = c;  // No convention puts a sink under the cap.
  uncapped.scoring.caps_bias = false;
  const Formula::Term term = Formula::Weigh(uncapped, {0, 0, row.query_error, sink, 0, 0}, row.softmax);
  row.moved += term.p.error;
  row.delta.error = std::max(row.delta.error, row.delta_error + Formula::DeltaError(term, row.keys));
  rows_[index].sink = Formula::Bias(term, row.delta);
  row.highest = rows_[index].sink.Top();
  pass.Take(c, Formula::Dot(c, term, rows_[index].sink).Top(), rows_[index].line);
}

void Backward::End(size_t index, const BackwardRow& row) {
  const ExpectedRow& at = forward.rows[index];
  const bool sound = at.empty ? !options.wild_empty_rows : at.decided && row.moved <= kUndecidedAbove;
  rows_[index].tame = row.tame;
  rows_[index].asked = row.tame && sound && row.highest <= c.largest_ds;
}

LineBudget Backward::BudgetOf(OutputId output, int64_t batch, const Line& line) const {
  const double splits = c.Has(kSplit) ? 2 : 1;
  if (output == kDq) {
    const int64_t keys = std::max<int64_t>(attention.KvLen(batch), 1) + (attention.sinks ? 1 : 0);
    return {c, line, splits, static_cast<double>(keys)};
  }
  // Each query head's share may be rounded before the group is summed.
  const int64_t group = attention.q_heads() / attention.kv_heads();
  return {c, line, splits * static_cast<double>(group), static_cast<double>(group * attention.QLen(batch))};
}

std::pair<double*, float*> Backward::RowOf(OutputId output, int64_t batch, int64_t head, int64_t token) const {
  const ExpectedGradient& gradient = gradients_[output];
  return {reinterpret_cast<double*>(gradient.exact.At(batch, head, token)),
          reinterpret_cast<float*>(gradient.budget.At(batch, head, token))};
}

std::optional<double> Backward::LargestKey(const Block& block) const {
  const KeyRange keys{0, attention.KvLen(block.batch)};
  const double k = LargestOf(attention.k, block.batch, block.kv_head, keys);
  const double v = LargestOf(attention.v, block.batch, block.kv_head, keys);
  return k <= c.limit && v <= c.limit ? std::optional(std::max(k, v)) : std::nullopt;
}

void Backward::AskNothing(OutputId output, int64_t batch, int64_t head, KeyRange tokens,
                          std::optional<double> answer) const {
  const int64_t count = (tokens.end - tokens.begin) * attention.Width(kOutputs[output]);
  if (!wanted[output] || count == 0) return;
  const auto [exact, budget] = RowOf(output, batch, head, tokens.begin);
  std::fill_n(budget, count, static_cast<float>(kInfinity));
  if (answer) std::fill_n(exact, count, *answer);
}

void Backward::EndHead(std::span<const Block> blocks, bool tame) {
  const auto unless = [](bool is_tame) { return is_tame ? std::nullopt : std::optional(kNan); };
  bool asked = true;
  for (const Block& block : blocks) {
    for (const size_t index : std::span(block.rows).first(block.count)) {
      const ExpectedRow& at = forward.rows[index];
      if (!rows_[index].asked) AskNothing(kDq, at.batch, at.head, {at.query, at.query + 1}, unless(rows_[index].tame));
      asked &= rows_[index].asked;
      tame &= rows_[index].tame;
    }
  }
  // One bad row may spoil every key of its head, since 0 x infinity is NaN.
  const Block& first = blocks.front();
  for (const OutputId output : {kDk, kDv})
    if (!asked) AskNothing(output, first.batch, first.kv_head, {0, attention.KvLen(first.batch)}, unless(tame));
}

void Backward::EndCall() {
  const int64_t heads = attention.q_heads(), kv_heads = attention.kv_heads();
  std::vector<bool> judged(attention.batch() * heads);
  for (const ExpectedRow& row : forward.rows) judged[row.batch * heads + row.head] = true;
  for (int64_t n = 0; n < std::ssize(judged); ++n) {
    const int64_t b = n / heads, h = n % heads, queries = attention.QLen(b), keys = attention.KvLen(b);
    AskNothing(kDq, b, h, {queries, attention.q.shape[2]}, 0);
    if (!judged[n]) AskNothing(kDq, b, h, {0, queries}, kNan);
    for (const OutputId output : {kDk, kDv}) {
      if (h % (heads / kv_heads) != 0 || !wanted[output]) continue;
      AskNothing(output, b, attention.KvHead(h), {keys, attention.k.shape[2]}, 0);
      if (!judged[n]) AskNothing(output, b, attention.KvHead(h), {0, keys}, queries == 0 ? 0 : kNan);
      if (queries == 0) {  // No query sees these keys.
        std::fill_n(RowOf(output, b, attention.KvHead(h), 0).second, keys * attention.Width(kOutputs[output]),
                    BudgetOf(output, b, {}).Of(0, 0, 0));
      }
    }
  }
  for (int64_t n = 0; heads == 0 && n < attention.batch() * kv_heads; ++n)
    for (const OutputId output : {kDk, kDv})
      AskNothing(output, n / kv_heads, n % kv_heads, {0, attention.k.shape[2]}, 0);
  if (wanted[kDsinks]) SumSinks(judged);
}

void Backward::SumSinks(const std::vector<bool>& judged) {
  struct Head {
    Line line;
    double exact = 0, errors = 0, slots = 0;
    bool asked = true;
  };
  std::vector<Head> heads(attention.q_heads());
  for (size_t n = 0; n < judged.size(); ++n) {
    const int64_t queries = attention.QLen(static_cast<int64_t>(n / heads.size()));
    heads[n % heads.size()].slots += static_cast<double>(queries);
    if (!judged[n] && queries > 0) heads[n % heads.size()].exact = kNan;
  }
  for (const Pass& pass : PassesOf(c)) {
    for (size_t index = 0; index < rows_.size(); ++index) {
      const Row& row = rows_[index];
      Head& head = heads[forward.rows[index].head];
      const double sum_error = pass.Take(c, row.sink.Top(), head.line);
      if (!pass.sums) continue;
      head.exact += row.tame ? row.sink.value : kNan;
      head.errors += row.sink.error + sum_error;
      head.asked &= row.asked;
    }
  }
  for (int64_t h = 0; h < std::ssize(heads); ++h) {
    const Head& head = heads[h];
    const auto [exact, budget] = RowOf(kDsinks, h, 0, 0);
    *exact = head.exact;
    *budget =
        LineBudget(c, head.line, 2, head.slots).Of(head.exact, head.asked ? head.errors : kInfinity, head.line.total);
  }
}

}  // namespace attnfuzz
