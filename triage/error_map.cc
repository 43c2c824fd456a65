#include "triage/error_map.h"

#include <algorithm>
#include <cmath>

namespace attnfuzz {

std::vector<std::vector<float>> ErrorMap(Trial& trial, const Kernel& kernel, const Result& result) {
  constexpr int64_t kMaxCells = 24;
  constexpr double kBroken = 1e6;
  if (result.step >= result.outputs.size()) return {};
  const Expected& expected = trial.Answer(result.step, kernel.rules().allow, kernel);
  const Output& output = result.outputs[result.step];
  const int64_t rows = std::ssize(expected.rows), width = expected.v_dim;
  const int64_t down = std::min(rows, kMaxCells), across = std::min(width, kMaxCells);
  std::vector<std::vector<float>> map(down, std::vector<float>(across));
  for (int64_t r = 0; r < rows; ++r) {
    const ExpectedRow& row = expected.rows[r];
    const double lse = row.decided && output.lse
                           ? std::abs(output.lse.Get(row.batch, row.head, row.query) - row.lse) / row.lse_budget
                           : 0;
    double squares = 0;
    for (int64_t d = 0; row.decided && result.verdict == Verdict::kInaccurate && d < width; ++d)
      squares += std::pow(output.out.Get(row.batch, row.head, row.query, d) - expected.out[r * width + d], 2);
    const double length = std::sqrt(squares) / row.row_budget;
    for (int64_t d = 0; d < width; ++d) {
      const double got = output.out.Get(row.batch, row.head, row.query, d);
      double ratio = row.decided ? std::abs(got - expected.out[r * width + d]) / expected.budget[r * width + d] : 0;
      if (!(lse <= 1)) ratio = std::isnan(lse) ? kBroken : std::max(ratio, lse);  // A wrong LSE marks its whole row.
      if (length > 1) ratio = std::max(ratio, length);                            // So does too long an error.
      const bool stray = row.empty && got != 0 && result.verdict == Verdict::kEmptyRow;
      if ((row.live && !std::isfinite(got)) || stray || (row.nan && result.verdict == Verdict::kNanHidden))
        ratio = kBroken;
      float& cell = map[r * down / rows][d * across / width];
      cell = std::max(cell, static_cast<float>(std::round(std::min(ratio, kBroken) * 64) / 64));
    }
  }
  return map;
}

}  // namespace attnfuzz
