#include "search/generator.h"

#include <gtest/gtest.h>

#include <map>

#include "cases/recipe/case_text.h"
#include "search/draws.h"

namespace attnfuzz {
namespace {

TEST(Generator, StaysInsideItsDomainAndWritesCasesThatReadBack) {
  for (const char* text :
       {"", "plain", "no-corners contiguous", "q_len=kv_len kv_len%128=0 head_dim=16,32,64,128 dtype=f16",
        "form=paged page_size%256=0 ragged_q=no", "q_heads=32 kv_heads=8 q_len=1 kv_len=2048",
        "mask=none|causal=none scale>0", "form=cache capacity=2048", "form=sparse block_q=128 block_k=128"}) {
    const Generator generator(Domain::Parse(text));
    Random random(1);
    for (int n = 0; n < 200; ++n) {
      const std::optional<Case> drawn = generator.Draw(random, 1e6);
      ASSERT_TRUE(drawn) << text;
      for (const auto& c : {drawn, generator.Mutate(*drawn, random, 1e6), generator.Revalue(*drawn, random)}) {
        if (!c) continue;
        ASSERT_TRUE(generator.domain().Contains(*c)) << text << ": " << CaseLine(*c);
        ASSERT_EQ(CaseLine(ParseCase(CaseLine(*c))), CaseLine(*c));
      }
    }
  }
}

TEST(Generator, MutatesALargeCaseDownToTheLimitWhicheverSizeIsLarge) {
  const Generator generator{Domain()};
  Random random(1);
  for (const std::string size :
       {R"("batch")", R"("q_heads")", R"("kv_heads":1,"q_heads")", R"("q_len")", R"("kv_len")"}) {
    const Case parent = ParseCase("{" + size + ":1000000}");
    for (int n = 0; n < 50; ++n) {
      const Case c = generator.Mutate(parent, random, 1e6).value();
      ASSERT_LE(Work(c), 4e6) << CaseLine(c);
    }
  }
}

TEST(Generator, DrawsNothingFromAnEmptyDomain) {
  Random random(1);
  EXPECT_FALSE(Generator(Domain::Parse("kv_len=1..100 kv_len%128=0")).Draw(random, 1e6));
  EXPECT_FALSE(Generator(Domain::Parse("dtype=f16 dtype=f32")).Draw(random, 1e6));
}

TEST(Generator, ReachesTheInputsOnWhichKernelsTendToFail) {
  std::map<std::string, int> counts;
  for (const char* text : {"scale=0",
                           "scale<0",
                           "causal=bottom_right q_len>kv_len",
                           "kv_heads=2.. grouped=yes q_heads%2=1",
                           "own_v_dim=yes",
                           "k_strides=inner",
                           "v_offset=7",
                           "kv_shared=heads",
                           "mask=bool mask_broadcast=bq mask_expand=yes batch>1",
                           "mask=additive mask_pattern=hide_first mask_size>512",
                           "mask=additive mask_pattern=random mask_hidden=lowest",
                           "batch>=65535",
                           "q_heads>=65535",
                           "kv_len>32768",
                           "k_strides=farther",
                           "form=paged page_order=far",
                           "head_dim=0",
                           "form=packed ragged_kv=yes empty=yes",
                           "form=cache fill=nan start_pos%64=63",
                           "nan_q=all",
                           "scores=negative score_bound>65504",
                           "score_bound>1e10",
                           "kv_len>1000 kv_len%512=1",
                           "head_dim%8!=0",
                           "value_gain<-10",
                           "scores=constant value_gain>10 kv_len>1000",
                           "invalid=kv_mismatch",
                           "invalid=heads",
                           "invalid=past_capacity",
                           "earlier_calls=yes form=dense",
                           "mask=additive mask_dtype=f32 dtype=f16",
                           "shared_buffer=qkv",
                           "shared_buffer=same",
                           "form=paged shared_buffer=kv",
                           "form=paged window_left>=0 freed_pages=yes fill=nan",
                           "form=packed spare_keys>0 spare_seqlen>0",
                           "window=yes window_left=0"}) {
    counts[text] = 0;
  }
  std::vector<Domain> domains;
  for (const auto& [text, count] : counts) domains.push_back(Domain::Parse(text));
  const Generator generator{Domain()};
  Random random(2);
  for (int n = 0; n < 20'000; ++n) {
    const Case c = generator.Draw(random, n % 2 == 0 ? 3e6 : 2e9).value();
    auto domain = domains.begin();
    for (auto& [text, count] : counts) {
      count += count == 0 && domain->Contains(c);
      ++domain;
    }
  }
  for (const auto& [text, count] : counts) EXPECT_GT(count, 0) << text;
}

TEST(Generator, AnEarlierCallCostsAboutAsMuchAsItsCase) {
  const Case alone = ParseCase(R"({"q_heads":8,"kv_heads":1,"kv_len":1023,"head_dim":128,"backward":"yes"})");
  Random random(4);
  for (int n = 0; n < 5000; ++n) {
    Case c = alone;
    DrawEarlierCall(c, random);
    ASSERT_LT(Work(c), 6 * Work(alone)) << CaseLine(c);
  }
}

TEST(Generator, DrawsEachValueOfAParam) {
  const Generator generator(Domain(), {{"splits", {"1", "4"}}});
  Random random(3);
  std::map<std::string, int> counts;
  for (int n = 0; n < 100; ++n) ++counts[generator.Draw(random, 1e5).value().params.at("splits")];
  EXPECT_EQ(counts.size(), 2);
}

}  // namespace
}  // namespace attnfuzz
