#include "cases/encodings/encoding.h"

#include <gtest/gtest.h>

#include <cmath>

#include "cases/encodings/append.h"
#include "cases/encodings/quantize.h"
#include "cases/recipe/case_text.h"
#include "cases/values/expand.h"

namespace attnfuzz {
namespace {

class Encodings : public testing::TestWithParam<int> {
 protected:
  const Encoded encoded_ = static_cast<Encoded>(GetParam());
  const Encoding& encoding_ = EncodingOf(encoded_);
};
INSTANTIATE_TEST_SUITE_P(Each, Encodings, testing::Range(1, kEncodedCount));

TEST_P(Encodings, RoundsToTheNearestCodeAndTiesToEven) {
  double code = 0;
  for (int n = 0; code < encoding_.largest; ++n) {
    const double step = std::max<double>(encoding_.least_step, std::exp2(std::logb(code) - encoding_.fraction_bits));
    const auto tie = static_cast<float>(code + step / 2);
    if (code + step > encoding_.Nearest(INFINITY)) break;  // The range has one code fewer above zero.
    for (const float sign : {1.0F, -1.0F}) {
      ASSERT_EQ(encoding_.Nearest(sign * std::nextafter(tie, 0.0F)), sign * code);
      ASSERT_EQ(encoding_.Nearest(sign * tie), sign * (n % 2 == 0 ? code : code + step));
      ASSERT_EQ(encoding_.Nearest(sign * std::nextafter(tie, INFINITY)), sign * (code + step));
    }
    code += step;
  }
  EXPECT_EQ(encoding_.Nearest(1e30), code);
  EXPECT_LE(encoding_.Nearest(-1e30), -code);
}

TEST_P(Encodings, AnAppendMustHaveTheNearestCodesUnderAFittingScale) {
  const Attention a = Expand(ParseCase(R"({"dtype":"f16","q_heads":2,"kv_len":3,"head_dim":64})")).attention;
  const auto written = [&](float headroom) {
    const Scales scales = FitScales(a.k, encoded_, ScalesPer::kToken, {[=](auto...) { return headroom; }, 16});
    return Operand{Encode(a.k, scales), scales};
  };
  const auto fault = [&](const Operand& codes) { return AppendFault(a, "k_cache", a.k, codes).value_or(""); };
  EXPECT_EQ(fault(written(1)), "");
  EXPECT_EQ(fault(written(2)), "");
  EXPECT_TRUE(fault(written(16)).ends_with("wastes most of the codes"));
  EXPECT_TRUE(fault(written(0.25F)).ends_with("clips it"));

  const Operand changed = written(1);
  Store(encoding_.code, changed.values.At(0, 1, 2, 5), changed.values.Get(0, 1, 2, 5) > 0 ? -1 : 1);
  EXPECT_TRUE(fault(changed).starts_with("k_cache[0,1,2,5] is wrong after the append"));
}

}  // namespace
}  // namespace attnfuzz
