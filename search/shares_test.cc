#include "search/shares.h"

#include <gtest/gtest.h>

#include <map>

namespace attnfuzz {
namespace {

TEST(Shares, GivesLargeCasesASteadyShareAndSmallOnesTheMostTurns) {
  constexpr Tier kTiers[] = {{1e5, 0.6}, {1e7, 0.3}, {1e9, 0.1}};
  Shares shares(kTiers);
  EXPECT_EQ(shares.Next().limit, 1e5);
  std::map<double, double> spent;
  double total = 0;
  for (int n = 0; n < 1'000'000; ++n) {
    const Tier& tier = shares.Next();
    const double limit = tier.limit;
    shares.Spend(tier, limit);
    spent[limit] += limit;
    total += limit;
  }
  for (const Tier& tier : kTiers) EXPECT_NEAR(spent[tier.limit] / total, tier.share, 0.01) << tier.limit;
}

}  // namespace
}  // namespace attnfuzz
