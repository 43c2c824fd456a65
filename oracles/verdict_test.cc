#include "oracles/verdict.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "base/errors.h"
#include "cases/values/expand.h"
#include "oracles/test_cases.h"

namespace attnfuzz {
namespace {

using testing::ElementsAre;

constexpr double kInf = INFINITY, kNan = NAN;

// Rows: decided with the answer {2, 4}, empty, a NaN query, and undecided.
Attention FourKindsOfRow() {
  return Literal(DType::kF16, {{0}, {0}, {kNan}, {6e4}}, {{6e4}, {6e4}}, {{1, 3}, {3, 5}},
                 {{0, 0}, {-kInf, -kInf}, {0, 0}, {0, 0}});
}

Judgement JudgeRows(const Attention& attention, const Matrix& out, EmptyRows rule = EmptyRows::kZero) {
  return Judge(attention, Expect(attention, 0), {{OneHead(DType::kF64, out)}}, rule);
}

Tensor Answer(const Attention& attention, const Expected& expected) {
  const Tensor out = Tensor::Zeros(DType::kF64, {1, attention.q_heads(), attention.q.shape[2], attention.v_dim()});
  std::memcpy(out.data, expected[kOut].exact.data(), expected[kOut].exact.size() * sizeof(double));
  return out;
}

TEST(Judge, GivesTheFirstVerdictThatApplies) {
  const struct {
    const char* why;
    Matrix out;
    const char* verdict;
    std::vector<size_t> failed_rows;
    EmptyRows rule = EmptyRows::kZero;
  } rows[] = {
      {"an undecided row may hold any number", {{2, 4}, {0, -0.0}, {1, kNan}, {99, 99}}, "pass", {}},
      {"but no infinity", {{2, 4}, {0, 0}, {1, kNan}, {kInf, 0}}, "nonfinite", {3}},
      {"NaN outranks the rest", {{9, 4}, {1, 0}, {1, 1}, {0, kNan}}, "nonfinite", {0, 1, 2, 3}},
      {"then the budget", {{2, 4.1}, {1, 0}, {1, 1}, {0, 0}}, "over-budget", {0, 1, 2}},
      {"then empty rows", {{2, 4}, {0, 1e-30}, {1, 1}, {0, 0}}, "empty-row", {1, 2}},
      {"NaN is not zero", {{2, 4}, {kNan, kNan}, {1, kNan}, {0, 0}}, "empty-row", {1}},
      {"infinity is not NaN", {{2, 4}, {0, 0}, {kInf, 1}, {0, 0}}, "nan-hidden", {2}},
      {"the rule nan", {{2, 4}, {kNan, kNan}, {1, kNan}, {0, 0}}, "pass", {}, EmptyRows::kNan},
      {"holds for the whole row", {{2, 4}, {kNan, 0}, {1, kNan}, {0, 0}}, "empty-row", {1}, EmptyRows::kNan},
      {"the rule any", {{2, 4}, {kInf, 7}, {1, kNan}, {0, 0}}, "pass", {}, EmptyRows::kAny},
  };
  for (const auto& row : rows) {
    const Judgement judgement = JudgeRows(FourKindsOfRow(), row.out, row.rule);
    EXPECT_EQ(Name(judgement.verdict), row.verdict) << row.why;
    EXPECT_EQ(judgement.failed_rows, row.failed_rows) << row.why;
    EXPECT_EQ(std::isinf(judgement.figures.ratio), judgement.verdict == Verdict::kNonfinite) << row.why;
  }
}

TEST(Judge, FailsJustAboveTheBudgetAndNamesTheElement) {
  const Attention attention = Literal(DType::kF16, {{0}}, {{0}}, {{1, 2, 3, 4, 5, 6, 7, 8, 9}});
  const Expected expected = Expect(attention, 0);
  for (const int64_t channel : {2, 8}) {
    for (const double share : {0.999, 1.001}) {
      const Tensor out = Answer(attention, expected);
      Store(out.dtype, out.At(0, 0, 0, channel),
            expected[kOut].exact[channel] - share * expected[kOut].budget[channel]);
      const Judgement judgement = Judge(attention, expected, {{out}}, EmptyRows::kZero);
      EXPECT_EQ(judgement.verdict, share < 1 ? Verdict::kPass : Verdict::kOverBudget);
      EXPECT_NEAR(judgement.figures.ratio, share, 1e-9);
      EXPECT_NEAR(judgement.figures[kOut].max_error, share * expected[kOut].budget[channel], 1e-12);
      EXPECT_THAT(judgement.worst.value().index, ElementsAre(0, 0, 0, channel));
      EXPECT_EQ(judgement.worst->want, channel + 1);
    }
  }
}

TEST(Judge, IsUndecidedWhereZerosWouldPass) {
  const Judgement cancelled = JudgeRows(Literal(DType::kF16, {{0}}, {{0}, {0}}, {{1}, {-1}}), {{0}});
  EXPECT_EQ(cancelled.verdict, Verdict::kUndecided);
  const Judgement unresolved = JudgeRows(Literal(DType::kF16, {{6e4}}, {{6e4}, {6e4}}, {{1}, {1}}), {{1}});
  EXPECT_EQ(unresolved.verdict, Verdict::kUndecided);
  EXPECT_EQ(unresolved.figures.ratio, 0);
  EXPECT_TRUE(std::isnan(unresolved.figures[kOut].rms));
  EXPECT_FALSE(unresolved.worst);
}

TEST(Judge, ChecksTheLseOfDecidedRowsOnly) {
  const Attention attention = FourKindsOfRow();
  const auto judge = [&](double lse) {
    const Outputs output{{OneHead(DType::kF16, {{2, 4}, {0, 0}, {kNan, 0}, {0, 0}}),
                          OneHead(DType::kF32, {{lse}, {kNan}, {kNan}, {kInf}})}};
    return Judge(attention, Expect(attention, 0), output, EmptyRows::kZero);
  };
  EXPECT_EQ(judge(std::log(2)).verdict, Verdict::kPass);
  EXPECT_EQ(judge(-kInf).verdict, Verdict::kNonfinite);
  const Judgement base_two = judge(1);
  EXPECT_EQ(base_two.verdict, Verdict::kOverBudget);
  EXPECT_EQ(base_two.worst.value().output, kLse);
  EXPECT_GT(base_two.figures[kLse].ratio, 1);
  EXPECT_LT(base_two.figures[kOut].ratio, 1);
  EXPECT_NEAR(base_two.figures[kLse].max_error, 1 - std::log(2), 1e-12);
}

TEST(Judge, MeasuresRoundingAndTruncation) {
  const Attention attention =
      Expand({.dtype = DType::kBF16, .q_heads = 2, .kv_heads = 2, .q_len = 64, .kv_len = 9, .head_dim = 35}).attention;
  const Expected expected = Expect(attention, 0);
  const Tensor rounded = Answer(attention, expected).As(DType::kBF16);
  const Figures perfect = Judge(attention, expected, {{rounded}}, EmptyRows::kZero).figures;
  EXPECT_NEAR(perfect[kOut].rms, 1, 1e-6);
  EXPECT_NEAR(perfect[kOut].bias, 0, 0.05);
  EXPECT_TRUE(std::isnan(perfect[kLse].max_error));

  const Tensor wide_and_strided = rounded.Transposed(1, 3).As(DType::kF32).Transposed(1, 3);
  EXPECT_EQ(Judge(attention, expected, {{wide_and_strided}}, EmptyRows::kZero).figures[kOut].rms, perfect[kOut].rms);

  const Tensor truncated = Answer(attention, expected);
  for (size_t i = 0; i < expected[kOut].exact.size(); ++i) {
    const auto high_bits = std::bit_cast<uint32_t>(static_cast<float>(expected[kOut].exact[i])) >> 16;
    Store(DType::kF64, truncated.data + i * sizeof(double), Bf16ToFloat(high_bits));
  }
  const Figures lossy = Judge(attention, expected, {{truncated}}, EmptyRows::kZero).figures;
  EXPECT_NEAR(lossy[kOut].rms, 2, 0.15);
  EXPECT_LT(lossy[kOut].bias, -1);
}

TEST(Judge, GivesExactAnswersAScaleFromTheSpacing) {
  const Attention attention = Literal(DType::kF16, {{0}}, {{0}}, {{-1.5}});
  EXPECT_EQ(JudgeRows(attention, {{-1.5}}).figures[kOut].rms, 0);
  const Figures one_step_out = JudgeRows(attention, {{-1.5 - 0x1p-10}}).figures;
  EXPECT_EQ(one_step_out[kOut].rms, 4);
  EXPECT_EQ(one_step_out[kOut].bias, 4);
}

TEST(Judge, WantsLiveRowsOutsideTheSampleFinite) {
  const Attention attention = FourKindsOfRow();
  Expected sample = Expect(attention, 0);
  sample.rows.resize(1);
  sample.sampled = true;
  const auto judge = [&](double last) {
    const Tensor out = OneHead(DType::kF16, {{2, 4}, {kNan, kNan}, {kNan, kNan}, {0, last}});
    return Judge(attention, sample, {{out}}, EmptyRows::kNan);
  };
  EXPECT_EQ(judge(99).verdict, Verdict::kPass);
  const Judgement judgement = judge(kInf);
  EXPECT_EQ(judgement.verdict, Verdict::kNonfinite);
  EXPECT_EQ(judgement.worst.value().row, sample.rows.size());
  EXPECT_THAT(judgement.worst->index, ElementsAre(0, 0, 3, 1));
}

TEST(Judge, RejectsAnOutputOfAnotherShape) { EXPECT_THROW(JudgeRows(FourKindsOfRow(), {{2, 4}}), InternalError); }

TEST(Verdict, NamesRoundTrip) {
  for (int i = 0; i < kVerdictCount; ++i) EXPECT_EQ(ParseVerdict(Name(Verdict{i})), Verdict{i});
  EXPECT_EQ(Name(Verdict::kAcceptedInvalid), "accepted-invalid");
  EXPECT_EQ(Name(Verdict::kInaccurate), "inaccurate");
  EXPECT_FALSE(ParseVerdict("fine"));
}

}  // namespace
}  // namespace attnfuzz
