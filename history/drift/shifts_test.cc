#include "history/drift/shifts.h"

#include <gmock/gmock.h>

#include <cmath>

#include "base/random.h"

namespace attnfuzz {
namespace {

class Shifts : public testing::Test {
 protected:
  Shifts() {
    for (int n = 0; n < 240; ++n)
      cases_.push_back({.dtype = static_cast<DType>(n % 3), .kv_len = 16 << n / 3 % 8, .seed = n});
    std::vector<const Case*> pointers;
    for (const Case& c : cases_) pointers.push_back(&c);
    slices_ = SlicesOf(pointers);
  }

  // Each case moves by `shift` of it, and by noise of the size that it declares.
  std::vector<Shift> Find(uint64_t seed, double (*shift)(const Case&)) const {
    Random random(seed);
    std::vector<std::optional<Move>> moves;
    for (const Case& c : cases_) moves.emplace_back(Move{shift(c) + 0.07 * (random.Unit() - 0.5), 0.02, 0.005});
    return FindShifts(slices_, moves, {});
  }

  std::vector<Case> cases_;
  std::vector<Slice> slices_;
};

TEST_F(Shifts, NoiseAloneGivesOneAsSeldomAsTheModelSays) {
  int alarms = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) alarms += !Find(seed, [](const Case&) { return 0.0; }).empty();
  const double expected = 2000 * NoiseModel().chance;
  EXPECT_LE(alarms, expected + 3 * std::sqrt(expected));
}

TEST_F(Shifts, AreNamedByTheSliceThatMoved) {
  const auto shifts = Find(1, [](const Case& c) { return c.dtype == DType::kBF16 && c.kv_len > 256 ? 0.3 : 0; });
  ASSERT_EQ(shifts.size(), 1);
  EXPECT_EQ(shifts[0].slice->text, "dtype=bf16 kv_len=257..");
  EXPECT_NEAR(shifts[0].mean, 0.3, shifts[0].margin);
}

}  // namespace
}  // namespace attnfuzz
