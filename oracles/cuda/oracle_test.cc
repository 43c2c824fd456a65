// The CUDA oracle against the SIMD one: its kernels on the CPU emulator everywhere, and on a GPU where there is one.
#include "oracles/cuda/oracle.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <optional>
#include <stdexcept>

#include "cases/recipe/case_text.h"
#include "cases/values/expand.h"
#include "oracles/cuda/testing.h"
#include "oracles/test_agreement.h"
#include "oracles/test_cases.h"

namespace attnfuzz {
namespace {

// Returns the number of decided rows.
int64_t Compare(CudaOracle& oracle, uint64_t first_seed, uint64_t cases, double most_work) {
  int64_t decided = 0;
  for (uint64_t seed = first_seed; seed < first_seed + cases && !testing::Test::HasFailure(); ++seed) {
    const Case c = HostileCase(seed, most_work);
    const Allowances allow = DrawAllowances(seed);
    const Attention attention = Expand(c).attention;
    const Expected expected = oracle.Expect(attention, allow);
    // The SIMD oracle is the one whose budget may be slightly high.
    EXPECT_EQ(Difference(Expect(attention, allow), expected), "") << "allowances " << allow << ", " << CaseLine(c);
    for (const ExpectedRow& row : expected.rows) decided += row.decided ? 1 : 0;
    if (!expected.rows.empty()) Audit(attention, expected, seed % expected.rows.size());
  }
  return decided;
}

void ExpectAgreement(CudaOracle& oracle, const Attention& attention) {
  for (const Allowances allow : {Allowances{0}, Allowances{kPrescale | kLowSums}}) {
    EXPECT_EQ(Difference(Expect(attention, allow), oracle.Expect(attention, allow)), "") << "allowances " << allow;
  }
}

// What the seeded cases do not reach.
void CompareShapes(CudaOracle& oracle) {
  for (const char* line : {
           R"({"q_len": 3, "kv_len": 4200, "head_dim": 8})",                 // Several stretches.
           R"({"q_len": 33, "kv_len": 70, "head_dim": 200, "v_dim": 260})",  // More channels than threads.
           R"({"q_heads": 4, "kv_heads": 2, "q_len": 40, "kv_len": 300, "head_dim": 4, "window_left": 5})",
       }) {
    SCOPED_TRACE(line);
    ExpectAgreement(oracle, Expand(ParseCase(line)).attention);
  }
  Attention strided =
      Expand(ParseCase(R"({"batch": 5, "q_heads": 5, "q_len": 5, "kv_len": 5, "head_dim": 3})")).attention;
  strided.q = strided.q.Transposed(0, 2);
  strided.k = strided.k.Slice(0, 2, 1).Expanded(0, 5);
  strided.v = strided.v.Transposed(1, 2).Slice(3, 1, 2);
  ExpectAgreement(oracle, strided);
  ExpectAgreement(oracle, Literal(DType::kF32, {{1}, {1}}, {{1}, {2}}, {{3}, {4}}, {{0, INFINITY}, {NAN, 0}}));
  ExpectAgreement(oracle, Literal(DType::kF32, {{1}, {NAN}}, {{1}, {2}}, {{INFINITY}, {4}}));
}

class EmulatedCudaOracle : public testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(module_)) GTEST_SKIP() << "this is not a build folder, so it has no emulated module";
  }

  const std::filesystem::path module_ = BuiltFile("emulated/cuda_oracle.so");
};

TEST_F(EmulatedCudaOracle, AgreesOnAThousandCases) {
  CudaOracle oracle(module_, 0);
  EXPECT_GT(Compare(oracle, 0, 1000, 1e4), 4000);
  CompareShapes(oracle);
}

TEST_F(EmulatedCudaOracle, AgreesWhenEachBlockIsASlab) {
  CudaOracle oracle(module_, 0, 1);
  EXPECT_GT(Compare(oracle, 10000, 60, 1e6), 400);
}

TEST(CudaOracle, SaysThatItsModuleIsMissing) { EXPECT_THROW(CudaOracle("missing.so", 0), std::runtime_error); }

TEST(CudaOracle, AgreesOnAThousandCases) {
  std::optional<CudaOracle> oracle;
  try {
    oracle.emplace(BuiltFile(kCudaOracleModule), 0);
  } catch (const std::runtime_error& error) {
    GTEST_SKIP() << "needs a GPU: " << error.what();
  }
  EXPECT_GT(Compare(*oracle, 0, 1000, 3e7), 20000);
  CompareShapes(*oracle);
  // Several slabs of the real size.
  const char* line = R"({"dtype": "f16", "q_heads": 4, "q_len": 4096, "kv_len": 4096, "head_dim": 64})";
  const Attention large = Expand(ParseCase(line)).attention;
  EXPECT_EQ(Difference(Expect(large, 0, {.all_rows = true, .threads = 8}), oracle->Expect(large, 0)), "");
}

}  // namespace
}  // namespace attnfuzz
