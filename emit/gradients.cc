#include "emit/gradients.h"

#include "emit/row_numbers.h"
#include "oracles/gradients/verdict.h"

namespace attnfuzz {

void AddGradient(ScriptCall& call, const Output& output, const ExpectedGradient& expected, const Tensor& got,
                 const std::optional<Worst>& worst, const Settings& settings) {
  const Attention& a = call.call.attention;
  const RowNumbers numbers(call, output);
  ScriptAnswer& answer = call.answers[output.id];
  const auto add = [&](const std::array<int64_t, 4>& index, double budget) {
    const auto [b, h, token, d] = index;
    answer.rows.push_back(numbers.Of({b, h, token}) * a.Width(output) + d);
    answer.exact.push_back(expected.exact.Get(b, h, token, d));
    answer.budget.push_back(settings.track_only ? kAnyFiniteError : budget);
  };

  const bool has_worst = worst && worst->output == output.id;
  if (has_worst && worst->padded) add(worst->index, 0);
  const int64_t room = kMaxAnswerElements / 4, every = settings.all_rows ? 1 : (expected.exact.Count() / room) | 1;
  int64_t count = 0, failed = 0;
  ForEachGradientRow(a, output, [&](int64_t b, int64_t h, int64_t token) {
    for (int64_t d = 0; d < a.Width(output); ++d) {
      const std::array index{b, h, token, d};
      const double budget = expected.budget.Get(b, h, token, d);
      if (budget == kInfinity) continue;
      const bool shows = got && GradientRatio(expected, got, index) > 1 && failed++ < room / 2;
      if (count++ % every == 0 || shows || (has_worst && worst->index == index)) add(index, budget);
    }
  });
  call.partial |= every > 1;
}

}  // namespace attnfuzz
