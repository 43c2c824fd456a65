// What both oracles of the backward pass do alike: all that concerns a row, a sink or a whole key head.
#pragma once

#include <span>

#include "oracles/block.h"
#include "oracles/gradients/budget.h"

namespace attnfuzz {

// A line's errors under `low-sums` depend on all of its weights, so an oracle then goes through a key head three times.
struct Pass {
  bool counts, weighs, sums;  // Line::terms and total, Line::heavy, and the gradients themselves.

  // Does its part for one weight of a line. Returns what the sum adds to that weight's error.
  double Take(const GradientArithmetic& c, double top, Line& line) const;
};
std::span<const Pass> PassesOf(const Arithmetic& c);

// One query, during one pass.
struct BackwardRow {
  using Formula = plain::TermBudget<ScalarMath>;

  bool tame = false;  // It is live or empty, with a tame dout.
  Formula::Softmax softmax{0, kInfinity, 0};
  double keys = 0, query_error = 0, key_error = 0;
  Formula::Bounded delta{0, 0};
  // The oracle gathers these over the keys: the errors of P, DeltaError, and the highest top of Bias.
  double moved = 0, delta_error = 0, highest = 0;

  bool weighs() const { return softmax.lse < kInfinity; }
};

// One call under one set of allowances. Threads may work on different rows at once.
class Backward {
 public:
  Backward(const Attention& attention, const Expected& forward, OutputSet wanted, const OracleOptions& options,
           std::array<ExpectedGradient, kOutputCount>& gradients);

  // Reads the row's Q and dout. They are zeros unless it weighs.
  BackwardRow Begin(size_t index, double* q, double* dout) const;
  // After TermBudget::Weigh has had all keys: adds the sink, and completes the error of delta.
  void Settle(size_t index, const Pass& pass, BackwardRow& row);
  // After TermBudget::Bias has: decides whether anything is asked of the row.
  void End(size_t index, const BackwardRow& row);

  Line& LineOf(size_t index) { return rows_[index].line; }  // Of dQ.
  LineBudget BudgetOf(OutputId output, int64_t batch, const Line& line) const;
  // Where a row of a gradient goes.
  std::pair<double*, float*> RowOf(OutputId output, int64_t batch, int64_t head, int64_t token) const;

  // Whether a key head's K and V are tame, also those that no query reaches, and their largest magnitude if so.
  std::optional<double> LargestKey(const Block& block) const;
  // Takes back what cannot be asked of a key head, once an oracle has written it or if it is not tame.
  void EndHead(std::span<const Block> blocks, bool tame);
  // Takes back what lies in no such head, and sums the sinks' gradient.
  void EndCall();

  const Attention& attention;
  const GradientArithmetic c;
  const Expected& forward;
  const OutputSet wanted;
  const OracleOptions& options;

 private:
  struct Row {
    bool tame = false, asked = false;
    Line line;
    BackwardRow::Formula::Bounded sink{0, 0};
  };

  // Some rows of one head get no budget, and with `answer` that value.
  void AskNothing(OutputId output, int64_t batch, int64_t head, KeyRange tokens, std::optional<double> answer) const;
  void SumSinks(const std::vector<bool>& judged);

  std::array<ExpectedGradient, kOutputCount>& gradients_;
  std::vector<Row> rows_;
};

// Each writes the rows of dQ, dK and dV that belong to one tame key head, given all its blocks.
void ExactHeadGradients(Backward& backward, std::span<const Block> blocks);
void FastHeadGradients(Backward& backward, std::span<const Block> blocks, double largest_key, int threads);

// Frees what FastHeadGradients keeps between calls on this thread, if it is large.
void TrimGradientMemory();

}  // namespace attnfuzz
