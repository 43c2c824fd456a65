// The f64 oracle against the multiprecision one, on every SIMD target that this machine has.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>
#include <string>

#include "cases/case_text.h"
#include "cases/expand.h"
#include "oracles/oracle.h"
#include "oracles/test_cases.h"

namespace attnfuzz {
namespace {

// The first difference, or "". A budget may be up to 0.1% too high, and too low only by the noise of f64.
std::string Difference(const Expected& fast, const Expected& exact) {
  const auto differs = [](double got, double got_budget, double want, double budget) {
    return !(std::fabs(got - want) <= 1e-7 * budget && got_budget >= budget * (1 - 1e-7) &&
             got_budget <= budget * 1.001);
  };
  const auto describe = [](size_t row, const char* what, double got, double got_budget, double want, double budget) {
    return (testing::Message() << "row " << row << ", " << what << ": " << got << " within " << got_budget << ", not "
                               << want << " within " << budget)
        .GetString();
  };
  if (fast.rows.size() != exact.rows.size()) return "the rows";
  if (!(std::fabs(fast.max_score - exact.max_score) <= 1e-6 * (1 + exact.max_score))) return "max_score";
  for (size_t r = 0; r < exact.rows.size(); ++r) {
    const ExpectedRow &x = fast.rows[r], &y = exact.rows[r];
    if (x.live != y.live || x.decided != y.decided || x.empty != y.empty || x.nan != y.nan) {
      return "the class of row " + std::to_string(r);
    }
    if (!y.decided) continue;
    if (differs(x.lse, x.lse_budget, y.lse, y.lse_budget)) {
      return describe(r, "LSE", x.lse, x.lse_budget, y.lse, y.lse_budget);
    }
    for (size_t i = r * exact.v_dim; i < (r + 1) * exact.v_dim; ++i) {
      if (differs(fast.out[i], fast.budget[i], exact.out[i], exact.budget[i])) {
        return describe(r, "output", fast.out[i], fast.budget[i], exact.out[i], exact.budget[i]);
      }
    }
  }
  return "";
}

class Agreement : public testing::Test {
 protected:
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  // Returns the number of decided rows.
  int64_t Compare(uint64_t first_seed, uint64_t cases, double most_work) {
    const auto targets = hwy::SupportedAndGeneratedTargets();
    int64_t decided = 0;
    for (uint64_t seed = first_seed; seed < first_seed + cases && !HasFailure(); ++seed) {
      const Case c = HostileCase(seed, most_work);
      Random random(~seed);
      const auto allow = static_cast<Allowances>(seed % 2 == 0 ? 0 : random.Bits() & random.Bits() & kEveryAllowance);
      const Attention attention = Expand(c).attention;
      features_ |= (attention.blocks ? 1 : 0) | (attention.mask ? 2 : 0) | (attention.HasWindow() ? 4 : 0) |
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

TEST_F(Agreement, OnCasesOfManyChunks) { EXPECT_GT(Compare(10000, 150, 1e6), 1000); }

}  // namespace
}  // namespace attnfuzz
