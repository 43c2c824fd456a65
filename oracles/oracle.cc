#include "oracles/oracle.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>

#include "base/errors.h"
#include "cases/recipe/fields.h"
#include "oracles/block_order.h"
#include "oracles/exact.h"
#include "oracles/gradients/gradients.h"
#include "oracles/noise.h"
#include "oracles/rows.h"
#include "oracles/sample.h"

namespace attnfuzz {
namespace {

constexpr int kFewRows = 8;  // Fewer to a key head cost about as much, since K and V must still be read and widened.

// A block widens K and V once for all its rows, but computes every key that any of them sees. So the tallest blocks are
// for calls whose neighbouring rows share nearly all their keys, and which have blocks to spare for the threads.
int BlockRows(const Attention& a) {
  const bool alike = !a.blocks && !a.indices && !a.options.HasWindow() && a.options.chunk == 0 &&
                     a.k.shape[2] >= (a.options.causal == Causal::kNone ? 128 : 1024);
  return alike && a.batch() * a.q_heads() * a.q.shape[2] >= 4 * int64_t{kBlockRows} ? kBlockRows : kBlockRows / 2;
}

// One thread's share of a call.
class Worker {
 public:
  Worker(const Attention& attention, const OracleOptions& options, Expected& expected)
      : attention_(attention), arithmetic_(attention, expected.allow), options_(options), expected_(expected) {}
  Worker(const Worker&) = delete;
  ~Worker() { TrimBlockMemory(); }

  void Compute(const Block& block) {
    options_.poll();
    if (block.batch != batch_ || block.kv_head != kv_head_) {
      batch_ = block.batch;
      kv_head_ = block.kv_head;
      if (!options_.exact && block.count < kFewRows) return ComputeThenInspectHead(block);
      head_ = InspectHead(attention_, batch_, kv_head_, expected_.allow);
    }
    if (!options_.exact) return Note(ExpectBlock(attention_, arithmetic_, block, head_, expected_));
    for (int r = 0; r < block.count; ++r) {
      options_.poll();
      Note(ExactRow(attention_, arithmetic_, head_, expected_, block.rows[r]));
    }
  }

  double max_score() const { return max_score_; }

 private:
  // With few rows, reading K and V from memory is most of the work. The products hide that wait and a scan does not,
  // so the scan comes second and finds them in the cache. Heads are seldom wild.
  void ComputeThenInspectHead(const Block& block) {
    const HeadFacts hoped{.tame = true, .row_budgets = MayHaveRowBudgets(attention_, batch_, expected_.allow)};
    const double score = ExpectBlock(attention_, arithmetic_, block, hoped, expected_);
    head_ = InspectHead(attention_, batch_, kv_head_, expected_.allow);
    for (int r = 0; r < block.count && !head_.row_budgets; ++r) expected_.rows[block.rows[r]].row_budget = kInfinity;
    if (head_.tame) return Note(score);
    for (int r = 0; r < block.count; ++r) {
      ExpectedRow& row = expected_.rows[block.rows[r]];
      row = {.batch = row.batch, .head = row.head, .query = row.query};
      for (ExpectedOutput& output : expected_) {
        for (double* values : {output.Exact(block.rows[r]), output.Budget(block.rows[r])})
          std::fill_n(values, output.width, 0);
      }
    }
    ExpectBlock(attention_, arithmetic_, block, head_, expected_);
  }

  void Note(double score) { max_score_ = std::max(max_score_, score); }

  const Attention& attention_;
  const Arithmetic arithmetic_;
  const OracleOptions& options_;
  Expected& expected_;
  int64_t batch_ = -1, kv_head_ = -1;
  HeadFacts head_;
  double max_score_ = 0;
};

void ComputeOnThreads(const Attention& attention, const OracleOptions& options, int threads, Expected& expected) {
  std::vector<Block> blocks;
  ForEachBlock(attention, expected.rows, BlockRows(attention), [&](const Block& block) { blocks.push_back(block); });
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    Worker worker(attention, options, expected);
    for (size_t i = next++; i < blocks.size(); i = next++) worker.Compute(blocks[i]);
    return worker.max_score();
  };
  std::vector<std::future<double>> others;
  for (size_t i = 1; i < std::min<size_t>(threads, blocks.size()); ++i) {
    others.push_back(std::async(std::launch::async, work));
  }
  expected.max_score = work();
  for (auto& other : others) expected.max_score = std::max(expected.max_score, other.get());
}

}  // namespace

void Expected::Allocate(const Attention& attention) {
  for (const Output& output : kForwardOutputs) {
    const size_t count = rows.size() * attention.Width(output);
    at(output.id) = {attention.Width(output), std::vector<double>(count), std::vector<double>(count)};
  }
}

bool FastOraclesTake(const Attention& attention) {
  const auto is_beyond = [&](const Field& field) {
    return field.effect == Field::kOther && !field.IsDefault({.options = attention.options});
  };
  return std::ranges::none_of(OptionFields(), is_beyond);
}

Expected Expect(const Attention& attention, const OutputAllowances& allow, OracleOptions options) {
  options.exact |= !FastOraclesTake(attention);
  const auto forward = [&](Allowances under) {
    Expected expected{.allow = under};
    ChooseRows(attention, options.all_rows ? kInfinity : kSampleAbove, expected, options.suspect);
    return ExpectRows(attention, std::move(expected), options);
  };
  // Each output gets the budget that it would have if all of them had its allowances.
  Expected expected = forward(allow[kOut]);
  OutputSet left;
  for (const Output& output : kOutputs) left[output.id] = attention.Has(output);
  for (const Output& first : kOutputs) {
    if (!left[first.id]) continue;
    OutputSet alike;
    for (const Output& output : kOutputs) alike[output.id] = left[output.id] && allow[output.id] == allow[first.id];
    left &= ~alike;
    const Expected other = alike[kOut] ? Expected() : forward(allow[first.id]);
    for (size_t row = 0; alike[kLse] && row < other.rows.size(); ++row)
      *expected[kLse].Budget(row) = other.rows[row].decided ? *other[kLse].Budget(row) : kInfinity;
    if ((alike & kEveryGradient).any())
      ExpectGradients(attention, alike[kOut] ? expected : other, alike, options, expected.gradients);
  }
  return expected;
}

Expected ExpectRows(const Attention& attention, Expected expected, OracleOptions options) {
  options.exact |= !FastOraclesTake(attention);
  expected.Allocate(attention);
  if (expected.rows.empty()) return expected;

  const auto rows = static_cast<double>(expected.rows.size());
  const auto least_rows = static_cast<double>(kFewRows * attention.batch() * attention.kv_heads());
  const double work = (options.exact ? rows * kExactSlowdown : std::max(rows, least_rows)) *
                      static_cast<double>(attention.k.shape[2]) * KeyWork(attention);
  const auto threads = static_cast<int>(std::min<double>(options.threads, work / kWorkPerThread));
  if (threads > 1) {
    ComputeOnThreads(attention, options, threads, expected);
  } else {
    Worker worker(attention, options, expected);
    ForEachBlock(attention, expected.rows, BlockRows(attention), [&](const Block& block) { worker.Compute(block); });
    expected.max_score = worker.max_score();
  }
  return expected;
}

void Audit(const Attention& attention, const Expected& expected, size_t row, Mantissa bits) {
  const ExpectedRow& fast = expected.rows.at(row);
  Expected slow{.rows = {{.batch = fast.batch, .head = fast.head, .query = fast.query}}};
  slow.Allocate(attention);
  ExactRow(attention, Arithmetic(attention, expected.allow),
           InspectHead(attention, fast.batch, attention.KvHead(fast.head), expected.allow), slow, 0, bits);
  const ExpectedRow& exact = slow.rows[0];

  const auto disagreement = [&](const std::string& what) {
    return InternalError("the f64 and multiprecision oracles disagree at batch {}, head {}, query {}: {}", fast.batch,
                         fast.head, fast.query, what);
  };
  if (fast.live != exact.live || fast.empty != exact.empty || fast.nan != exact.nan) {
    throw disagreement("they class the row differently");
  }
  if (!fast.decided) return;
  if (!(fast.row_budget >= (1 - kAuditShare) * exact.row_budget)) {
    throw disagreement(fmt::format("the row's budget is {} or {}", fast.row_budget, exact.row_budget));
  }
  for (const Output& output : kForwardOutputs) {
    const double *value = expected[output.id].Exact(row), *budget = expected[output.id].Budget(row);
    for (int64_t d = 0; d < attention.Width(output); ++d) {
      const double want = slow[output.id].exact[d];
      if (std::fabs(value[d] - want) <= kAuditShare * budget[d]) continue;
      throw disagreement(
          fmt::format("{}[{}] is {} or {}, with a budget of {}", output.name, d, value[d], want, budget[d]));
    }
  }
}

double AuditWork(const Attention& attention, const ExpectedRow& row) {
  std::vector<KeyRange> ranges;
  AppendKeyRanges(attention, row, ranges);
  double keys = 4;  // The logarithm costs as much as a few keys.
  for (const KeyRange& range : ranges) keys += static_cast<double>(range.end - range.begin);
  const double tameness = static_cast<double>(attention.KvLen(row.batch) * (attention.head_dim() + attention.v_dim()));
  return keys * KeyWork(attention) * kExactSlowdown + tameness;
}

}  // namespace attnfuzz
