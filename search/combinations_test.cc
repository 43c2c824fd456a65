#include "search/combinations.h"

#include <gtest/gtest.h>

#include "cases/recipe/case_text.h"
#include "search/combiner.h"

namespace attnfuzz {
namespace {

TEST(Classes, DescribeTheCasesThatAreInThem) {
  const Generator generator{Domain()};
  Random random(1);
  for (int n = 0; n < 2000; ++n) {
    const Case c = generator.Draw(random, 1e7).value();
    const ClassSet classes = ClassesOf(c);
    ASSERT_TRUE(Domain::Parse(ClassesText(classes)).Holds(c)) << CaseLine(c);
  }
}

TEST(Combinations, KeepTheirCountsThroughTheirBits) {
  const ClassSet classes = ClassesOf(ParseCase(R"({"form":"paged","batch":2,"q_len":3,"kv_len":70,"head_dim":64})"));
  Coverage coverage;
  coverage.met.AddAll(classes);
  const Coverage stored{Combinations(coverage.met.Bits())};
  const auto count = static_cast<int64_t>(classes.count());
  EXPECT_EQ(stored.Pairs().met, count * (count - 1) / 2);
  EXPECT_EQ(stored.Triples().met, count * (count - 1) * (count - 2) / 6);
}

TEST(Coverage, RulesOutNoCombinationThatCasesHave) {
  const Domain domain = Domain::Parse("no-corners");
  Coverage all, possible;
  possible.RuleOut(domain);
  EXPECT_LT(possible.Pairs().possible, all.Pairs().possible);
  const Generator generator(domain);
  Combiner combiner(true);
  Random random(2);
  for (int n = 0; n < 1000; ++n) {
    if (const auto c = combiner.Next(domain, generator.DrawForm(random), random, 1e7, Work, 8))
      all.met.AddAll(ClassesOf(*c));
  }
  for (size_t a = 0; a < Classes().size(); ++a) {
    for (const size_t b : Members(all.met.With(a, a) & possible.ruled_out.With(a, a)))
      ADD_FAILURE() << ClassesText(ClassSet().set(a).set(b));
  }
}

TEST(Combiner, MeetsFarMoreTriplesThanFreeDraws) {
  const Generator generator{Domain()};
  Combiner combiner(true);
  Coverage combined, drawn;
  Random random(3);
  for (int n = 0; n < 200; ++n) {
    const auto c = combiner.Next(generator.domain(), generator.DrawForm(random), random, 5e6, Work, 32);
    combined.met.AddAll(ClassesOf(c.value()));
    drawn.met.AddAll(ClassesOf(generator.Draw(random, 5e6).value()));
  }
  EXPECT_GT(combined.Triples().met, 1.5 * static_cast<double>(drawn.Triples().met));
}

}  // namespace
}  // namespace attnfuzz
