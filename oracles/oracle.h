// The right answer to a call, and the most that a kernel's declared roundings can move it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cases/attention.h"
#include "oracles/rules.h"

namespace attnfuzz {

struct ExpectedRow {
  int64_t batch = 0, head = 0, query = 0;
  bool live = false;     // Sees a key and has tame inputs: must be finite.
  bool decided = false;  // Live, and must be within its budget.
  bool empty = false;    // Sees no key.
  bool nan = false;      // Sees a key with a NaN in its query: must show a NaN.
  // For the length of the error over all channels. Infinite unless the row is live and its head has row budgets.
  double row_budget = kInfinity;
  double max = 0, keys = 0;  // Of a live row, for the backward pass: its largest score, and how many it has.
};

struct ExpectedOutput {
  int64_t width = 0;
  // [rows, width], and 0 in a row that is not live. An infinite budget asks nothing.
  std::vector<double> exact, budget;

  double* Exact(size_t row) { return exact.data() + row * width; }
  double* Budget(size_t row) { return budget.data() + row * width; }
  const double* Exact(size_t row) const { return exact.data() + row * width; }
  const double* Budget(size_t row) const { return budget.data() + row * width; }
};

// Both are row-major, in the gradient's shape. An infinite budget asks nothing, not even a finite value. The answer is
// NaN where the inputs are not tame or a sample has left it out.
struct ExpectedGradient {
  Tensor exact /* f64 */, budget /* f32 */;
};

struct Expected : std::array<ExpectedOutput, kForwardOutputs.size()> {
  Allowances allow = 0;           // Those of `out`.
  std::vector<ExpectedRow> rows;  // Ordered by batch, head and query. None lies past its sequence's length.
  bool sampled = false;           // Some rows of the call are left out.
  double max_score = 0;           // The largest |q.k x scale| of a visible key in the live rows.

  std::array<ExpectedGradient, kOutputCount> gradients;  // Those that the call has.

  // Makes room for the rows in each output of the forward pass.
  void Allocate(const Attention& attention);
};

struct OracleOptions {
  bool exact = false;     // Multiprecision throughout, not f64.
  bool all_rows = false;  // Never sample.
  int threads = 1;        // At most. The result does not depend on it.
  // Called often and on any of the threads. What it throws ends the call.
  void (*poll)() = [] {};
  // The kernel need not give zeros in a row that sees no key, so nothing is asked of the gradients that it reaches.
  bool wild_empty_rows = false;
  std::optional<int64_t> suspect;  // A key head that a sample must have. See SuspectKeyHead.
};

// Above this many multiply-adds on visible keys, each key's exponential and budget counting as 64, Expect judges a
// sample of rows of about this cost.
inline constexpr double kSampleAbove = 0x1p32;

// The SIMD and CUDA oracles decline an option that acts neither on the band nor on the score. The exact one takes all.
bool FastOraclesTake(const Attention& attention);

// Memory never grows with q_len x kv_len. A sample depends only on the shape and the rules of visibility, and has the
// first, last and tile-edge rows. With a backward pass it has whole key heads.
Expected Expect(const Attention& attention, const OutputAllowances& allow, OracleOptions options = {});

// The forward pass alone, for the rows that `expected` lists and under its allowances. The query heads of a key head
// need the same queries.
Expected ExpectRows(const Attention& attention, Expected expected, OracleOptions options = {});

inline constexpr double kAuditShare = 1e-6;

// Of the second oracle's numbers. On x86, long double has 64 bits and is computed in hardware.
enum class Mantissa { k113, kLongDouble };
// Recomputes `expected.rows[row]` in multiprecision. Throws InternalError if a decided value differs from it by more
// than that share of its budget.
void Audit(const Attention& attention, const Expected& expected, size_t row, Mantissa bits = Mantissa::k113);

// What Audit costs on that row, in the multiply-adds that Expect does in the same time.
double AuditWork(const Attention& attention, const ExpectedRow& row);

}  // namespace attnfuzz
