#include "cases/recipe/restate.h"

#include <gtest/gtest.h>

#include <cmath>

#include "cases/recipe/case_text.h"
#include "cases/testing.h"
#include "cases/values/expand.h"
#include "cases/values/masks.h"

namespace attnfuzz {
namespace {

std::string Seen(const char* fields, int64_t query) {
  std::string keys;
  const Case c = ParseCase(std::string(R"({"q_len":3,"kv_len":6,)") + fields + "}");
  for (const double bias : BiasRow(Expand(c).attention, 0, 0, query)) keys += std::isinf(bias) ? '.' : 'x';
  return keys;
}

TEST(Attention, ShowsTheKeysOfHandWorkedRows) {
  EXPECT_EQ(Seen(R"("causal":"top_left")", 1), "xx....");
  EXPECT_EQ(Seen(R"("causal":"bottom_right")", 1), "xxxxx.");
  EXPECT_EQ(Seen(R"("causal":"bottom_right","window_left":1)", 0), "..xx..");
  EXPECT_EQ(Seen(R"("window_left":0,"window_right":2,"window_align":"top_left")", 1), ".xxx..");
  EXPECT_EQ(Seen(R"("mask":"bool","mask_pattern":"hide_first","mask_size":2,"causal":"bottom_right")", 0), "..xx..");
  EXPECT_EQ(Seen(R"("form":"sparse","block_q":1,"block_k":2,"sparsity":1,"frame":1)", 1), "xx..xx");
  EXPECT_EQ(Seen(R"("chunk":2)", 1), "....xx");
  EXPECT_EQ(Seen(R"("chunk":4,"causal":"bottom_right")", 1), "....x.");
  EXPECT_EQ(Seen(R"("chunk":4,"window_align":"top_left")", 1), "xxxx..");
  EXPECT_EQ(Seen(R"("form":"padded","kv_lens":[2,6],"chunk":4)", 0), "..");
  EXPECT_EQ(Seen(R"("form":"paged","mask":"bool","mask_pattern":"chain")", 1), "xxxxx.");
  EXPECT_EQ(Seen(R"("form":"padded","kv_lens":[2,6],"causal":"bottom_right")", 0), "..");
}

TEST(Attention, TakesTheUsualSlopesTimesTheDistance) {
  const Attention a = Expand(ParseCase(R"({"q_heads":6,"q_len":2,"kv_len":4,"alibi":"usual"})")).attention;
  EXPECT_EQ(Elements(a.alibi_slopes), (std::vector{0x1p-2, 0x1p-4, 0x1p-6, 0x1p-8, 0x1p-1, 0x1p-3}));
  EXPECT_EQ(BiasRow(a, 0, 4, 0), (std::vector{-1.0, -0.5, 0.0, -0.5}));
}

// The call has just the options that the restated case announces, and each row means what it did.
void ExpectSameMeaning(const Call& call, const Case& c, const Case& restated) {
  SCOPED_TRACE(CaseLine(c) + " as " + CaseLine(restated));
  const Call result = RestateCall(call, c, restated);
  const Attention &before = call.attention, &after = result.attention;
  ASSERT_TRUE(after.options.causal == restated.options.causal &&
              after.options.window_left == restated.options.window_left);
  ASSERT_EQ(static_cast<bool>(after.blocks), restated.storage.form == Form::kSparse);
  ASSERT_EQ(static_cast<bool>(after.indices), restated.indices != KeyLists::kNone);
  ASSERT_EQ(static_cast<bool>(after.alibi_slopes), restated.alibi != Alibi::kNone);
  ASSERT_EQ(static_cast<bool>(after.mask), restated.mask != MaskKind::kNone);
  if (after.mask) ASSERT_EQ(after.mask.dtype, MaskDType(restated));
  for (int64_t b = 0; b < before.batch(); ++b) {
    for (int64_t h = 0; h < before.q_heads(); ++h) {
      for (int64_t i = 0; i < before.QLen(b); ++i) {
        std::vector<double> bias = BiasRow(before, b, h, i);
        for (double& value : bias) value = c.alibi != restated.alibi ? RoundTo(DType::kF32, value) : value;
        ASSERT_EQ(BiasRow(after, b, h, i), bias);
      }
    }
  }
}

TEST(Restate, FoldsNothingIntoAMaskThatMayNotHoldInfinities) {
  const Case c = ParseCase(R"({"q_len":3,"kv_len":5,"causal":"top_left"})");
  EXPECT_TRUE(Restate(c, Domain::ParseDeclared("mask=none,additive")));
  EXPECT_FALSE(Restate(c, Domain::ParseDeclared("mask=none,additive mask_hidden=-1e4")));
}

TEST(Restate, KeepsTheMeaningOfEveryRow) {
  const std::string any =
      "scale=any grouped=any own_v_dim=any strides=any offsets=any empty=any kv_shared=any sinks=any ";
  Random random(4);
  for (const char* text :
       {"mask=none,bool", "mask=additive mask_dtype=f32",
        "mask=any mask_dtype=any mask_broadcast=any form=dense,padded,cache", "causal=top_left layout=BSHD",
        "causal=bottom_right form=cache", "form=paged page_size=256 causal=any window=any",
        "mask=any mask_broadcast=any form=sparse,decode causal=none,top_left", "mask=any alibi=any causal=bottom_right",
        "mask=any mask_dtype=any form=paged packed_mask=any"}) {
    const Domain domain = Domain::ParseDeclared(any + text);
    int count = 0;
    for (int n = 0; n < 5000 && !HasFailure(); ++n) {
      const Case c = DrawCase(random);
      const std::optional<Case> restated = Restate(c, domain);
      if (!restated || *restated == c) continue;
      ++count;
      ASSERT_TRUE(domain.Contains(*restated));
      for (const Call& call : ExpandSteps(c)) ExpectSameMeaning(call, c, *restated);
    }
    EXPECT_GT(count, 0) << text;
  }
}

TEST(Restate, DeclinesWhatNoRestatingCanGive) {
  const Domain domain = Domain::ParseDeclared("dtype=f16 causal=none,top_left");
  EXPECT_FALSE(Restate(ParseCase("{}"), domain));
  EXPECT_FALSE(Restate(ParseCase(R"({"dtype":"f16","q_len":2,"kv_len":3,"causal":"bottom_right"})"), domain));
  EXPECT_TRUE(Restate(ParseCase(R"({"dtype":"f16","q_len":3,"kv_len":3,"causal":"bottom_right"})"), domain));
}

}  // namespace
}  // namespace attnfuzz
