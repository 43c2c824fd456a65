#include "cases/values/patterns.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "cases/recipe/fields.h"
#include "cases/testing.h"
#include "cases/values/expand.h"

namespace attnfuzz {
namespace {

std::vector<nlohmann::json> PinnedCases() {
  std::vector<nlohmann::json> rows;
  for (const std::string& line : Split(ReadTextFile(ATTNFUZZ_SOURCE_DIR "/tests/fixtures/cases.jsonl"), "\n")) {
    if (!line.starts_with('#')) rows.push_back(nlohmann::json::parse(line));
  }
  return rows;
}

// Stored cases and ids must mean the same in every release. If this fails, mend the code and not the fixture.
TEST(Patterns, GiveThePinnedBitsOnEveryTarget) {
  const auto rows = PinnedCases();
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const nlohmann::json& row : rows) {
      const Case c = ParseCase(row["case"].dump());
      const Attention a = Expand(c).attention;
      nlohmann::json hashes;
      for (const auto& [name, tensor] : {std::pair{"q", a.q},
                                         {"k", a.k},
                                         {"v", a.v},
                                         {"mask", a.mask},
                                         {"blocks", a.blocks},
                                         {"indices", a.indices},
                                         {"alibi_slopes", a.alibi_slopes},
                                         {"sinks", a.sinks},
                                         {"dout", a.dout}}) {
        if (tensor) hashes[name] = IdText(HashElements(tensor));
      }
      for (const OperandMembers& operand : kOperands) {
        const Scales& scales = a.*operand.scales;
        if (scales) hashes[std::string(operand.name) + "_descale"] = IdText(HashScales(scales, 0));
      }
      EXPECT_EQ(IdText(CaseId(c)), row["id"].get<std::string>()) << CaseLine(c);
      EXPECT_EQ(hashes.dump(), row["hashes"].dump()) << CaseLine(c) << " on " << hwy::TargetName(target);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Patterns, AreAllPinned) {
  std::vector<Case> cases;
  for (const nlohmann::json& row : PinnedCases()) cases.push_back(ParseCase(row["case"].dump()));
  for (const char* name : {"dtype", "scores", "values", "nan_q", "mask_pattern", "mask_hidden", "kv_shared", "form",
                           "alibi", "sinks", "indices", "v_in_k", "dout"}) {
    std::set<double> seen;
    for (const Case& c : cases) seen.insert(GetField(name).get(c));
    EXPECT_EQ(seen.size(), GetField(name).words.size()) << name;
  }
}

TEST(Patterns, MirroredValuesCancelInEachSequence) {
  const Case c = ParseCase(R"({"form":"padded","batch":2,"kv_lens":[5,4],"values":"mirrored"})");
  const std::vector<double> k = Elements(MakeKeys(c)), v = Elements(MakeValues(c));
  EXPECT_EQ(std::vector({k[3], k[4], k[7], k[8]}), std::vector({k[1], k[0], k[6], k[5]}));
  EXPECT_EQ(std::vector({v[2], v[3], v[4], v[7], v[8]}), std::vector({0.0, -v[1], 1.0, -v[6], 1.0}));
  EXPECT_TRUE(v[0] == 1 && v[5] == 1 && std::abs(v[1]) > 1);
}

TEST(Patterns, NormalValuesAreNormalAndIndependent) {
  constexpr int64_t kWidth = 64;
  std::vector<double> values = Elements(MakeKeys({.kv_len = 4096, .head_dim = kWidth, .seed = 5}));
  const auto count = static_cast<double>(values.size());
  const double noise = 4 / std::sqrt(count);  // Four standard errors of a mean of products.
  for (const int64_t lag : {int64_t{0}, int64_t{1}, int64_t{2}, kWidth, kWidth + 1}) {
    double sum = 0;
    for (size_t n = lag; n < values.size(); ++n) sum += values[n] * values[n - lag];
    EXPECT_NEAR(sum / count, lag == 0, lag == 0 ? std::sqrt(2) * noise : noise) << lag;
  }
  std::ranges::sort(values);
  double distance = 0;
  for (size_t n = 0; n < values.size(); ++n) {
    distance = std::max(distance, std::abs(std::erfc(-values[n] / std::sqrt(2)) / 2 - static_cast<double>(n) / count));
  }
  EXPECT_LT(distance, 1.95 / std::sqrt(count));  // Kolmogorov and Smirnov, at 0.1%.
  EXPECT_LT(values.front(), -4);
  EXPECT_GT(values.back(), 4);
}

TEST(Patterns, ShrinkingKeepsTheValuesThatRemain) {
  const Case large = ParseCase(
      R"({"dtype":"f16","batch":3,"q_heads":4,"q_len":70,"kv_len":300,"head_dim":40,"mask":"bool","mask_pattern":"random"})");
  Case small = large;
  small.batch = 2;
  small.q_heads = small.kv_heads = 3;
  small.q_len = 9;
  small.kv_len = 131;
  small.head_dim = 7;
  const Attention before = Expand(large).attention, after = Expand(small).attention;
  for (const auto member : {&Attention::q, &Attention::k, &Attention::v, &Attention::mask}) {
    Tensor corner = before.*member;
    corner.shape = (after.*member).shape;
    EXPECT_EQ(HashElements(corner), HashElements(after.*member));
  }
}

std::vector<double> ScoreRow(const Attention& a, int64_t b, int64_t h, int64_t i) {
  std::vector<double> scores(a.KvLen(b));
  for (int64_t j = 0; j < a.KvLen(b); ++j) {
    for (int64_t d = 0; d < a.head_dim(); ++d)
      scores[j] += a.q.Get(b, h, i, d) * a.k.Get(b, a.KvHead(h), j, d) * a.Scale();
  }
  return scores;
}

TEST(Patterns, ScoreBoundIsABound) {
  Random random(2);
  for (int n = 0; n < 1500; ++n) {
    Case c{.dtype = random.OneOf({DType::kF32, DType::kF16, DType::kBF16}),
           .q_len = 6,
           .kv_len = random.LogUpTo(60),
           .head_dim = random.LogUpTo(128),
           .seed = n,
           .score_gain = random.Between(-16, 20)};
    c.scores = static_cast<Scores>(random.Between(0, static_cast<int64_t>(GetField("scores").max)));
    if (random.Chance(0.5))
      c.options.scale = std::ldexp(random.OneOf({-1.3F, 1.0F, 1.9F}), static_cast<int>(random.Between(-16, 15)));
    const Attention a = Expand(c).attention;
    for (int64_t i = 0; i < c.q_len; ++i) {
      for (const double score : ScoreRow(a, 0, 0, i)) ASSERT_LE(std::abs(score), ScoreBound(c)) << CaseLine(c);
    }
  }
}

TEST(Patterns, NeedlesLieWhereTheyAreAskedFor) {
  const std::pair<const char*, int64_t> rows[] = {
      {R"("scores":"needle_first")", 0},
      {R"("scores":"needle_last","scale":-0.01)", 199},
      {R"("scores":"needle_at","needle":77)", 77},
      {R"("scores":"needle_diagonal","causal":"top_left")", 3},
      {R"("scores":"needle_diagonal","causal":"bottom_right","needle":-1)", 194},
  };
  for (const auto& [fields, key] : rows) {
    const Case c =
        ParseCase(std::string(R"({"dtype":"bf16","q_heads":4,"kv_heads":2,"q_len":8,"kv_len":200,"head_dim":64,)") +
                  fields + "}");
    std::vector<double> scores = ScoreRow(Expand(c).attention, 0, 3, 3);
    const double needle = std::exchange(scores[key], 0);
    EXPECT_GT(needle, std::ranges::max(scores) + 10) << fields;
  }
}

TEST(Patterns, StepsSeeTheStartOfTheFinalCache) {
  const auto calls = ExpandSteps(ParseCase(R"({"form":"cache","q_len":2,"kv_len":10,"steps":[5,1],"head_dim":4})"));
  ASSERT_EQ(calls.size(), 3);
  EXPECT_EQ(calls[0].attention.QLen(0), 5);
  EXPECT_EQ(calls[0].storage.capacity, 10);
  EXPECT_EQ(Elements(calls[0].attention.k), Elements(calls[2].attention.k.Slice(2, 0, 7)));
  EXPECT_EQ(Elements(calls[1].attention.v), Elements(calls[2].attention.v.Slice(2, 0, 8)));
}

}  // namespace
}  // namespace attnfuzz
