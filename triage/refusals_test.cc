#include "triage/refusals.h"

#include <gtest/gtest.h>

#include "cases/recipe/case_text.h"
#include "search/generator.h"

namespace attnfuzz {
namespace {

TEST(Refusals, LearnsWhatAKernelTakesFromOneMessage) {
  const Domain offered = Domain::ParseDeclared("causal=none,top_left scale=any mask=any");
  for (const char* text : {"q_len=kv_len kv_len%128=0 head_dim=16,32,64,128 dtype=f16", "head_dim%8=0 head_dim<=256",
                           "kv_len<=1000", "mask=none|causal=none", "causal=none|q_len=kv_len", "scale>0 batch=1"}) {
    const Domain takes = Domain::Parse(text);
    Refusals refusals(
        [&](const Case& c) { return offered.Contains(c) ? std::optional(!takes.Contains(c)) : std::nullopt; },
        ParseCase(R"({"dtype":"f16","q_len":128,"kv_len":128,"head_dim":64})"));
    Random random(1);
    int late_refusals = 0;
    for (int n = 0; n < 400; ++n) {
      const Case c = Generator(offered & refusals.learned()).Draw(random, 1e7).value();
      takes.Contains(c) ? refusals.Accepted(c) : void(refusals.Refused(c, "assertion failed", true));
      late_refusals += n >= 200 && !takes.Contains(c);
    }
    EXPECT_LE(late_refusals, 2) << text << " was learned as " << refusals.learned().Text();

    // A lesson that is too wide would hide faults.
    const Generator taken(offered & takes);
    for (int n = 0; n < 200; ++n) {
      const Case c = taken.Draw(random, 1e7).value();
      ASSERT_TRUE(refusals.learned().Contains(c)) << text << " was learned as " << refusals.learned().Text();
    }
  }
}

TEST(Refusals, TriesNothingHugeWhenTheOnlyAcceptedCaseIsLong) {
  double largest = 0;
  Refusals refusals(
      [&](const Case& c) {
        largest = std::max(largest, Work(c));
        return c.head_dim % 8 != 0;
      },
      Case{.kv_len = 200'000, .head_dim = 8});
  refusals.Refused({.head_dim = 3}, "head size", true);
  EXPECT_EQ(refusals.learned().Text(), "head_dim%8=0");
  EXPECT_LT(largest, 1e9);
}

TEST(Refusals, UnlearnsAClauseThatAnAcceptedCaseBreaks) {
  Refusals refusals([](const Case& c) { return c.dtype == DType::kBF16; }, Case{});
  EXPECT_NE(refusals.Refused({.dtype = DType::kBF16}, "no bf16 on device 0", true), nullptr);
  EXPECT_EQ(refusals.Refused({.dtype = DType::kBF16}, "no bf16 on device 1", true), nullptr)
      << "numbers do not split a group";
  EXPECT_EQ(refusals.learned().Text(), "dtype!=bf16");
  refusals.Accepted({.dtype = DType::kBF16, .head_dim = 64});
  EXPECT_EQ(refusals.learned().Text(), "");
}

}  // namespace
}  // namespace attnfuzz
