#include "cases/recipe/domain.h"

#include <gmock/gmock.h>

#include "cases/recipe/case_text.h"
#include "cases/testing.h"

namespace attnfuzz {
namespace {

using testing::HasSubstr;

TEST(Domain, ContainsWhatItsTextSays) {
  const struct {
    const char *text, *inside, *outside;
  } rows[] = {
      {"dtype=f16,bf16", R"({"dtype":"bf16"})", "{}"},
      {"DTYPE = Half , bfloat16", R"({"dtype":"f16"})", "{}"},
      {"kv_len=2..4096", R"({"kv_len":4096})", R"({"kv_len":4097})"},
      {"kv_len=..3,9..", R"({"kv_len":9})", R"({"kv_len":4})"},
      {"kv_len%128=0", R"({"kv_len":256})", R"({"kv_len":129})"},
      {"q_len<64", R"({"q_len":63})", R"({"q_len":64})"},
      {"q_len=kv_len", R"({"q_len":3,"kv_len":3})", R"({"q_len":3})"},
      {"q_len<=kv_len,dtype=f32", R"({"kv_len":3})", R"({"q_len":3})"},
      {"kv_heads=q_heads", R"({"q_heads":4})", R"({"q_heads":4,"kv_heads":2})"},
      {"mask!=bool", R"({"mask":"additive"})", R"({"mask":"bool"})"},
      {"mask=none|causal=none", R"({"mask":"bool"})", R"({"mask":"bool","causal":"top_left"})"},
      {"scale>0", "{}", R"({"scale":0})"},
      {"scale=default", "{}", R"({"scale":1})"},
      {"page_size=128", "{}", R"({"form":"paged"})"},
      {"contiguous", R"({"layout":"BSHD"})", R"({"v_strides":"padded"})"},
      {"plain", R"({"q_heads":4,"kv_heads":2,"scale":2})", R"({"values":"one_hot"})"},
      {"no-corners", R"({"scores":"needle_last"})", R"({"score_gain":20})"},
      {"q_len=1", R"({"before":[{}]})", R"({"before":[{"q_len":2}]})"},
  };
  for (const auto& row : rows) {
    const Domain domain = Domain::Parse(Domain::Parse(row.text).Text());
    EXPECT_TRUE(domain.Contains(ParseCase(row.inside))) << row.text;
    EXPECT_FALSE(domain.Contains(ParseCase(row.outside))) << row.text;
  }
}

TEST(Domain, ADeclarationOptsIn) {
  const Domain domain = Domain::ParseDeclared("causal=any mask=none,bool");
  EXPECT_TRUE(domain.Contains(ParseCase(R"({"causal":"bottom_right","mask":"bool","dtype":"f16"})")));
  for (const char* text :
       {R"({"scale":2})", R"({"q_heads":2,"kv_heads":1})", R"({"kv_len":0})", R"({"form":"packed"})"}) {
    EXPECT_FALSE(domain.Contains(ParseCase(text))) << text;
  }
}

TEST(Domain, NamesWhatIsWrong) {
  const std::pair<const char*, const char*> rows[] = {
      {"kvlen=4", "did you mean 'kv_len'?"}, {"contigous", "did you mean 'contiguous'?"},
      {"dtype=f8", "one of f32, f16, bf16"}, {"dtype<f16", "is no number"},
      {"kv_len=9..3", "is empty"},           {"kv_len%0=0", "a remainder needs"},
      {"kv_len%4=4", "outside its limits"},  {"kv_len=>3", "none of ="},
      {"kv_len=", "expected a form"},        {"kv_len=dtype", "only sizes"},
  };
  for (const auto& row : rows)
    EXPECT_THAT(ErrorOf([&] { Domain::Parse(row.first); }), HasSubstr(row.second)) << row.first;
}

TEST(Domain, ProjectionLandsInside) {
  const Domain domains[] = {
      Domain::ParseDeclared(""),
      Domain::ParseDeclared("dtype=f16,bf16 head_dim=16..256 head_dim%8=0 causal=none,top_left scale=any grouped=any"),
      Domain::ParseDeclared("form=cache layout=BSHD causal=bottom_right capacity<=4096 start_pos>=1 invalid=any"),
      Domain::ParseDeclared("form=paged page_size%256=0 q_len<=kv_len grouped=any"),
      Domain::Parse("plain no-corners"),
      Domain::Parse("q_len=kv_len kv_len%128=0 kv_len=1..4096 kv_heads=q_heads contiguous"),
      Domain::Parse("batch=2 q_heads=8 kv_heads=2 q_len=512 kv_len=512 head_dim=64"),
      Domain::Parse("form=decode kv_len>=1000 mask=none|causal=none scale=0.1..0.2"),
      Domain::Parse("form=sparse block_q=128 block_k=128,256 sparsity>0.5 window=no"),
  };
  Random random(3);
  for (const Domain& domain : domains) {
    int misses = 0;
    for (int n = 0; n < 300; ++n) {
      Case c = DrawCase(random);
      if (!domain.Project(c, random)) {
        ++misses;
        continue;
      }
      const Case projected = c;
      Normalize(c);
      ASSERT_TRUE(domain.Contains(c) && domain.Project(c, random) && c == projected) << CaseLine(c);
    }
    EXPECT_EQ(misses, 0) << domain.Text();
  }
  Case c;
  EXPECT_FALSE(Domain::Parse("q_len=1 q_len=2").Project(c, random));
}

}  // namespace
}  // namespace attnfuzz
