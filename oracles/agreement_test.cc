// The f64 oracle against the multiprecision one, on every SIMD target that this machine has.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "cases/recipe/case_text.h"
#include "cases/values/expand.h"
#include "oracles/test_agreement.h"
#include "oracles/test_cases.h"

namespace attnfuzz {
namespace {

class Agreement : public testing::Test {
 protected:
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  // Returns the number of decided rows.
  int64_t Compare(uint64_t first_seed, uint64_t cases, double most_work, Case (*draw)(uint64_t, double) = HostileCase) {
    const auto targets = hwy::SupportedAndGeneratedTargets();
    int64_t decided = 0;
    for (uint64_t seed = first_seed; seed < first_seed + cases && !HasFailure(); ++seed) {
      const Case c = draw(seed, most_work);
      const Allowances allow = DrawAllowances(seed);
      Attention attention = Expand(c).attention;
      attention.caps_bias = draw != HostileCase && seed % 7 == 0;
      features_ |= (attention.blocks ? 1 : 0) | (attention.mask ? 2 : 0) | (attention.options.HasWindow() ? 4 : 0) |
                   (attention.q_lens.empty() ? 0 : 8) | (attention.kv_lens.empty() ? 0 : 16);
      const Expected exact = Expect(attention, allow, {.exact = true});
      for (const ExpectedRow& row : exact.rows) decided += row.decided ? 1 : 0;
      for (const auto target : targets) {
        hwy::SetSupportedTargetsForTest(target);
        EXPECT_EQ(Difference(Expect(attention, allow), exact), "")
            << hwy::TargetName(target) << ", allowances " << allow << ", " << CaseLine(c);
      }
    }
    EXPECT_EQ(features_, 31) << "some rule of visibility was never drawn";
    return decided;
  }

 private:
  int features_ = 0;
};

TEST_F(Agreement, OnThousandsOfSmallCases) { EXPECT_GT(Compare(0, 3000, 2e4), 20000); }

TEST_F(Agreement, WithTheOptionsOfServingKernels) {
  EXPECT_GT(Compare(40000, 3000, 2e4, HostileServingCase), 10000);
  EXPECT_GT(Compare(50000, 100, 1e6, HostileServingCase), 500);
}

TEST_F(Agreement, OnCodes) {
  EXPECT_GT(Compare(60000, 2000, 2e4, HostileQuantizedCase), 7000);
  EXPECT_GT(Compare(70000, 60, 1e6, HostileQuantizedCase), 300);
}

TEST_F(Agreement, OnCasesOfManyChunks) { EXPECT_GT(Compare(10000, 150, 1e6), 1000); }

// Only calls of hundreds of rows and keys get the tallest blocks.
TEST_F(Agreement, OnTallBlocks) {
  for (uint64_t seed = 30000; seed < 30016; ++seed) {
    Case c = HostileCase(seed, 2e4);
    c.batch = c.kv_heads = 1;
    c.q_heads = 2;
    c.q_len = 150;
    c.kv_len = 135;
    c.head_dim = 5;
    c.v_dim = 13;
    c.options.causal = Causal::kNone;
    c.options.window_left = c.options.window_right = -1;
    c.storage.form = Form::kDense;
    Normalize(c);
    const Attention attention = Expand(c).attention;
    const Allowances allow = DrawAllowances(seed);
    const Expected exact = Expect(attention, allow, {.exact = true});
    hwy::SetSupportedTargetsForTest(0);
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      EXPECT_EQ(Difference(Expect(attention, allow), exact), "") << hwy::TargetName(target) << ", " << CaseLine(c);
    }
  }
}

}  // namespace
}  // namespace attnfuzz
