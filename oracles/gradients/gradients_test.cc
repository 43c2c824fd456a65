#include "oracles/gradients/gradients.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "base/errors.h"
#include "cases/recipe/case_text.h"
#include "cases/values/expand.h"
#include "oracles/sample.h"
#include "oracles/test_agreement.h"
#include "oracles/test_cases.h"
#include "oracles/verdict.h"

namespace attnfuzz {
namespace {

Attention Training(const std::string& members) {
  return Expand(ParseCase(R"({"backward":"yes",)" + members + "}")).attention;
}

double At(const Tensor& row_major, int64_t n) {
  return Load(row_major.dtype, row_major.data + n * SizeOf(row_major.dtype));
}

// The first difference, or "". Adds the elements that have a budget to `asked`.
std::string GradientDifference(const Expected& fast, const Expected& exact, int64_t& asked) {
  for (const Output& output : kGradients) {
    const ExpectedGradient &got = fast.gradients[output.id], &want = exact.gradients[output.id];
    for (int64_t n = 0; want.exact && n < want.exact.Count(); ++n) {
      const double budget = At(want.budget, n), own = At(got.budget, n);
      asked += budget < kInfinity ? 1 : 0;
      if (budget == kInfinity && own == kInfinity) continue;
      if (std::fabs(At(got.exact, n) - At(want.exact, n)) <= 1e-7 * budget && own >= budget * (1 - 1e-6) &&
          own <= budget * 1.002)
        continue;
      return fmt::format("{} at {}: {} within {}, not {} within {}", output.name, n, At(got.exact, n), own,
                         At(want.exact, n), budget);
    }
  }
  return "";
}

class Gradients : public testing::Test {
 protected:
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  // Returns the number of elements that have a budget.
  static int64_t Compare(const Case& c, Allowances allow) {
    Attention attention = Expand(c).attention;
    attention.caps_bias = c.seed % 7 == 0;
    const Expected exact = Expect(attention, allow, {.exact = true});
    int64_t asked = 0;
    hwy::SetSupportedTargetsForTest(0);
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      asked = 0;
      EXPECT_EQ(GradientDifference(Expect(attention, allow), exact, asked), "")
          << hwy::TargetName(target) << ", allowances " << allow << ", " << CaseLine(c);
    }
    return asked;
  }
};

TEST_F(Gradients, OraclesAgreeOnThousandsOfSmallCases) {
  int64_t asked = 0;
  for (uint64_t seed = 0; seed < 2000 && !HasFailure(); ++seed)
    asked += Compare(HostileTrainingCase(seed, 6e3), DrawAllowances(seed));
  EXPECT_GT(asked, 300000);
}

TEST_F(Gradients, OraclesAgreeOnManyChunksBlocksAndParts) {
  int64_t asked = 0;
  for (uint64_t seed = 9000; seed < 9030 && !HasFailure(); ++seed)
    asked += Compare(HostileTrainingCase(seed, 4e5), DrawAllowances(seed));
  EXPECT_GT(asked, 20000);
  const Case tall =
      ParseCase(R"({"backward":"yes","dtype":"f16","q_heads":2,"kv_heads":1,"q_len":1100,"kv_len":3,"head_dim":2})");
  for (const Allowances allow : {Allowances{0}, Allowances{kLowSums}}) EXPECT_EQ(Compare(tall, allow), 4412);
}

// The sum of dout times the exact output, which is what the gradients are of.
double Loss(Attention attention) {
  const Tensor dout = std::exchange(attention.dout, {});
  const Expected expected = Expect(attention, 0, {.exact = true});
  double loss = 0;
  for (size_t n = 0; n < expected.rows.size(); ++n) {
    const ExpectedRow& row = expected.rows[n];
    for (int64_t d = 0; d < attention.v_dim(); ++d)
      loss += dout.Get(row.batch, row.head, row.query, d) * expected[kOut].Exact(n)[d];
  }
  return loss;
}

TEST_F(Gradients, ExactOnesAreTheFiniteDifferences) {
  int64_t compared = 0;
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Case c = HostileTrainingCase(seed, 3e3);
    std::tie(c.dtype, c.scores, c.values, c.nan_q) =
        std::tuple(DType::kF32, Scores::kNormal, Values::kNormal, NanQuery::kNone);
    c.score_gain = c.value_gain = c.dout_gain = 0;
    c.mask_hidden = MaskHidden::kInfinity;
    if (c.options.scale) c.options.scale = -0.3F;
    if (c.options.softcap > 0) c.options.softcap = 1.5F;
    Normalize(c);
    const Attention a = Expand(c).attention;
    const Expected expected = Expect(a, 0, {.exact = true});
    Random random(seed);
    for (const auto& [output, input] : {std::pair(kDq, &a.q), {kDk, &a.k}, {kDv, &a.v}, {kDsinks, &a.sinks}}) {
      if (!*input || input->Count() == 0) continue;
      const int64_t n = random.Between(0, input->Count() - 1);
      float& value = reinterpret_cast<float*>(input->data)[n];
      const float middle = value, high = middle + 0x1p-12F, low = middle - 0x1p-12F;
      value = high;
      const double above = Loss(a);
      value = low;
      const double slope = (above - Loss(a)) / (static_cast<double>(high) - low);
      value = middle;
      EXPECT_NEAR(At(expected.gradients[output].exact, n), slope, 1e-6 * (1 + std::fabs(slope)))
          << kOutputs[output].name << " at " << n << " of " << CaseLine(c);
      compared += std::fabs(slope) > 1e-3 ? 1 : 0;
    }
  }
  EXPECT_GT(compared, 250);
}

TEST_F(Gradients, ThreadsChangeNoBit) {
  for (const char* sizes : {R"("q_len":3300,"kv_len":90,"head_dim":8)", R"("q_heads":5,"q_len":200,"kv_len":300)"}) {
    const Attention a = Training(sizes);
    const Expected one = Expect(a, 0), three = Expect(a, 0, {.threads = 3});
    for (const OutputId id : {kDq, kDk, kDv}) {
      EXPECT_EQ(HashElements(one.gradients[id].exact), HashElements(three.gradients[id].exact));
      EXPECT_EQ(HashElements(one.gradients[id].budget), HashElements(three.gradients[id].budget));
    }
  }
}

TEST_F(Gradients, TheAuditSeesAWrongElement) {
  const Attention a =
      Training(R"("q_heads":2,"kv_heads":1,"q_len":9,"kv_len":7,"head_dim":4,"sinks":"near","softcap":2)");
  for (const Output& output : kGradients) {
    const Expected expected = Expect(a, 0);
    const GradientElement first{output.id, {}};
    AuditGradient(a, expected, first);
    const ExpectedGradient& gradient = expected.gradients[output.id];
    Store(DType::kF64, gradient.exact.data, At(gradient.exact, 0) + 1e-4 * At(gradient.budget, 0));
    EXPECT_THROW(AuditGradient(a, expected, first), InternalError) << output.name;
  }
}

TEST_F(Gradients, AnAllowanceForOneOutputLoosensNoOther) {
  const Attention a = Training(R"("dtype":"bf16","q_len":9,"kv_len":7,"head_dim":4,"sinks":"near")");
  const Expected none = Expect(a, 0), all = Expect(a, kLowScores | kLowSums);
  const auto budget = [](const Expected& expected, OutputId id) {
    return IsGradient(id) ? At(expected.gradients[id].budget, 0) : expected[id].budget[0];
  };
  for (const Output& limited : kOutputs) {
    const Expected one = Expect(a, ParseAllowances(fmt::format("{0}:low-scores, {0}:low-sums", limited.name)));
    EXPECT_GT(budget(all, limited.id), budget(none, limited.id));
    for (const Output& output : kOutputs)
      EXPECT_EQ(budget(one, output.id), budget(output.id == limited.id ? all : none, output.id))
          << limited.name << output.name;
  }
  EXPECT_EQ(AllowanceNames(ParseAllowances("DV:low_sums,split,dq:split")),
            (std::vector<std::string>{"split", "dv:low-sums"}));
  EXPECT_THROW(ParseAllowances("dw:split"), InputError);
}

// The answers, rounded.
Outputs RightOutputs(const Attention& a, const Expected& expected) {
  Outputs outputs{{Tensor::Zeros(DType::kF64, a.Shape(kOutputs[kOut]))}};
  std::ranges::copy(expected[kOut].exact, reinterpret_cast<double*>(outputs[kOut].data));
  for (const OutputId id : {kDq, kDk, kDv}) outputs[id] = expected.gradients[id].exact.As(a.dtype());
  return outputs;
}

TEST_F(Gradients, AWrongForwardPassTakesAllTheBlame) {
  const Attention a = Training(R"("dtype":"f16","q_len":9,"kv_len":7,"head_dim":4)");
  const Expected expected = Expect(a, 0);
  const Outputs outputs = RightOutputs(a, expected);
  EXPECT_EQ(Judge(a, expected, outputs, EmptyRows::kZero).verdict, Verdict::kPass);
  Store(a.dtype(), outputs[kDk].At(0, 0, 5, 2), kNan);
  Judgement judgement = Judge(a, expected, outputs, EmptyRows::kZero);
  EXPECT_EQ(judgement.verdict, Verdict::kNonfinite);
  EXPECT_EQ(judgement.worst->index, (std::array<int64_t, 4>{0, 0, 5, 2}));
  Store(a.dtype(), outputs[kDv].data, 9);
  judgement = Judge(a, expected, outputs, EmptyRows::kZero);
  EXPECT_EQ(std::pair(judgement.worst->output, judgement.failed), std::pair(kDv, OutputSet().set(kDk).set(kDv)));
  Store(DType::kF64, outputs[kOut].data, 9);
  judgement = Judge(a, expected, outputs, EmptyRows::kZero);
  EXPECT_EQ(std::pair(judgement.worst->output, judgement.failed), std::pair(kOut, OutputSet().set(kOut)));
}

TEST_F(Gradients, AHeadThatIsNotFiniteJoinsTheSample) {
  const Attention a = Training(R"("batch":2,"q_heads":4,"kv_heads":2,"q_len":4000,"kv_len":4000,"head_dim":1)");
  Outputs outputs;
  for (const OutputId id : {kDq, kDk, kDv}) outputs[id] = Tensor::Zeros(a.dtype(), a.Shape(kOutputs[id]));
  Store(a.dtype(), outputs[kDv].At(0, 0, 5), kNan);  // That head is in the sample.
  EXPECT_EQ(SuspectKeyHead(a, outputs), std::nullopt);
  Store(a.dtype(), outputs[kDq].At(1, 1, 3999), -1.7e38);
  EXPECT_EQ(SuspectKeyHead(a, outputs), 2);
  Store(a.dtype(), outputs[kDk].At(0, 1, 0), kNan);
  EXPECT_EQ(SuspectKeyHead(a, outputs), 1);

  Expected expected;
  ChooseRows(a, kSampleAbove, expected, 2);
  EXPECT_TRUE(expected.sampled);
  ASSERT_EQ(expected.rows.size(), 3 * 2 * 4000);
  EXPECT_EQ(std::pair(expected.rows[2 * 4000].batch, expected.rows[2 * 4000].head),
            (std::pair<int64_t, int64_t>(1, 0)));
}

TEST_F(Gradients, ACaseIsUndecidedIfZerosWouldPassForOne) {
  const Attention a =
      Training(R"("dtype":"bf16","q_len":2,"kv_len":40,"head_dim":4,"scores":"needle_last","score_gain":-2)");
  const Expected expected = Expect(a, kLowScores);
  EXPECT_EQ(Judge(a, expected, RightOutputs(a, expected), EmptyRows::kZero).verdict, Verdict::kUndecided);
}

TEST_F(Gradients, AnEmptyRowAndAnUnseenKeyGetZerosUnlessTheKernelGivesNan) {
  const Attention a = Training(R"("q_len":3,"kv_len":4,"causal":"top_left","mask":"bool","mask_pattern":"hidden_row")");
  const Expected strict = Expect(a, 0), loose = Expect(a, 0, {.wild_empty_rows = true});
  for (const auto& [id, n] : {std::pair(kDq, 0), {kDk, 3}, {kDv, 3}}) {
    EXPECT_EQ(At(strict.gradients[id].exact, n), 0);
    EXPECT_LT(At(strict.gradients[id].budget, n), 1e-30);
    EXPECT_EQ(At(loose.gradients[id].budget, n), kInfinity);
  }
  EXPECT_EQ(At(loose.gradients[kDq].budget, 1), At(strict.gradients[kDq].budget, 1));
}

}  // namespace
}  // namespace attnfuzz
