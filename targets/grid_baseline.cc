// What a conventional test suite finds in the kernels named on the command line: a fixed grid of normal half-precision
// inputs, judged by allclose and by the rule "at most twice the error of eager attention". Prints JSON.
#include <fmt/format.h>

#include <cmath>
#include <deque>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "harness/trial.h"

namespace attnfuzz {
namespace {

constexpr double kTolerance = 1e-2;  // Absolute and relative.

std::vector<Case> Grid() {
  std::vector<Case> cases;
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const int64_t length : {64, 128, 512}) {
      for (const int64_t head_dim : {64, 128}) {
        for (const Causal causal : {Causal::kNone, Causal::kTopLeft}) {
          for (const int64_t kv_heads : {4, 2})
            cases.push_back({dtype, length < 512 ? 2 : 1, 4, kv_heads, length, length, head_dim, {causal}});
        }
      }
    }
  }
  return cases;
}

bool AllClose(const Expected& expected, const Tensor& out) {
  for (size_t r = 0; r < expected.rows.size(); ++r) {
    const ExpectedRow& row = expected.rows[r];
    for (int64_t d = 0; d < expected[kOut].width; ++d) {
      const double want = expected[kOut].Exact(r)[d], got = out.Get(row.batch, row.head, row.query, d);
      if (!(std::abs(got - want) <= kTolerance * (1 + std::abs(want)))) return false;
    }
  }
  return true;
}

json RunGrid(const std::vector<std::string>& names) {
  Kernel eager(Settings::Parse("zoo.ok_low_scores", {}));  // Rounds its scores and weights, as eager attention does.
  std::deque<Trial> trials;
  std::vector<double> baselines;
  for (const Case& c : Grid()) baselines.push_back(trials.emplace_back(c).Run(eager).value().figures[kOut].max_error);

  json verdicts;
  for (const std::string& name : names) {
    Kernel kernel(Settings::Parse(name, {}));
    bool allclose = false, twice = false;
    for (size_t n = 0; n < trials.size() && !(allclose && twice); ++n) {
      const std::optional<Result> result = trials[n].Run(kernel);
      if (!result || result->verdict == Verdict::kRefused) continue;
      // Such a suite has no guards, but it does notice a crash, an error or an element that was never written.
      const bool silent_damage = result->verdict == Verdict::kMemory && !result->is_unwritten;
      if (silent_damage) continue;
      const bool broken = result->outputs.empty() || result->verdict == Verdict::kNonfinite;
      allclose |= broken || !AllClose(trials[n].Answer(0, kernel), result->outputs[0][kOut]);
      twice |= broken || result->figures[kOut].max_error > 2 * baselines[n];
    }
    verdicts[name] = {{"allclose", allclose}, {"twice", twice}};
  }
  return verdicts;
}

}  // namespace
}  // namespace attnfuzz

int main(int argc, char** argv) { fmt::print("{}\n", attnfuzz::RunGrid({argv + 1, argv + argc}).dump()); }
