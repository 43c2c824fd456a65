#include "cli/recorded.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cases/recipe/case_text.h"
#include "cli/output/finding_text.h"
#include "cli/output/summary.h"
#include "harness/answer.h"
#include "oracles/sample.h"
#include "triage/fits.h"

namespace attnfuzz {
namespace {

constexpr double kLongRow =
    0x1p20;  // Multiply-adds. Explaining a shorter one takes no time that a person would notice.

Tensor Filled(const std::vector<int64_t>& shape, double value) {
  const Tensor tensor = Tensor::Uninitialized(DType::kF64, shape);
  std::fill_n(reinterpret_cast<double*>(tensor.data), tensor.Count(), value);
  return tensor;
}

bool AreZerosRight(const Expected& expected, const Outputs& outputs) {
  const auto is_judged = [](const ExpectedRow& row) { return row.live || row.empty || row.nan; };
  const auto is_zero = [&](const Output& output) {
    const Tensor& exact = expected.gradients[output.id].exact;
    const std::span values(reinterpret_cast<const double*>(exact.data), outputs[output.id] ? exact.Count() : 0);
    return std::ranges::all_of(values, std::logical_not());
  };
  return std::ranges::all_of(expected[kOut].exact, std::logical_not()) &&
         std::ranges::all_of(expected.rows, is_judged) && std::ranges::all_of(kGradients, is_zero);
}

}  // namespace

Rules RulesOf(const Recording& recording, const Settings& settings) {
  Rules rules{settings.texts.contains("allow") ? settings.allow : ParseAllowances(recording.allow)};
  if (settings.empty_rows || !recording.empty_rows.empty()) {
    rules.empty_rows = settings.empty_rows ? *settings.empty_rows : ParseEmptyRows(recording.empty_rows);
  }
  rules.padded_rows = settings.padded_rows.value_or(EmptyRows::kAny);
  return rules;
}

Judged JudgeRecording(const Recording& recording, const Rules& rules, const Settings& settings, Depth depth) {
  const Attention& attention = recording.call.attention;
  if (depth == Depth::kVerdict && settings.all_rows && DenseWork(attention) > 4 * kSampleAbove) {
    Settings sampled = settings;
    sampled.all_rows = false;
    if (Judged judged = JudgeRecording(recording, rules, sampled, depth); IsFailure(judged.result.verdict))
      return judged;
  }
  const Criteria criteria(settings, rules);
  Trial trial(std::vector{recording.call});
  Judged judged;
  const Judgement judgement = trial.Check(0, recording.outputs, criteria, &judged.result);
  judged.zeros_are_right = AreZerosRight(trial.Answer(0, criteria), recording.outputs);
  const bool hurries =
      depth == Depth::kPrompt && static_cast<double>(attention.k.shape[2]) * KeyWork(attention) > kLongRow;
  if (depth != Depth::kVerdict && IsFailure(judged.result.verdict))
    trial.Confirm(criteria, judged.result, hurries ? Mantissa::kLongDouble : Mantissa::k113);
  if (recording.damage)
    std::tie(judged.result.verdict, judged.result.message) = std::pair(Verdict::kMemory, *recording.damage);
  if (depth == Depth::kVerdict || !judged.result.IsBeyondBudget()) return judged;
  const auto fitting =
      FittingAllowances(trial, recording.outputs, judgement, criteria, hurries ? DenseWork(attention) : kInfinity);
  judged.fits_untried = !fitting;
  for (const OutputAllowances& added : fitting.value_or(std::vector<OutputAllowances>()))
    judged.fits.push_back(AllowanceNames(added));
  return judged;
}

json JudgedJson(const Recording& recording, const Case& shape, const Judged& judged) {
  const Result& result = judged.result;
  const std::optional<OutputId> output = OutputOf(result.Detail());
  json object = OutcomeJson(result);
  object.update({{"case", CaseJson(shape)},
                 {"description", Describe(shape)},
                 {"output", IsFailure(result.verdict) && output ? json(kOutputs[*output].name) : json()},
                 {"sampled", result.sampled},
                 {"detail", result.Detail()},
                 {"fit_sets", judged.fits},
                 {"zeros_are_right", judged.zeros_are_right},
                 {"ignored", recording.ignored}});
  return object;
}

Answer AnswerOf(const Attention& attention, const Settings& settings) {
  OracleOptions options = OracleOptionsOf({settings, {}});
  options.all_rows = true;
  const Expected expected = Expect(attention, settings.allow, options);
  Answer answer{.row_budget = Filled(attention.Shape(kOutputs[kLse]), kInfinity)};
  for (const Output& output : kGradients) {
    if (!attention.Has(output)) continue;
    answer.exact[output.id] = expected.gradients[output.id].exact;
    answer.budget[output.id] = expected.gradients[output.id].budget.As(DType::kF64);
  }
  for (const Output& output : kForwardOutputs) {
    const OutputId id = output.id;
    answer.exact[id] = Filled(attention.Shape(output), 0);
    answer.budget[id] = Filled(attention.Shape(output), kInfinity);
    for (size_t n = 0; n < expected.rows.size(); ++n) {
      const ExpectedRow& row = expected.rows[n];
      const auto at = [&](const Tensor& tensor) {
        return reinterpret_cast<double*>(tensor.At(row.batch, row.head, row.query));
      };
      for (int64_t d = 0; d < expected[id].width; ++d) {
        at(answer.exact[id])[d] = row.empty && output.is_logarithm ? -kInfinity
                                  : row.nan                        ? kNan
                                                                   : expected[id].Exact(n)[d];
        if (row.decided || (row.empty && id == kOut)) at(answer.budget[id])[d] = expected[id].Budget(n)[d];
      }
      if (row.decided) *at(answer.row_budget) = row.row_budget;
    }
  }
  return answer;
}

void AddAnswer(const Call& call, const Answer& answer, Arrays& arrays) {
  for (const Output& output : kOutputs) {
    if (!call.attention.Has(output)) continue;
    const std::string suffix = output.id == kOut ? "" : fmt::format("_{}", output.name);
    arrays.tensors["answer" + suffix] = AsRecorded(call, output, answer.exact[output.id]);
    arrays.tensors["budget" + suffix] = AsRecorded(call, output, answer.budget[output.id], kInfinity);
  }
  arrays.tensors["budget_row"] = AsRecorded(call, kOutputs[kLse], answer.row_budget);
}

}  // namespace attnfuzz
