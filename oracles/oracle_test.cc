#include "oracles/oracle.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <numbers>

#include "base/errors.h"
#include "cases/values/expand.h"
#include "oracles/sample.h"
#include "oracles/test_cases.h"

namespace attnfuzz {
namespace {

using std::numbers::e;
using std::numbers::ln2;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsSupersetOf;
using testing::ThrowsMessage;

constexpr double kInf = INFINITY, kNan = NAN;
constexpr DType kF16 = DType::kF16, kF32 = DType::kF32;

Attention Expanded(Case c) {
  Normalize(c);
  return Expand(c).attention;
}

// The parameter says whether the oracle is the multiprecision one.
class BothOracles : public testing::TestWithParam<bool> {
 protected:
  static Expected Of(const Attention& attention, const OutputAllowances& allow = {}) {
    return Expect(attention, allow, {.exact = GetParam()});
  }
};
INSTANTIATE_TEST_SUITE_P(Exact, BothOracles, testing::Bool());

TEST_P(BothOracles, MatchHandWorkedRows) {
  const struct {
    const char* why;
    Attention attention;
    double out, lse, max_score;
  } rows[] = {
      {"one key gives its value", Literal(kF16, {{2, 1}}, {{3, -4}}, {{7}}), 7, 2, 2},
      {"ties average", Literal(kF16, {{0}}, {{1}, {2}}, {{1}, {4}}), 2.5, ln2, 0},
      {"weights are exponentials", Literal(kF16, {{1}}, {{0}, {1}}, {{0}, {1}}), e / (1 + e), std::log(1 + e), 1},
      {"large scores do not overflow", Literal(kF32, {{-50}}, {{-20}, {-20}}, {{2}, {6}}), 4, 1000 + ln2, 1000},
      {"a bias is added", Literal(kF16, {{0}}, {{0}, {0}}, {{4}, {8}}, {{std::log(3), 0}}), 5, 2 * ln2, 0},
      {"a loud hidden key is ignored", Literal(kF16, {{1}}, {{6e4}, {1}}, {{6e4}, {3}}, {{-kInf, 0}}), 3, 1, 1},
      {"-1e4 is just a number", Literal(kF32, {{1}}, {{1e4}, {0}}, {{1}, {3}}, {{-1e4, 0}}), 2, ln2, 1e4},
  };
  for (const auto& row : rows) {
    const Expected expected = Of(row.attention);
    EXPECT_TRUE(expected.rows.at(0).decided) << row.why;
    EXPECT_NEAR(expected[kOut].exact.at(0), row.out, 1e-14) << row.why;
    EXPECT_NEAR(expected[kLse].exact[0], row.lse, 1e-12) << row.why;
    EXPECT_EQ(expected.max_score, row.max_score) << row.why;
  }
}

TEST_P(BothOracles, AlignCausalMasksAndWindows) {
  Attention attention = Literal(kF16, {{0}, {0}}, {{0}, {0}, {0}, {0}}, {{0}, {6}, {12}, {30}});
  const auto near = [](double first, double second) {
    return ElementsAre(testing::DoubleNear(first, 1e-13), testing::DoubleNear(second, 1e-13));
  };
  attention.options.causal = Causal::kTopLeft;
  EXPECT_THAT(Of(attention)[kOut].exact, near(0, 3));
  attention.options.causal = Causal::kBottomRight;
  EXPECT_THAT(Of(attention)[kOut].exact, near(6, 12));
  attention.options.window_left = 1;
  EXPECT_THAT(Of(attention)[kOut].exact, near(9, 21));
}

// From a separate implementation of the formula, in dense float64 tensors.
TEST_P(BothOracles, GivePinnedBudgets) {
  const struct {
    DType dtype;
    const char* allow;
    double out, lse;
    float softcap = 0;
  } rows[] = {
      {DType::kF16, "", 3.928700245e-03, 1.607308120e-04},
      {DType::kF16, "prescale", 6.296580456e-03, 5.687114866e-03},
      {DType::kF16, "low-scores", 5.656367694e-03, 4.534539763e-03},
      {DType::kF16, "tf32", 3.928700245e-03, 1.607308120e-04},
      {DType::kF16, "split", 6.513267915e-03, 1.607308120e-04},
      {DType::kF16, "rounded-sum", 3.928700245e-03, 6.491715604e-04},
      {DType::kF16, "low-lse", 3.928700245e-03, 1.199397689e-03},
      {DType::kF16, "low-sums", 1.877336264e-02, 1.607308120e-04},
      {DType::kF16, "prescale,low-scores,split,rounded-sum,low-lse,low-sums", 2.568288764e-02, 1.208701932e-02},
      {DType::kBF16, "", 3.076139562e-02, 1.607308120e-04},
      {DType::kF32, "", 1.191063752e-05, 1.013589596e-05},
      {DType::kF32, "tf32", 1.293913598e-02, 5.594667747e-03},
      {DType::kF16, "", 3.472299098e-02, 2.628727432e-04, 2},
      {DType::kF16, "low-scores", 2.183466327e-01, 6.187330935e-03, 2},
      {DType::kF16, "prescale", 6.341575374e-03, 5.747200825e-03, 50},
      {DType::kF32, "", 2.413594035e-04, 9.537941481e-06, 2},
      {DType::kF32, "tf32", 3.099015753e-01, 1.359069829e-04, 0.25},
  };
  for (const auto& row : rows) {
    for (const size_t queries : {1, 32}) {  // A wide block takes the budget's products in f32.
      Attention attention = Literal(row.dtype, Matrix(queries, {1, -2}), {{0.5, 0.25}, {3, -1}, {-4, 8}},
                                    {{1}, {-3}, {100}}, {{0, -0.5, 2}});
      attention.options.scale = 0.5;
      attention.options.softcap = row.softcap;
      const Expected expected = Of(attention, ParseAllowances(row.allow));
      const auto rounded_up = testing::AllOf(testing::Ge(1 - 1e-8), testing::Le(1 + 1e-4));
      EXPECT_THAT(expected[kOut].budget.back() / row.out, rounded_up) << Name(row.dtype) << " " << row.allow;
      EXPECT_THAT(expected[kLse].budget.back() / row.lse, rounded_up) << Name(row.dtype) << " " << row.allow;
    }
  }
}

TEST_P(BothOracles, ClassRows) {
  const auto row_of = [](double q, double k, double v, double bias) {
    return Literal(kF16, {{q}}, {{k}, {k}}, {{v}, {1}}, {{bias, bias}});
  };
  Attention past_length = Literal(kF16, {{1}, {kNan}}, {{1}, {kNan}}, {{1}, {kInf}});
  past_length.q_lens = past_length.kv_lens = {1};
  const struct {
    const char* why;
    Attention attention;
    std::string classes;
  } rows[] = {
      {"ordinary", row_of(1, 1, 6e4, 0), "live decided "},
      {"f32 cannot resolve the scores", row_of(6e4, 6e4, 1, 0), "live "},
      {"no visible key", row_of(1, 1, 1, -kInf), "empty "},
      {"a NaN query", row_of(kNan, 1, 1, 0), "nan "},
      {"a NaN query must show beside a wild key too", row_of(kNan, kInf, 1, 0), "nan "},
      {"a NaN query that sees nothing", row_of(kNan, 1, 1, -kInf), ""},
      {"a wild query", row_of(65504, 1, 1, 0), ""},
      {"a NaN key", row_of(1, kNan, 1, 0), ""},
      {"a wild value, though hidden", Literal(kF16, {{1}}, {{1}, {1}}, {{65504}, {1}}, {{-kInf, 0}}), ""},
      {"an infinite bias", row_of(1, 1, 1, kInf), ""},
      {"a NaN bias", row_of(1, 1, 1, kNan), ""},
      {"what lies past the length does not exist", past_length, "live decided "},
      {"no keys", Expanded({.kv_len = 0}), "empty "},
      {"no channels", Expanded({.kv_len = 3, .head_dim = 0}), "live decided "},
  };
  for (const auto& [why, attention, classes] : rows) {
    const Expected expected = Of(attention);
    ASSERT_EQ(expected.rows.size(), 1) << why;
    const ExpectedRow& row = expected.rows[0];
    EXPECT_EQ(std::string(row.live ? "live " : "") + (row.decided ? "decided " : "") + (row.empty ? "empty " : "") +
                  (row.nan ? "nan " : ""),
              classes)
        << why;
  }
}

TEST(Expect, KeepsTheBudgetOfWeightsBelowTheRangeOfF32) {
  const Attention attention = Literal(kF32, Matrix(32, {1}), {{0}, {-95}}, {{0x1p-40, 0}, {0, 0x1p32}});
  const Expected fast = Expect(attention, 0), exact = Expect(attention, 0, {.exact = true});
  EXPECT_NEAR(fast[kOut].exact[1] / (std::exp(-95) * 0x1p32), 1, 1e-13);
  EXPECT_GT(exact[kOut].budget[1], 0x1p-106);  // A kernel may flush that weight.
  for (const int i : {0, 1}) EXPECT_NEAR(fast[kOut].budget[i] / exact[kOut].budget[i], 1.0001, 0.0001);
}

TEST_P(BothOracles, LetASubnormalWeightRoundUpAtEachStep) {
  const auto share = [](double score, double weight) {
    const Expected expected = Of(Literal(kF32, {{1}}, {{0}, {-0.125}, {score}}, {{0}, {0}, {0x1p32}}));
    return std::fabs(weight * 0x1p32 - expected[kOut].exact[0]) / expected[kOut].budget[0];
  };
  const float weight = std::exp(-103.875f) / (1 + std::exp(-0.125f));  // 0.55 steps become 1, and then 0.53 do.
  ASSERT_EQ(weight, 0x1p-149f);
  EXPECT_LT(share(-103.875, weight), 1);
  EXPECT_GT(share(-108, weight), 1);  // No rounding makes a step of a hundredth of one.
}

TEST(Expect, ReadsStridedAndMisalignedInputs) {
  const Attention dense =
      Expanded({.dtype = kF16, .q_heads = 4, .kv_heads = 2, .q_len = 9, .kv_len = 70, .head_dim = 11});
  Attention strided = dense;
  for (Tensor* tensor : {&strided.q, &strided.k, &strided.v}) {
    Tensor view = Tensor::Zeros(kF16, {1, tensor->shape[2], tensor->shape[1], 13}).Transposed(1, 2).Slice(3, 0, 11);
    ++view.data;
    Copy(*tensor, view);
    *tensor = view;
  }
  EXPECT_EQ(Expect(strided, 0)[kOut].exact, Expect(dense, 0)[kOut].exact);
}

TEST(Expect, GivesTheSameBitsOnThreads) {
  const Attention attention = Expanded(
      {.q_heads = 4, .kv_heads = 2, .q_len = 203, .kv_len = 700, .head_dim = 24, .options = {Causal::kBottomRight}});
  const Expected one = Expect(attention, 0), many = Expect(attention, 0, {.threads = 3});
  EXPECT_EQ(one[kOut].exact, many[kOut].exact);
  EXPECT_EQ(one[kOut].budget, many[kOut].budget);
  EXPECT_EQ(one.max_score, many.max_score);
}

TEST(Expect, EndsWithWhatPollThrows) {
  const Attention attention = Expanded({.q_heads = 4, .kv_heads = 4, .q_len = 200, .kv_len = 700, .head_dim = 24});
  for (const int threads : {1, 3}) {
    EXPECT_THROW(Expect(attention, 0, {.threads = threads, .poll = [] { throw InputError("stop"); }}), InputError);
  }
}

TEST(Expect, LeavesZerosForAWildHead) {
  for (const size_t queries : {1, 7, 32}) {
    for (const double wild : {kNan, kInf, 65504.0}) {
      const Expected expected = Expect(Literal(kF16, Matrix(queries, {1}), {{1}, {wild}}, {{wild}, {1}}), 0);
      EXPECT_THAT(expected[kOut].exact, testing::Each(0));
      EXPECT_THAT(expected[kOut].budget, testing::Each(0));
      EXPECT_EQ(expected.max_score, 0);
      for (const ExpectedRow& row : expected.rows) EXPECT_TRUE(!row.live && !row.decided);
      EXPECT_THAT(expected[kLse].exact, testing::Each(0));
    }
  }
}

TEST(Expect, FindsANeedleAmongAMillionKeys) {
  const Attention attention =
      Expanded({.dtype = kF16, .q_len = 5, .kv_len = 1 << 20, .head_dim = 4, .scores = Scores::kNeedleLast});
  const Expected expected = Expect(attention, 0);
  ASSERT_TRUE(expected.rows.back().decided);
  const double value = attention.v.Get(0, 0, (1 << 20) - 1, 3);
  EXPECT_NEAR(expected[kOut].exact.back(), value, 0.01 * std::fabs(value));
  EXPECT_NEAR(expected[kOut].budget.back() / std::fabs(value), 0.29, 0.02);
}

TEST(Sample, CoversEveryHeadAndItsEdges) {
  Attention attention = Expanded({.batch = 2, .q_heads = 4, .kv_heads = 2, .q_len = 1000, .kv_len = 100});
  attention.q_lens = {1000, 3};
  const double row_work = 100 * (2 + kWorkPerKey);
  Expected expected;
  ChooseRows(attention, 400 * row_work, expected);
  EXPECT_TRUE(expected.sampled);
  EXPECT_NEAR(expected.rows.size(), 400, 16);
  std::map<std::pair<int64_t, int64_t>, std::vector<int64_t>> queries;
  for (const ExpectedRow& row : expected.rows) queries[{row.batch, row.head}].push_back(row.query);
  ASSERT_EQ(queries.size(), 8);
  for (const auto& [head, list] : queries) {
    EXPECT_TRUE(std::is_sorted(list.begin(), list.end()));
    if (head.first == 0) {
      EXPECT_THAT(list, IsSupersetOf({0, 767, 768, 895, 896, 959, 960, 991, 992, 999}));
    } else {
      EXPECT_THAT(list, ElementsAre(0, 1, 2));
    }
  }
}

TEST(Sample, CountsVisibleKeysOnly) {
  const Attention attention =
      Expanded({.q_len = 20000, .kv_len = 20000, .options = {.causal = Causal::kTopLeft, .window_left = 9}});
  const Expected expected = Expect(attention, 0);
  EXPECT_FALSE(expected.sampled);
  EXPECT_EQ(expected.rows.size(), 20000);
}

TEST(Audit, AcceptsEveryRowOfHostileCases) {
  for (uint64_t seed = 20000; seed < 20300; ++seed) {
    const Attention attention = Expand(HostileCase(seed, 2e4)).attention;
    const Expected expected = Expect(attention, 0);
    for (size_t row = 0; row < expected.rows.size(); ++row) ASSERT_NO_THROW(Audit(attention, expected, row)) << seed;
  }
}

TEST(Audit, AcceptsTwoKeysThatOnlyTheExactOracleTellsApart) {
  for (int64_t seed = 0; seed < 10; ++seed) {
    Case c{.q_len = 2, .kv_len = 64, .head_dim = 16, .options = {Causal::kTopLeft, 1e-15F}, .seed = seed};
    c.mask = MaskKind::kAdditive;
    c.mask_pattern = MaskPattern::kConstant;
    Normalize(c);
    const Attention attention = Expand(c).attention;
    EXPECT_NO_THROW(Audit(attention, Expect(attention, 0), 1)) << seed;
  }
}

TEST(Audit, AcceptsCancellationInScoresAndOutputs) {
  const Matrix k = {{1000.125, -0.3}, {1000.125, -0.3}, {1000.12, 4}}, v = {{0x1p32, 1e-30}, {-0x1p32, 0}, {0, 1e-38}};
  for (const double q : {0.01, 1.0, 30.0, 1000.0}) {
    for (const double bias : {0.0, -1000.125 * q}) {
      const Attention attention = Literal(kF32, {{q, 0.7}}, k, v, {{bias, bias, bias}});
      const Expected expected = Expect(attention, 0);
      EXPECT_EQ(expected.rows[0].decided, q < 1000);
      EXPECT_NO_THROW(Audit(attention, expected, 0)) << q;
    }
  }
}

TEST(Audit, RejectsAnAnswerOffByMillionthsOfItsBudget) {
  const Attention attention = Expanded({.kv_len = 9, .head_dim = 4});
  const Expected right = Expect(attention, 0);
  Expected wrong = right;
  wrong[kOut].exact[2] += 2e-6 * wrong[kOut].budget[2];
  EXPECT_THAT([&] { Audit(attention, wrong, 0); }, ThrowsMessage<InternalError>(HasSubstr("out[2]")));
  wrong = right;
  wrong[kLse].exact[0] = kNan;
  EXPECT_THAT([&] { Audit(attention, wrong, 0); }, ThrowsMessage<InternalError>(HasSubstr("lse[0]")));
  wrong = right;
  wrong.rows[0].empty = true;
  EXPECT_THROW(Audit(attention, wrong, 0), InternalError);
}

TEST(Rules, ReadAndWriteNames) {
  EXPECT_EQ(ParseAllowances(""), 0);
  EXPECT_EQ(ParseAllowances("TF32, low_sums"), kTf32 | kLowSums);
  EXPECT_THAT(AllowanceNames(kEveryAllowance),
              ElementsAre("prescale", "low-scores", "tf32", "split", "rounded-sum", "low-lse", "low-sums", "fast-tanh",
                          "dequant", "fp8-weights", "int8-q"));
  EXPECT_THAT([] { ParseAllowances("split,prescal"); }, ThrowsMessage<InputError>(HasSubstr("mean 'prescale'")));
  EXPECT_EQ(Name(ParseEmptyRows("nan")), "nan");
  EXPECT_THROW(ParseEmptyRows("ones"), InputError);
}

}  // namespace
}  // namespace attnfuzz
