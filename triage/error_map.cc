#include "triage/error_map.h"

#include <algorithm>
#include <cmath>

#include "oracles/gradients/verdict.h"

namespace attnfuzz {

namespace {

constexpr int64_t kMaxCells = 24;
constexpr double kBroken = 1e6;

void Raise(float& cell, double ratio) {
  cell = std::max(cell, static_cast<float>(std::round(std::min(ratio, kBroken) * 64) / 64));
}

std::vector<std::vector<float>> GradientMap(const Attention& attention, const Output& output,
                                            const ExpectedGradient& expected, const Tensor& got) {
  int64_t rows = 0, r = 0;
  ForEachGradientRow(attention, output, [&](int64_t, int64_t, int64_t) { ++rows; });
  const int64_t width = attention.Width(output), down = std::min(rows, kMaxCells), across = std::min(width, kMaxCells);
  std::vector<std::vector<float>> map(down, std::vector<float>(across));
  ForEachGradientRow(attention, output, [&](int64_t b, int64_t h, int64_t token) {
    for (int64_t d = 0; d < width; ++d)
      Raise(map[r * down / rows][d * across / width], GradientRatio(expected, got, {b, h, token, d}));
    ++r;
  });
  return map;
}

}  // namespace

std::vector<std::vector<float>> ErrorMap(Trial& trial, const Kernel& kernel, const Result& result,
                                         std::optional<OutputId> gradient) {
  if (result.step >= result.outputs.size()) return {};
  const Expected& expected = trial.Answer(result.step, kernel);
  const Outputs& output = result.outputs[result.step];
  if (gradient && output[*gradient])
    return GradientMap(trial.calls()[result.step].attention, kOutputs[*gradient], expected.gradients[*gradient],
                       output[*gradient]);
  const int64_t rows = std::ssize(expected.rows), width = expected[kOut].width;
  const int64_t down = std::min(rows, kMaxCells), across = std::min(width, kMaxCells);
  std::vector<std::vector<float>> map(down, std::vector<float>(across));
  for (int64_t r = 0; r < rows; ++r) {
    const ExpectedRow& row = expected.rows[r];
    double others = 0;  // A wrong element of another output marks its whole row, and so does too long an error.
    for (size_t id = kOut + 1; row.decided && id < kForwardOutputs.size(); ++id) {
      for (int64_t d = 0; output[id] && d < expected[id].width; ++d) {
        const double error = std::abs(output[id].Get(row.batch, row.head, row.query, d) - expected[id].Exact(r)[d]);
        if (!(error <= expected[id].Budget(r)[d]))
          others = std::max(others, std::fmin(error / expected[id].Budget(r)[d], kBroken));
      }
    }
    double squares = 0;
    for (int64_t d = 0; row.decided && result.verdict == Verdict::kInaccurate && d < width; ++d)
      squares += std::pow(output[kOut].Get(row.batch, row.head, row.query, d) - expected[kOut].Exact(r)[d], 2);
    const double length = std::sqrt(squares) / row.row_budget;
    for (int64_t d = 0; d < width; ++d) {
      const double got = output[kOut].Get(row.batch, row.head, row.query, d);
      double ratio = row.decided ? std::abs(got - expected[kOut].Exact(r)[d]) / expected[kOut].Budget(r)[d] : 0;
      ratio = std::max({ratio, others, length > 1 ? length : 0});
      const bool stray = row.empty && got != 0 && result.verdict == Verdict::kEmptyRow;
      if ((row.live && !std::isfinite(got)) || stray || (row.nan && result.verdict == Verdict::kNanHidden))
        ratio = kBroken;
      Raise(map[r * down / rows][d * across / width], ratio);
    }
  }
  return map;
}

}  // namespace attnfuzz
