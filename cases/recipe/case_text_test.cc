#include "cases/recipe/case_text.h"

#include <gmock/gmock.h>

#include <set>

#include "base/words.h"
#include "cases/recipe/domain.h"
#include "cases/testing.h"

namespace attnfuzz {
namespace {

using testing::HasSubstr;

TEST(CaseText, RoundTripsAnyNormalizedCase) {
  Random random(1);
  for (int n = 0; n < 3000; ++n) {
    Case c = DrawCase(random);
    if (n % 10 == 0) {
      c.before = {DrawCase(random)};
      c.params = {{"splits", "4"}, {"mode", R"("a\"b")"}};
    }
    Case again = c;
    Normalize(again);
    ASSERT_TRUE(again == c) << CaseLine(c);
    ASSERT_EQ(ErrorOf([&] { again = ParseCase(CaseLine(c)); }), "no error") << CaseLine(c);
    ASSERT_TRUE(again == c) << CaseLine(c) << " became " << CaseLine(again);
  }
}

TEST(CaseText, SpellingAndDefaultsChangeNoId) {
  const Case c = ParseCase(R"({"dtype":"f16","q_heads":2,"kv_len":65,"causal":"top_left"})");
  EXPECT_EQ(CaseLine(c), R"({"causal":"top_left","dtype":"f16","kv_len":65,"q_heads":2})");
  for (const char* text :
       {R"({"KV-Len":"65","q_heads":2.0,"dtype":"torch.float16","causal":"Top Left"})",
        R"({"dtype":"half","q_heads":2,"kv_heads":2,"kv_len":65,"causal":"top_left","scale":null,"seed":0})"}) {
    EXPECT_EQ(CaseId(ParseCase(text)), CaseId(c)) << text;
  }
  EXPECT_EQ(Describe(c), "f16, 2 heads, q_len 1, kv_len 65, head_dim 1, causal top_left");
  EXPECT_EQ(IdText(0xAB), "00000000000000ab");
}

TEST(CaseText, NamesWhatIsWrong) {
  const std::pair<std::string, const char*> rows[] = {
      {"dtype=f16", "a case is a JSON object"},
      {R"({"q_len":)", "malformed JSON"},
      {R"({"q_len":1} x)", "more text follows"},
      {R"({"kv_lne":8})", "did you mean 'kv_len'?"},
      {R"({"dtype":"f8"})", "dtype is one of f32, f16, bf16"},
      {R"({"causal":true})", "none, top_left, bottom_right"},
      {R"({"q_len":1,"Q_LEN":2})", "given twice"},
      {R"({"q_len":1,"q-len":2})", "given twice"},
      {R"({"q_len":1.5})", "whole number"},
      {R"({"q_len":-1})", "outside its limits"},
      {R"({"q_heads":6,"kv_heads":4})", "such as 2"},
      {R"({"page_size":32})", "needs form paged"},
      {R"({"kv_lens":[1,2]})", "need a form with lengths"},
      {R"({"form":"packed","batch":3,"kv_lens":[1,2]})", "has 2 entries, but batch is 3"},
      {R"({"form":"cache","kv_len":4,"steps":[9]})", "steps needs"},
      {R"({"form":"cache","kv_len":4,"capacity":3})", "capacity 3 needs"},
      {R"({"grouped":"yes"})", "belongs in --only"},
      {R"({"kv_len":1000000000,"head_dim":64})", "too large"},
      {R"({"kv_len":100000000,"q_len":100000000})", "limit is 2^42"},
      {std::string(100000, '['), "nested past the limit"},
  };
  for (const auto& row : rows) EXPECT_THAT(ErrorOf([&] { ParseCase(row.first); }), HasSubstr(row.second));
  EXPECT_EQ(ParseCase(R"({"kv_len":1048576,"head_dim":128})").kv_len, 1 << 20);
}

TEST(CaseText, ReadsLinesPrettyTextAndArrays) {
  const auto cases = ParseCases("# note {\r\n{\"q_len\":2}\r\n\r\n{\n \"q_len\": 3\n}\n[{\"q_len\":4},{}]", "f");
  ASSERT_EQ(cases.size(), 4);
  EXPECT_EQ(cases[1].q_len, 3);
  EXPECT_THAT(ErrorOf([] { ParseCases("{}\n\n{\"x\":1}", "mine.jsonl"); }), HasSubstr("mine.jsonl, line 3: "));
}

std::vector<Case> Suite(const std::string& name) {
  return ParseCases(ReadTextFile(ATTNFUZZ_SOURCE_DIR "/corpus/" + name + ".jsonl"), name);
}

TEST(Suites, GiveEachCaseATwinWithNeedles) {
  for (const char* name : {"sdpa", "decode", "cache", "sparse", "paged"}) {
    const std::vector<Case> cases = Suite(name);
    ASSERT_EQ(cases.size() % 2, 0);
    for (size_t n = 0; n < cases.size(); n += 2) {
      Case twin = cases[n + 1];
      EXPECT_TRUE(twin.values == Values::kOneHot && twin.scores >= Scores::kNeedleFirst &&
                  twin.scores <= Scores::kNeedleRandom);
      twin.scores = cases[n].scores;
      twin.values = cases[n].values;
      EXPECT_EQ(CaseLine(twin), CaseLine(cases[n]));
    }
  }
}

TEST(Suites, DriftHasEnoughOrdinaryCasesForASimpleKernel) {
  const Domain ordinary = Domain::Parse("no-corners");
  const Domain simple = Domain::ParseDeclared("dtype=f16,bf16 head_dim=32,64,128 causal=none,top_left");
  std::set<uint64_t> ids;
  int taken = 0;
  for (const Case& c : Suite("drift")) {
    EXPECT_TRUE(ordinary.Contains(c)) << CaseLine(c);
    EXPECT_TRUE(ids.insert(CaseId(c)).second) << CaseLine(c);
    taken += simple.Contains(c);
  }
  EXPECT_GE(taken, 300);
}

}  // namespace
}  // namespace attnfuzz
