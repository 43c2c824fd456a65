#include "triage/minimizer.h"

#include <gtest/gtest.h>

#include "cases/recipe/case_text.h"
#include "triage/causes.h"
#include "triage/needs.h"
#include "triage/regions.h"

namespace attnfuzz {
namespace {

// A stand-in for a kernel that fails on exactly the cases of a domain.
ShrinkProblem FailingOn(const std::string& trigger, const std::string& takes = "") {
  return {[domain = Domain::Parse(takes)](const Case& c) { return domain.Contains(c); },
          [domain = Domain::Parse(trigger).Without({"earlier_calls"})](Case c) {
            c.before.clear();
            return domain.Contains(c);
          },
          [] { return false; }};
}

TEST(Minimize, ReachesTheSameMinimumFromAnyStart) {
  const struct {
    const char *trigger, *takes, *minimum;
  } rows[] = {
      {"kv_len>1024", "", R"({"kv_len":1025})"},
      {"kv_len>1 kv_len%64=1", "", R"({"kv_len":65})"},
      {"head_dim=80 dtype!=f32", "", R"({"dtype":"f16","head_dim":80})"},
      {"causal=bottom_right q_len>kv_len", "", R"({"causal":"bottom_right","q_len":2})"},
      {"grouped=yes kv_heads>1", "", R"({"kv_heads":2,"q_heads":4})"},
      {"scale<=0", "", R"({"scale":0})"},
      {"form=cache start_pos%32=31", "", R"({"form":"cache","kv_len":32})"},
      {"v_offset>=3", "", R"({"v_offset":3})"},
      {"value_gain>=9", "", R"({"value_gain":9})"},
      {"kv_len>200", "q_len=kv_len kv_len%128=0 head_dim=16,64", R"({"head_dim":16,"kv_len":256,"q_len":256})"},
  };
  for (const auto& row : rows) {
    const Generator generator(Domain::Parse(row.trigger) & Domain::Parse(row.takes) &
                              Domain::Parse("empty=no invalid=none v_in_k=no"));
    Random random(1);
    for (int start = 0; start < 5; ++start) {
      const Case first = generator.Draw(random, 1e8).value();
      const Shrunk shrunk = Minimize(first, FailingOn(row.trigger, row.takes));
      EXPECT_EQ(CaseLine(shrunk.c), row.minimum) << "from " << CaseLine(first);
      EXPECT_TRUE(shrunk.minimal);
    }
  }
}

TEST(Minimize, DropsAScaleThatOnlyASingleChannelNeeds) {
  const Case first = ParseCase(R"({"head_dim":1,"kv_len":9,"scale":0.3})");
  EXPECT_EQ(CaseLine(Minimize(first, FailingOn("scale!=1")).c), R"({"head_dim":2})");
  EXPECT_EQ(CaseLine(Minimize(first, FailingOn("scale=0.25..0.5")).c), R"({"scale":0.5})");
}

TEST(Minimize, SaysWhenItsEffortRanOut) {
  ShrinkProblem problem = FailingOn("kv_len>1000");
  int asked = 0;
  problem.exhausted = [&] { return ++asked > 3; };
  const Shrunk shrunk = Minimize(ParseCase(R"({"kv_len":5000,"head_dim":64})"), problem);
  EXPECT_FALSE(shrunk.minimal);
  EXPECT_GT(shrunk.c.kv_len, 1000);
}

TEST(Simpler, IsAStrictTotalOrder) {
  const Generator generator{Domain()};
  Random random(4);
  for (int n = 0; n < 300; ++n) {
    const Case a = generator.Draw(random, 1e5).value();
    const Case b = generator.Mutate(a, random, 1e5).value_or(Case{}), c = generator.Draw(random, 1e5).value();
    EXPECT_FALSE(Simpler(a, a));
    EXPECT_EQ(Simpler(a, b) + Simpler(b, a), a != b);
    EXPECT_TRUE(!Simpler(a, b) || !Simpler(b, c) || Simpler(a, c));
  }
}

Finding Explained(const char* trigger, const char* line) {
  Finding finding{.kernel = "k", .c = ParseCase(line)};
  FindNeeds(finding, 1, FailingOn(trigger));
  finding.id = FindingId(finding, finding.kernel);
  return finding;
}

TEST(FindNeeds, NamesWhatAFailureNeedsAndWhichNeighboursPass) {
  EXPECT_EQ(Explained("kv_len>1 kv_len%64=1", R"({"kv_len":65})").needs, "kv_len 65, or 64 more (64 and 66 pass)");
  EXPECT_EQ(Explained("head_dim=80", R"({"head_dim":80})").needs, "head_dim 80 (79 and 81 pass)");
  EXPECT_EQ(Explained("head_dim%8!=0", "{}").needs, "head_dim no multiple of 8");
  EXPECT_EQ(Explained("q_len>kv_len", R"({"q_len":2})").needs, "q_len > kv_len");
  EXPECT_EQ(Outside(Domain::Parse(Explained("q_len!=kv_len", R"({"kv_len":2})").region)), "q_len=kv_len");
  const Finding long_masked = Explained("kv_len>512 mask!=none", R"({"kv_len":513,"mask":"bool"})");
  EXPECT_EQ(long_masked.needs, "mask bool or additive; kv_len 513 or more (512 passes)");
  EXPECT_EQ(Outside(Domain::Parse(long_masked.region)), "mask!=bool,additive|kv_len<513");
  EXPECT_FALSE(long_masked.corner);
  EXPECT_TRUE(Explained("scale<=0", R"({"scale":0})").corner);
}

TEST(FindNeeds, DoesNotClearAWordThatPassesByChance) {
  EXPECT_EQ(Explained("dtype!=f32 dtype=f16|seed=1 dtype=bf16|seed=0", R"({"dtype":"f16"})").needs,
            "dtype f16 or bf16");
}

TEST(JoinFinding, KeepsOneFindingForEachCause) {
  std::vector<Finding> findings;
  for (Finding finding :
       {Explained("causal=top_left dtype=f16", R"({"causal":"top_left","dtype":"f16"})"),
        Explained("kv_len>1 kv_len%64=1", R"({"kv_len":65})"), Explained("kv_len>1024", R"({"kv_len":1025})"),
        Explained("causal=top_left", R"({"causal":"top_left"})")}) {
    finding.count = 1;
    JoinFinding(findings, finding);
  }
  std::vector<std::pair<std::string, int64_t>> kept;
  for (const Finding& finding : findings) kept.emplace_back(CaseLine(finding.c), finding.count);
  EXPECT_EQ(kept,
            (decltype(kept){{R"({"kv_len":65})", 1}, {R"({"kv_len":1025})", 1}, {R"({"causal":"top_left"})", 2}}));
}

TEST(JoinFinding, TakesWaysOfHidingKeysForOneIfEachFailsAsAMask) {
  const auto count = [](bool fails_as_mask, const char* masked_line) {
    std::vector<Finding> findings;
    for (Finding finding : {Explained("form=sparse kv_len>64", R"({"form":"sparse","kv_len":65})"),
                            Explained("indices=mixed kv_len>70", R"({"indices":"mixed","kv_len":71})")}) {
      if (fails_as_mask) finding.twins = {ParseCase(R"({"mask":"bool","kv_len":71})")};
      JoinFinding(findings, finding);
    }
    JoinFinding(findings, Explained("mask!=none q_len>4", masked_line));
    return findings.size();
  };
  EXPECT_EQ(count(true, R"({"mask":"bool","q_len":5,"kv_len":65})"), 1);
  EXPECT_EQ(count(false, R"({"mask":"bool","q_len":5,"kv_len":65})"), 3);
  EXPECT_EQ(count(true, R"({"mask":"bool","q_len":5})"), 2);  // It needs no second tile of keys.
}

}  // namespace
}  // namespace attnfuzz
