#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <set>
#include <span>

#include "cases/recipe/case_text.h"
#include "cases/recipe/domain.h"
#include "kernels/common/direct_run.h"

namespace attnfuzz::kernel {
namespace {

std::span<const attnfuzz_kernel> Kernels() {
  return {attnfuzz_get_plugin()->kernels, static_cast<size_t>(attnfuzz_get_plugin()->kernel_count)};
}

const attnfuzz_kernel& Named(std::string_view name) {
  return *std::ranges::find_if(Kernels(), [&](const attnfuzz_kernel& kernel) { return kernel.name == name; });
}

void ExpectSeededCasesPass(const attnfuzz_kernel& kernel, uint64_t first_seed, int count) {
  std::set<Form> forms;
  int decided = 0;
  for (int n = 0; n < count; ++n) {
    Case c = DrawCase(first_seed + n, 3e6, n % 3 != 0);
    c.params["num_splits"] = std::to_string(n % 9);
    const DirectRun run = Try(kernel, c);
    ASSERT_LE(run.verdict, Verdict::kUndecided)
        << kernel.name << ": " << Name(run.verdict) << " " << run.ratio << " " << run.detail << "\n"
        << CaseLine(c);
    if (run.verdict == Verdict::kPass) {
      ++decided;
      forms.insert(c.storage.form);
    }
  }
  EXPECT_EQ(forms.size(), 7U);
  EXPECT_GT(decided, count / 2);
}

TEST(CpuKernels, MathPassesSeededCases) { ExpectSeededCasesPass(Named("math"), 0, 1000); }

TEST(CpuKernels, FlashAndSplitPassSeededCasesOnEveryTarget) {
  uint64_t seed = 0;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    ExpectSeededCasesPass(Named("flash"), seed += 1000, 500);
    ExpectSeededCasesPass(Named("split"), seed += 1000, 300);
    ExpectSeededCasesPass(Named("invariant"), seed += 1000, 100);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(CpuKernels, FlashGivesRightGradientsOnEveryTarget) {
  uint64_t seed = 0;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    int passed = 0;
    for (int n = 0; n < 300; ++n) {
      const Case c = DrawTrainingCase(++seed, 1e7);
      const DirectRun run = Try(Named("flash"), c);
      ASSERT_LE(run.verdict, Verdict::kUndecided)
          << hwy::TargetName(target) << ": " << Name(run.verdict) << " " << run.ratio << " " << run.detail << "\n"
          << CaseLine(c);
      passed += run.verdict == Verdict::kPass ? 1 : 0;
    }
    EXPECT_GT(passed, 100);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(CpuKernels, DeclareEveryCaseAndNoAllowance) {
  for (const attnfuzz_kernel& kernel : Kernels()) {
    EXPECT_EQ(kernel.allow, nullptr);
    const Domain domain = Domain::ParseDeclared(kernel.domain);
    EXPECT_EQ(domain.Text(), "backward=no");
  }
}

TEST(CpuKernels, PassHardCases) {
  const struct {
    const char *why, *line;
  } rows[] = {
      {"full tiles", R"({"q_heads":2,"q_len":200,"kv_len":300,"head_dim":128,"causal":"bottom_right"})"},
      {"many keys", R"({"kv_len":70000,"head_dim":8,"scores":"needle_last","values":"one_hot"})"},
      {"a large batch", R"({"batch":65537,"kv_len":2,"head_dim":2})"},
      {"a group wider than a tile", R"({"q_heads":70,"kv_heads":1,"q_len":3,"kv_len":9,"causal":"top_left"})"},
      {"far pages", R"({"form":"paged","page_order":"far","kv_len":40,"head_dim":8,"fill":"nan"})"},
      {"the lowest finite mask", R"({"q_len":9,"kv_len":99,"mask":"additive","mask_pattern":"hide_first",
                                     "mask_size":70,"mask_hidden":"lowest"})"},
      {"unequal k and v", R"({"kv_len":4,"invalid":"kv_mismatch"})"},
      {"heads that do not divide", R"({"q_heads":3,"kv_heads":2,"invalid":"heads"})"},
      {"an append past the end", R"({"form":"cache","kv_len":5,"capacity":4,"invalid":"past_capacity"})"},
  };
  for (const auto& row : rows) {
    for (const attnfuzz_kernel& kernel : Kernels()) {
      EXPECT_EQ(Name(Try(kernel, ParseCase(row.line)).verdict), "pass") << kernel.name << ": " << row.why;
    }
  }
}

TEST(CpuKernels, SplitRefusesABadNumberOfSplits) {
  for (const char* value : {"-1", "129", "2.5", "\"many\"", "99999999999999999999"}) {
    const DirectRun run = Try(Named("split"), {.params = {{"num_splits", value}}});
    EXPECT_EQ(run.verdict, Verdict::kRefused) << value;
    EXPECT_EQ(run.detail, "num_splits must be a whole number from 0 to 128");
  }
}

}  // namespace
}  // namespace attnfuzz::kernel
